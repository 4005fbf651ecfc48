"""What a release stored, every later one must open."""

import json
import sqlite3
import tarfile
import time
from contextlib import closing

import numpy as np
import pytest

from recommender.store.formats import FORMAT_VERSION
from recommender.store.upgrade import RELEASED_FORMATS
from tests.support import shop
from tests.support.jobs import Home
from tests.support.live import Live
from tests.support.processes import REPOSITORY, command, serving


def assert_holds(actual, expected):
    """A reply may gain keys, but lose or change none."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
    else:
        assert actual == expected


def jobs_table(database):
    """Return its name, and that of its column of requests. Format 7 has renamed both."""
    is_old = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'jobs'").fetchone()
    return ("jobs", "job_order") if is_old else ("shardrec_jobs", "request")


@pytest.fixture(params=sorted({*RELEASED_FORMATS, FORMAT_VERSION}))
def stored(request, tmp_path):
    with tarfile.open(REPOSITORY / f"tests/fixtures/format-{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    # As if it had just been stored: a stopped job's checkpoints are dropped after a week.
    with closing(sqlite3.connect(tmp_path / "home" / "jobs.sqlite")) as database, database:
        database.execute(f"UPDATE {jobs_table(database)[0]} SET changed = ?", (time.time(),))
        if request.param >= 7:  # nor is its schedule due
            later = "json_set(schedule, '$.next', '2400-02-29T02:00Z')"
            database.execute(f"UPDATE shardrec_schedules SET schedule = {later}")
    for schedule in tmp_path.glob("home/schedules/*.json"):  # nor is it due
        later = {"next": "2400-02-29T02:00Z"}
        schedule.write_text(json.dumps(json.loads(schedule.read_text()) | later))
    expected = json.loads((tmp_path / "expected.json").read_text())
    for job in expected["reads"].get("jobs", {}).get("jobs", ()):
        for key in ("ended", "seconds"):  # they follow from the time that was just set
            job.pop(key, None)
    return Home(tmp_path / "home", tmp_path / "data"), expected


def test_it_is_listed_and_served_as_it_was(stored):
    home, expected = stored
    with serving(home) as server:
        for route, reply in expected["reads"].items():
            assert_holds(server.call("GET", route), reply)
        for route, body, reply in expected["calls"]:
            assert_holds(server.call("POST", f"models/{route}", body), reply)
        if "schedule" in expected:
            stored_schedule = server.call("GET", "models/fresh/schedule")
            assert stored_schedule["cron"] == expected["schedule"]["cron"]
            assert stored_schedule["job"]["data"]["events"]
        if "key" in expected:
            headers = {"Authorization": f"Bearer {expected['key']}"}
            server.call("POST", "models/fresh/recommend", {"scenario": "home"}, headers=headers)
            server.call("POST", "models/buys/popular", {}, 403, headers=headers)


def test_its_versions_take_live_data(stored):
    home, expected = stored
    for name in expected["jobs"]:
        live = Live(home, name)
        had, hidden, *_ = live.recommend("u2").ids
        live.had("u2", had)
        live.change("item", {"id": hidden, "hidden": True}, {"id": "new", "fields": {"tags": "g2"}})
        listed = live.recommend("u2", k=500).ids
        assert "new" in listed and had not in listed and hidden not in listed
        assert not live.similar("new").fallback


def test_its_versions_can_be_exported_again(stored):
    home, expected = stored
    for name in expected["jobs"]:
        first = home.registry.version(name, 1)
        again = home.export(name, 1, promote=False, bits=32, keep=1)
        assert again.metrics["served"]["test"] == pytest.approx(
            first.metrics["fp32"]["test"], abs=1e-4
        )
        assert home.export(name, again.version, bits=8).metrics["fp32"] == again.metrics["fp32"]


def test_a_warm_start_begins_with_its_weights_and_optimizer_state(stored):
    home, expected = stored
    for name, job in expected["jobs"].items():
        parent = home.registry.version(name, 1).metrics["fp32"]["test"]
        still = home.train(
            shop.but(job, train={"warm_start": 1, "epochs": 1, "lr": 0, "dense_lr": 0})
        )
        assert still.parent == 1
        if still.sources:  # the blend is fitted anew, and the refit has reordered the rows
            networks = [
                each.metrics["sequence"]["test"] for each in (still, home.registry.version(name, 1))
            ]
            assert networks[0] == pytest.approx(networks[1], abs=0.01)
            continue
        if "linear" in still.metrics:  # that part is solved for anew, whatever the rates
            first = home.registry.version(name, 1)
            assert still.main_value("network", "test") == pytest.approx(
                first.main_value("network", "test"), abs=0.002
            )
            assert still.main_value("fp32", "test") == pytest.approx(
                parent[still.main_metric], rel=0.01
            )
            continue
        assert still.metrics["fp32"]["test"] == pytest.approx(parent, abs=1e-4)

        before, after = home.weights(name, 1), home.weights(name, still.version)
        assert before.keys() == after.keys()
        for tensor in before:
            if tensor.startswith("0/"):
                np.testing.assert_array_equal(after[tensor], before[tensor])
            else:  # Adagrad's sums go on from where they were
                assert (after[tensor] >= before[tensor]).all() and after[tensor].any()

        moved = home.train(shop.but(job, train={"warm_start": 1, "epochs": 1}))
        assert moved.metrics["fp32"]["test"] != still.metrics["fp32"]["test"]
        assert moved.main_value("fp32", "test") == pytest.approx(parent[moved.main_metric], rel=0.1)


@pytest.mark.parametrize("way", ["in place", "through a bucket and a backup"])
def test_its_cancelled_job_goes_on_from_its_checkpoint(stored, way, request, tmp_path):
    home, expected = stored
    if way != "in place":
        bucket = request.getfixturevalue("bucket")
        command(home, "migrate", f"--data-root={home.data}", **bucket)
        command(home, "backup", tmp_path / "backup", **bucket)
        home = Home(tmp_path / "restored", home.data)
        command(home, "restore", tmp_path / "backup", f"--data-root={home.data}")
    done = command(home, "jobs", "resume", expected["stopped"], "--workers=1", "--json")
    result, before = json.loads(done.stdout)["result"], expected["reads"]["jobs"]["jobs"][0]
    curve = [{"refit": False} | point for point in before["progress"]["curve"]]
    assert curve and result["training"]["curve"][: len(curve)] == curve
    assert result["metrics"]["fp32"]["test"]["auc"] > 0.9


def test_after_a_week_it_starts_afresh_and_says_so(stored):
    home, expected = stored
    with closing(sqlite3.connect(home.path / "jobs.sqlite")) as database, database:
        table, request = jobs_table(database)
        database.execute(f"UPDATE {table} SET changed = changed - 8 * 86400")
        moved = f"UPDATE {table} SET {request} = json_set({request}, '$.root', ?)"
        database.execute(moved, (str(home.data),))  # the data is read again
    done = command(home, "jobs", "resume", expected["stopped"], "--workers=1", "--json")
    result = json.loads(done.stdout)["result"]
    assert "starts afresh" in done.stderr and "starts afresh" in result["notes"][-1]
    assert result["training"]["restarts"] == 0

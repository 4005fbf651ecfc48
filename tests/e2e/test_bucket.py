"""A home in a bucket, whose servers run jobs on their own machines."""

import os
import shutil
import signal
from contextlib import ExitStack, suppress

import pandas as pd
import psycopg
import pytest

from recommender.config.loader import parse_job
from recommender.errors import UnavailableError
from recommender.files import write_atomically
from recommender.storage import s3 as client
from recommender.store import layout
from recommender.store.manifest import Manifest
from service.home import Home as State
from service.jobs.queue import JobQueue
from service.jobs.store import JobStore
from service.registry.versions import Registry
from tests.support import shop
from tests.support.jobs import Home, copy_of, make_due
from tests.support.processes import command, processes_of, serving, wait_for
from tests.support.s3 import CuttingRelay
from tests.support.site import site_of
from training.read.paths import DataRoot


@pytest.fixture
def machines(tmp_path, bucket, monkeypatch):
    """Three, with nothing on their disks."""
    for name, value in bucket.items():
        monkeypatch.setenv(name, value)
    for name in "abc":
        (tmp_path / name).mkdir()
    return [Home(tmp_path / name / "home", tmp_path / name) for name in "abc"]


def objects(home, folder):
    return [each["Path"] for each in client.listing(f"{home.state.bucket}/{folder}")]


def kill(home):
    for process in processes_of(home):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


@pytest.mark.alone
def test_a_schedule_runs_once_and_another_server_takes_its_job_over(machines, data):
    job = shop.but(shop.CLICKS, train={"epochs": 4, "batch_size": 16, "checkpoint_seconds": 0.5})
    with ExitStack() as stack:
        servers = {
            home.state.machine: (home, stack.enter_context(serving(home))) for home in machines[:2]
        }
        _, server = next(iter(servers.values()))
        for name in ("log.csv", "items.csv", "users.csv"):
            server.call("PUT", f"data/{name}", status=201, content=(data / name).read_bytes())
        server.call("PUT", "models/clicks/schedule", {"cron": "0 3 1 1 *", "job": job})
        make_due(machines[2], "clicks")
        id = wait_for(lambda: server.call("GET", "models/clicks/schedule")["last_job"])
        wait_for(lambda: server.call("GET", f"jobs/{id}")["progress"]["epoch"] == 2)

        dead, _ = servers.pop(JobStore(machines[2].state).get(id).machine)
        kill(dead)
        shutil.rmtree(dead.path)
        ((survivor, server),) = servers.values()
        result = server.job_when(id, "succeeded", "failed")["result"]
        assert (result["version"], result["training"]["restarts"]) == (1, 1)
        assert server.call("GET", "jobs")["total"] == 1
        assert server.http.get(f"/v1/jobs/{id}/logs").text.count("Training in process") == 2
        assert server.ask("clicks", "recommend", user="u1")["version"] == 1
        assert objects(survivor, f"jobs/{id}/blobs") == []

        id = server.call("POST", "jobs", job, 202)["id"]
        wait_for(lambda: server.call("GET", f"jobs/{id}")["progress"]["stage"] == "training")
        server.call("POST", f"jobs/{id}/cancel")
        server.job_when(id, "cancelled")
        assert server.call("POST", f"jobs/{id}/resume")["note"] is None  # it has a checkpoint
        server.call("POST", f"jobs/{id}/cancel")
        server.job_when(id, "cancelled")


def test_the_data_root_has_a_folder_s_rules(machines, s3):
    home = machines[0]
    rows = b"user,item\n" + b"".join(b"u%d,i%d\n" % (n % 50, n % 31) for n in range(500))
    s3.put(f"s3://{home.state.bucket}/data/theirs.csv", rows)
    with site_of(home) as site:
        for _ in range(2):
            assert site.call("PUT", "data/day=1/a b.csv", status=201, content=rows)["bytes"] == len(
                rows
            )
        site.call("PUT", "data/day=1/a b.csv", status=409, content=b"")
        site.call("PUT", "data/theirs.csv", status=409, content=rows)
        site.call("PUT", "data/theirs.csv?replace=true", status=201, content=rows)
        for name in (".env", "run.py", "a/%2e%2e/b.csv", "x" * 900 + ".csv"):
            site.call("PUT", f"data/{name}", status=422, content=rows)
        listed = site.call("GET", "data")["entries"]
        assert [(each["path"], each["bytes"]) for each in listed] == [
            ("day=1", None),
            ("theirs.csv", len(rows)),
        ]
        assert site.call("GET", "data?folder=day=1")["entries"][0]["path"] == "day=1/a b.csv"
        site.call("GET", "data?folder=..", status=422)
        assert site.call("POST", "drafts", {"path": "day=1/*.csv"})["job"]["user"] == "user"
        for path in (
            "../shardrec-home",
            "/etc/passwd",
            f"s3://{home.state.bucket}/data/theirs.csv",
        ):
            site.call("POST", "samples", {"path": path}, 422)
    assert list(home.data.iterdir()) == [home.path]


def test_a_home_moves_with_one_command_and_its_wrong_halves_are_refused(trained, tmp_path, bucket):
    home = copy_of(tmp_path, trained)
    (home.data / "2024").mkdir()
    (home.data / "2024/day.csv").write_text("a\n1\n")
    for link, target in {"latest": "2024", "2024/again": "."}.items():
        (home.data / link).symlink_to(target)
    shutil.rmtree(home.registry.folder("stars") / layout.SOURCE)  # serving does without
    os.utime(home.data / "items.csv", (1e9, 1e9))
    with serving(home) as server:
        server.ask("clicks", "events", events=[{"user": "u1", "item": "i5"}])
        server.call("PUT", "models/clicks/traffic", {"shares": {"1": 0.5, "2": 0.5}})
        server.call("PUT", "models/buys/schedule", {"cron": "0 3 1 1 *", "job": shop.BUYS})
        routes = [
            "models",
            "models/clicks/traffic",
            "models/buys/schedule",
            "models/clicks/users/u1",
        ]
        before = [server.call("GET", route) for route in routes]
        listed = server.ask("clicks", "recommend", user="u1")["items"]
        assert "Stop it" in command(home, "migrate", "--data-root=.", status=2, **bucket).stderr
    assert "shardrec migrate" in command(home, "serve", status=2, **bucket).stderr
    wrong = bucket | {"SHARDREC_STORAGE_URL": "s3://shpo/home"}
    assert "no bucket 'shpo'" in command(home, "migrate", "--data-root=.", status=2, **wrong).stderr
    command(Home(tmp_path / "too early", tmp_path), "jobs", "list", **bucket)
    assert "4 versions" in command(home, "migrate", "--data-root=.", **bucket).stdout

    elsewhere = Home(tmp_path / "elsewhere", tmp_path)
    for settings, reason in [
        (bucket | {"SHARDREC_STORAGE_URL": ""}, "this home's files are in s3://shop/homes/"),
        (bucket | {"SHARDREC_STORAGE_URL": "s3://shop/other"}, "holds no home"),
        (bucket | {"SHARDREC_DATABASE_URL": ""}, "SHARDREC_STORAGE_URL needs it"),
    ]:
        assert reason in command(elsewhere, "jobs", "list", status=2, **settings).stderr
    assert (
        "has moved to a bucket" in command(home, "models", "promote", "clicks", 2, status=2).stderr
    )

    with serving(elsewhere, **bucket) as server:
        assert [server.call("GET", route) for route in routes] == before
        assert server.ask("clicks", "recommend", user="u1")["items"] == listed
        server.call("PUT", "data/log.csv", status=201, content=(home.data / "log.csv").read_bytes())
    command(elsewhere, "backup", tmp_path / "backup", **bucket)
    assert (tmp_path / "backup/data/items.csv").stat().st_mtime == 1e9
    assert (tmp_path / "backup/data/latest/day.csv").exists()
    assert pd.read_csv(tmp_path / "backup/data/items.csv").equals(
        pd.read_csv(home.data / "items.csv")
    )


def test_a_model_appears_on_a_new_machine_together_with_its_live_pointer(
    machines, trained, monkeypatch
):
    writer, reader = (Registry(home.state) for home in machines[:2])
    writer.adopt(Registry(State(trained.path)).folder("buys"), last=1)
    writer.promote("buys", 1)
    seen = set()

    def look_and_write(path, text):
        seen.update(reader.live(name) for name in reader.names())
        write_atomically(path, text)

    monkeypatch.setattr("service.registry.in_bucket.write_atomically", look_and_write)
    assert reader.refresh().live("buys") == 1 and None not in seen


def test_a_cut_upload_publishes_nothing_and_a_cache_mends_itself(
    machines, trained, s3, monkeypatch
):
    writer, reader = (Registry(home.state) for home in machines[:2])
    source = Registry(State(trained.path)).folder("buys")
    monkeypatch.setattr(client, "ATTEMPTS", 1)
    with (
        CuttingRelay(s3.port, after_bytes=20_000, cuts=1000) as relay,
        monkeypatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        with pytest.raises(UnavailableError, match="the connection to the store failed"):
            writer.adopt(source, last=1)
    assert objects(machines[0], "versions") and reader.refresh().names() == []

    writer.adopt(source, last=1)
    with psycopg.connect(machines[0].state.database_url) as database:
        database.execute("UPDATE shardrec_versions SET began = 0")
    writer.tidy()
    assert len(objects(machines[0], "versions")) == len(Manifest.read(source).files)

    folder = reader.refresh().files("buys", 1, source=False)
    assert not (folder / layout.RECORD).exists()
    (folder / layout.CATALOGUE).unlink()
    (folder / layout.CATALOGUE).write_bytes(b"junk")
    assert reader.promote("buys", 1) and machines[1].load("buys").warmed()

    (catalogue,) = [
        each for each in objects(machines[0], "versions") if each.endswith("catalogue.parquet")
    ]
    s3.put(catalogue, b"junk")
    with serving(machines[2], "--role=inference", ready="/healthz") as replica:
        wait_for(
            lambda: "store fails its checksum" in replica.ask("buys", "popular", 503)["detail"]
        )
        assert replica.http.get("/readyz").status_code == 503
        s3.put(catalogue, (source / layout.CATALOGUE).read_bytes())
        wait_for(lambda: replica.http.get("/readyz").is_success)


@pytest.mark.alone
def test_a_job_that_is_cut_off_from_the_database_ends_itself_before_it_is_taken_over(
    machines, data, postgres
):
    home = machines[0]
    job = shop.but(shop.CLICKS, train={"epochs": 50, "batch_size": 2})
    queue = JobQueue(home.state)
    id = queue.submit(parse_job(job), DataRoot(data)).id
    wait_for(lambda: queue.advance(only=id) or queue.get(id).progress.stage == "training")
    postgres.crash()
    try:
        wait_for(lambda: not processes_of(home))
    finally:
        postgres.start()
    assert not (home.state.local / "jobs" / id).exists()
    queue = JobQueue(machines[1].state)
    wait_for(lambda: queue.settle() or queue.get(id).state == "queued")
    assert queue.store.get(id).takeovers == 1

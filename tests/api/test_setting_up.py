"""From files to a running job: which table is the log, wrong columns, and what a job reports."""

import re
import zipfile

import pandas as pd
import pytest

from tests.support import orders
from tests.support.jobs import make_due
from tests.support.processes import command, wait_for

NETWORK = orders.JOB | {"model": {"type": "sequence", "dim": 8}, "train": {"epochs": 1}}


def large_catalogue(site):
    products = site.read("products.csv")
    unsold = pd.DataFrame({"sku": [f"x{n}" for n in range(30_000)], "title": "never sold"})
    return pd.concat([products, unsold])


@pytest.mark.parametrize("has_usual_names", [True, False])
def test_the_log_is_told_from_a_larger_catalogue(site, has_usual_names):
    names = {} if has_usual_names else {"sku": "thing", "customer": "who", "order_no": "trip"}
    site.write("a.csv", large_catalogue(site).rename(columns=names))
    site.write("b.csv", site.read("orders.csv").rename(columns=names))
    for paths in (["a.csv", "b.csv"], ["b.csv", "a.csv"]):
        tables = site.call("POST", "samples", {"path": paths})["tables"]
        assert [table["name"] for table in tables] == paths
        assert [table["name"] for table in tables if table["likeliest_log"]] == ["b.csv"]
    refusal = site.call("POST", "drafts", {"path": ["a.csv", "b.csv"]}, 422)
    assert "b.csv looks more like the log" in refusal["detail"]


def test_an_archive_of_several_tables_is_drafted_and_trained(site):
    with zipfile.ZipFile(site.home.data / "export.zip", "w") as archive:
        archive.writestr("products.csv", large_catalogue(site).to_csv(index=False))
        log = site.read("orders.csv")
        for month, rows in log.groupby(log["ordered_at"].str[:7]):
            archive.writestr(f"orders/{month}.csv", rows.to_csv(index=False))
    tables = site.call("POST", "samples", {"path": "export.zip"})["tables"]
    assert [(table["paths"], table["files"]) for table in tables] == [
        (["export.zip/orders/[0-9]*-[0-9]*.csv"], 3),
        (["export.zip/products.csv"], 1),
    ]
    job = site.call("POST", "drafts", {"path": "export.zip"})["job"]
    result = site.train(job | {"model": {"type": "linear"}, "features": {}})
    assert result["rows"]["train"] + result["rows"]["valid"] == len(log)
    assert result["checks"]["joins"][0]["match_rate"] == 1


def test_the_caller_can_say_whether_a_file_has_a_header(empty_site):
    rows = [f"user {n // 2 + 1},thing {n % 9 + 1}" for n in range(80)]
    (empty_site.home.data / "a.csv").write_text("\n".join(["first user,first thing", *rows]))

    def sampled(**choices):
        (table,) = empty_site.call("POST", "samples", {"path": "a.csv", **choices})["tables"]
        return table["has_header"], table["columns"], table["rows"][0][0]

    assert sampled() == (True, ["first user", "first thing"], "user 1")
    assert sampled(has_header={"a.csv": False}) == (False, ["column_1", "column_2"], "first user")
    columns = {"a.csv": ["item", "user"]}
    assert sampled(columns=columns) == (False, ["item", "user"], "first user")
    job = empty_site.call("POST", "drafts", {"path": "a.csv", "columns": columns})["job"]
    assert (job["data"]["columns"], job["user"], job["item"]) == (["item", "user"], "user", "item")
    for names in (["one"], ["a", "b", "c"], ["a", "a"]):
        empty_site.call("POST", "samples", {"path": "a.csv", "columns": {"a.csv": names}}, 422)


def test_a_model_is_named_after_its_files_and_not_after_the_data_root(site):
    log = site.read("orders.csv")
    for name in ("sales-1.csv", "sales-2.csv", "north.csv", "south.csv"):
        site.write(name, log)
    for path, name in [
        (["sales-1.csv", "sales-2.csv"], "sales"),
        ("sales-*.csv", "sales"),
        (["north.csv", "south.csv"], "north"),
    ]:
        assert site.call("POST", "drafts", {"path": path})["job"]["name"] == name


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"time": "customer"}, "time"),
        ({"time": None, "order": "sku"}, "order"),
        ({"weight": "customer"}, "weight"),
    ],
)
def test_an_id_cannot_take_a_second_role(site, changes, field):
    refusal = site.call("POST", "jobs", orders.JOB | changes, 422)
    assert refusal["field"] == field and "another column" in refusal["detail"]


def test_a_wrong_column_is_blamed_on_its_key_and_one_bad_row_is_not(site):
    log = site.read("orders.csv").assign(note="gift wrap")
    log.loc[5, "ordered_at"] = "soon"
    site.write("orders.csv", log)
    wrong = site.run(orders.JOB | {"time": "note"})
    assert wrong["field"] == "time" and "max_bad_rows" not in wrong["error"]
    bad_row = site.run(orders.JOB)
    assert bad_row["field"] is None and "line 7" in bad_row["error"]


def test_a_jobs_log_has_timed_stages_and_epochs_and_a_refit_is_no_epoch(site):
    job = site.run(NETWORK)
    lines = site.http.get(f"/v1/jobs/{job['id']}/logs").text.splitlines()
    timed = [line[21:] for line in lines if re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ ", line)]
    assert [line.split(":")[0] for line in timed if "loss" in line] == ["Epoch 1", "Refit"]
    assert (timed[0], timed[-1]) == ("Stage: preparing.", "The job has succeeded.")
    assert "Warning" not in "".join(lines)
    training = job["result"]["training"]
    assert (training["epochs"], training["best_epoch"]) == (1, 1)
    assert {point["epoch"] > 1 for point in training["curve"] if point["refit"]} == {True}


def test_a_job_counts_the_time_of_all_its_attempts(site):
    site.write("orders.csv", site.read("orders.csv").assign(ordered_at="soon"))
    first = site.run(orders.JOB)
    queued = site.call("POST", f"jobs/{first['id']}/resume")
    assert queued["seconds"] >= first["seconds"] > 0
    assert site.finished(first)["seconds"] > first["seconds"]


def test_a_schedule_shows_its_failed_run_until_one_succeeds(site):
    def after_a_run():
        before = site.call("GET", "models/shop/schedule")["last_ended"]
        make_due(site.home, "shop", days_ago=2 if before is None else 1)
        wait_for(lambda: site.call("GET", "models/shop/schedule")["last_ended"] != before)
        return site.call("GET", "models/shop/schedule")

    site.call("PUT", "models/shop/schedule", {"cron": "0 3 * * *", "job": orders.JOB})
    log = site.read("orders.csv")
    site.write("orders.csv", log.assign(ordered_at="soon"))
    failed = after_a_run()
    assert failed["troubles"] == ["failed"]
    assert site.call("GET", f"jobs/{failed['last_ended']}")["field"] == "time"
    site.write("orders.csv", log)
    assert after_a_run()["troubles"] == []


def test_the_version_that_a_schedule_starts_from_is_never_deleted(site):
    def schedule(parent, status=200):
        job = NETWORK | {"train": {"warm_start": parent}}
        return site.call("PUT", "models/shop/schedule", {"cron": "0 3 * * *", "job": job}, status)

    assert schedule(9, 422)["field"] == "job.train.warm_start"
    schedule(1)
    for _ in range(3):
        site.train(orders.JOB | {"keep_versions": 1, "promote": "always"})
    assert site.call("GET", "model-summaries")["models"][0]["versions"] == [1, 3, 4]
    assert "schedule needs it" in site.call("DELETE", "models/shop/versions/1", None, 409)["detail"]
    refused = command(site.home, "models", "delete", "shop", "1", status=2)
    assert "schedule needs it" in refused.stderr
    schedule("live")
    site.call("DELETE", "models/shop/versions/1", status=204)

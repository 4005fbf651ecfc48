"""After a 204, a user's id is in no reply and in no later version."""

import json
import random
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pandas as pd
import pytest

from tests.support import orders, shop
from tests.support.jobs import copy_of
from tests.support.processes import wait_for
from tests.support.site import files_that_hold, site_of

JOB = orders.JOB
ID = "erased-person"


def erase(site, user=ID, model=None, status=204):
    place = f"models/{model}/" if model else ""
    site.call("DELETE", f"{place}users/{quote(user, safe='')}", status=status)


def renamed(site):
    return site.read("orders.csv").replace({"customer": {"17850": ID}})


def live_files(site):
    return site.home.path.glob("live.sqlite*")


def test_a_user_is_shown_and_erased_in_every_model_present_and_future(store, site):
    site.write("orders.csv", renamed(site))
    for name in ("shop", "other"):
        site.train(JOB | {"name": name})
    planned = shop.but(JOB, name="planned", data={"events": True})
    site.call("PUT", "models/planned/schedule", {"cron": "0 3 29 2 *", "job": planned})
    site.ask("planned", "events", events=[{"user": ID, "item": "22423"}])
    models = site.call("GET", f"users/{ID}")["models"]
    assert {name: each["version"] for name, each in models.items()} == {
        "other": 1,
        "planned": None,
        "shop": 2,
    }
    assert all(each["history"] for each in models.values())

    erase(site)
    site.train(JOB | {"name": "later"})
    exists = site.call("GET", f"users/{ID}", status=404)
    assert ID not in json.dumps(exists)
    for name in ("shop", "other", "later"):
        assert site.ask(name, "recommend", user=ID)["fallback"]
    assert files_that_hold(ID, site.home.path / "models/later", *live_files(site)) == []
    assert (
        site.ask("later", "events", events=[{"user": ID, "item": "1", "time": 1.6e9}])["erased"]
        == 1
    )


def test_a_retried_batch_does_not_bring_a_user_back(store, site):
    now = datetime.now(UTC)
    events = [
        {"user": ID, "item": "22423", "time": "2020-12-20T10:00:00Z"},
        {"user": ID, "item": "22697", "id": "no time"},
        {"user": ID, "item": "22698", "time": f"{now + timedelta(hours=9):%Y-%m-%d %H:%M:%S}"},
    ]
    site.send(*events)
    erase(site, model="shop")
    reply = site.send(*events)
    assert (reply["accepted"], reply["duplicates"], reply["erased"]) == (0, 0, 3)
    site.call("GET", f"models/shop/users/{ID}", status=404)
    site.send({"user": ID, "item": "22699", "id": "a new one"})
    assert len(site.call("GET", f"models/shop/users/{ID}")["history"]) == 1


def test_no_later_version_has_rows_in_local_time_or_the_id_beside_an_order(site):
    rows = renamed(site)
    in_tokyo = f"{datetime.now(UTC) + timedelta(hours=9):%Y-%m-%d %H:%M:%S}"
    rows.loc[len(rows)] = ["last", ID, "22423", "1", in_tokyo]
    site.write(
        "heads.csv", rows.drop_duplicates("order_no")[["order_no", "customer", "ordered_at"]]
    )
    site.write("orders.csv", rows[["order_no", "sku"]])
    erase(site, model="shop")
    site.train(shop.but(JOB, data={"joins": [{"path": "heads.csv", "key": "order_no"}]}))
    assert files_that_hold(ID, site.home.path / "models/shop/2") == []


def test_the_id_leaves_job_records_and_results(site):
    site.write("orders.csv", renamed(site))
    site.write("customers.csv", pd.DataFrame({"customer": orders.CUSTOMERS, "city": "York"}))
    site.write("twice.csv", pd.DataFrame({"customer": [ID, ID], "city": "York"}))
    for table in ("customers.csv", "twice.csv"):
        joins = [*JOB["data"]["joins"], {"path": table, "key": "customer"}]
        site.run(shop.but(JOB, data={"joins": joins}))

    def replies():
        jobs = site.call("GET", "jobs")["jobs"]
        logs = [site.http.get(f"/v1/jobs/{job['id']}/logs").text for job in jobs]
        return [json.dumps(each) for each in (*jobs, logs, site.call("GET", "models"))]

    assert all(ID in reply for reply in replies())
    erase(site)
    assert not any(ID in reply for reply in replies())
    assert files_that_hold(ID, site.home.path / "jobs", site.home.path / "jobs.sqlite") == []
    assert site.call("GET", "models/shop")["damaged"] == {}


@pytest.mark.slow
def test_an_export_and_a_job_that_was_running_leave_the_id_out(tmp_path, trained):
    with site_of(copy_of(tmp_path, trained)) as site:
        job = site.call("POST", "jobs", shop.but(shop.BUYS, name="new", train={"epochs": 1}), 202)
        site.job_when(job["id"], "running")
        erase(site, "u123")
        site.finished(job)
        site.finished(site.call("POST", "models/buys/export", {"bits": 8}, 202))
        folders = [site.home.path / "models" / each for each in ("new/1", "buys/2")]
        assert all(each.exists() for each in folders) and files_that_hold('"u123"', *folders) == []
        assert site.ask("new", "recommend", user="u123")["fallback"]


def test_a_model_without_items_forgets_too(empty_site):
    site = empty_site
    shop.write(site.home.data)
    data = {"train": "log.csv", "joins": shop.SIDES[1:]}
    job = shop.but(
        shop.CLICKS | {"item": None, "data": data, "features": {"city": "id"}}, train={"epochs": 1}
    )
    site.home.train(job)

    def unknown():
        return site.ask("clicks", "predict", rows=[{"user": "u123"}])["unknown"]

    assert unknown() == [[]] and site.call("GET", "users/u123")["models"]["clicks"]["fields"]
    erase(site, "u123")
    assert unknown() == [["user", "city"]]
    site.home.train(job)
    assert files_that_hold('"u123"', site.home.path / "models/clicks/2") == []


@pytest.mark.slow
def test_no_erased_id_or_field_stays_in_sqlites_file(site):
    generator = random.Random(0)
    users = [f"<{n}{'x' * generator.randrange(60)}>" for n in range(900)]
    for round in range(4):
        generator.shuffle(users)
        site.send(*({"user": user, "item": "22423"} for user in users))
        changes = [
            {"id": user, "fields": {f"mail{round}": f"{user}@example.org"}} for user in users
        ]
        site.call("PATCH", "models/shop/users", {"users": changes})
    for user in users[:450]:
        erase(site, user, "shop")
    stored = b"".join(path.read_bytes() for path in live_files(site))
    assert [user for user in users if user.encode() in stored] == users[450:]


def test_a_reader_of_the_file_delays_the_204_and_no_write(site):
    site.send({"user": ID, "item": "22423"})
    with closing(sqlite3.connect(site.home.path / "live.sqlite")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM shardrec_heads").fetchall()
        erase(site, model="shop", status=503)
        assert site.ask("shop", "recommend", user=ID)["fallback"]
        assert site.send({"user": "other", "item": "22423"})["accepted"] == 1
    wait_for(lambda: not files_that_hold(ID, *live_files(site)), 20)
    erase(site, model="shop")


@pytest.mark.parametrize("user", ["two\nlines", "a/b", "..", "a?b#c"])
def test_any_id_that_can_be_recorded_can_be_erased_and_is_not_logged(site, user, capfd):
    path = quote(user, safe="").replace(".", "%2E")
    for place in ("models/shop/users", "users"):
        site.send({"user": user, "item": "22423"})
        assert site.call("GET", f"{place}/{path}")["id"] == user
        site.call("DELETE", f"{place}/{path}", status=204)
        site.call("GET", f"{place}/{path}", status=404)
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    paths = {line["path"] for line in lines if "/users/" in line.get("path", "")}
    assert paths == {"/v1/users/{id}", "/v1/models/shop/users/{id}"}


def test_counts_that_wait_in_another_process_do_not_come_back(site):
    site.send({"user": "other", "item": "22423"})
    with site_of(site.home) as other:
        other.ask("shop", "popular", user=ID)
        erase(site, model="shop")
    assert site.call("GET", "models/shop/online")["versions"][0]["users"] == 0


def test_a_server_that_starts_without_its_database_serves_no_list(
    tmp_path, first_day, postgres, monkeypatch
):
    monkeypatch.setenv("SHARDREC_DATABASE_URL", postgres.new_database())
    home = copy_of(tmp_path, first_day)
    with site_of(home) as site:
        erase(site, "17850", "shop")
    postgres.crash()
    with site_of(home) as site:
        try:
            site.ask("shop", "recommend", 503, user="17850")
        finally:
            postgres.start()
        reply = wait_for(
            lambda: (
                site.http.post("/v1/models/shop/recommend", json={"user": "17850"})
                .json()
                .get("unknown")
            )
        )
        assert reply == ["17850"]

"""Small inputs that once cost much. Work is counted in steps and bytes, never in seconds."""

import io
import os
import sqlite3
import struct
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor, as_completed

import psycopg
import pyarrow as pa
import pytest

from recommender.inference.lists import columns
from service.api.dispatch import Dispatcher
from tests.support import orders
from tests.support.jobs import copy_of
from tests.support.processes import wait_for
from tests.support.site import site_of
from training.job_folder import JobFolder


def add_items(site, start, stop):
    for first in range(start, stop, 10_000):
        numbers = range(first, min(stop, first + 10_000))
        items = [{"id": f"n{n}", "fields": {"title": f"thing {n}", "price": n}} for n in numbers]
        site.call("PATCH", "models/shop/items", {"items": items})
    wait_for(lambda: site.http.get(f"/v1/models/shop/items/n{stop - 1}").is_success)


def test_many_conditions_parse_a_column_once_and_leave_the_small_lane(site, monkeypatch):
    add_items(site, 0, 5000)
    parsed, lanes = [], []
    run = Dispatcher.run
    monkeypatch.setattr(columns, "parse_number", lambda value: parsed.append(value) or float(value))
    monkeypatch.setattr(
        Dispatcher,
        "run",
        lambda self, work, large: lanes.append(large) or run(self, work, large=large),
    )
    conditions = [{"column": "price", "at_least": 4900 + n} for n in range(100)]
    assert site.listed(filter=conditions) == ["n4999"]
    assert lanes == [True] and len(parsed) < 6000


def test_a_reply_has_each_field_once_and_a_limit(site):
    spellings = ["title", "Title"]
    assert site.ask("shop", "popular", 422, fields=spellings)["field"] == "fields[1]"
    for start in range(0, 400, 100):
        items = [
            {"id": f"n{n}", "fields": {"text": "x" * 100_000}} for n in range(start, start + 100)
        ]
        site.call("PATCH", "models/shop/items", {"items": items})
    assert "32 million" in site.ask("shop", "popular", 422, fields=["text"], k=1000)["detail"]


def test_blanked_fields_make_room_for_others(site):
    for round in range(3):
        names = [f"f{round}_{n}" for n in range(100)]
        site.change("22423", **dict.fromkeys(names, 1))
        site.change("22423", **dict.fromkeys(names))
    assert site.change("22423", stock=None)["accepted"] == 1
    assert site.call("GET", "models/shop/items/22423")["fields"]["stock"] is None


@pytest.fixture
def sqlite_steps(monkeypatch):
    """A list that grows with every hundred steps of any SQLite connection but a follower's."""
    steps = []
    connect = sqlite3.connect

    def note():
        if not threading.current_thread().name.startswith("follower"):
            steps.append(1)

    def counting(path, *arguments, **options):
        connection = connect(path, *arguments, **options)
        if "jobs.sqlite" not in str(path):
            connection.set_progress_handler(note, 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    return steps


def test_one_user_or_one_search_costs_the_same_in_ten_times_the_data(sqlite_steps, site):
    costs = []
    for start, stop in ((0, 2000), (2000, 20_000)):
        add_items(site, start, stop)
        for first in range(start, stop, 2000):
            site.send(*({"user": n, "item": "22423", "id": n} for n in range(first, first + 2000)))
        site.call("GET", "models/shop/items?q=builds+the+index")
        sqlite_steps.clear()
        assert site.call("GET", "models/shop/items?q=teapot")["items"] == []
        assert site.call("GET", f"models/shop/users/{start}")["history"]
        site.call("DELETE", f"models/shop/users/{start}", status=204)
        costs.append(len(sqlite_steps))
    assert costs[1] < 2 * costs[0] + 20


def lying_zip(method):
    """It says that its member is small."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive, archive.open("a.csv", "w") as member:
        for _ in range(150):
            member.write(bytes(1 << 20))
    return buffer.getvalue().replace(struct.pack("<I", 150 << 20), struct.pack("<I", 1000))


def long_name_tar():
    buffer = io.BytesIO()
    with tarfile.open(
        fileobj=buffer, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT
    ) as archive:
        archive.addfile(tarfile.TarInfo("a" * (150 << 20)))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "make"),
    [("a.zip", lambda: lying_zip(zipfile.ZIP_BZIP2)), ("a.tar.gz", long_name_tar)],
    ids=["bzip2 in a zip", "a long name in a tar"],
)
def test_a_small_archive_takes_little_memory(empty_site, name, make):
    (empty_site.home.data / name).write_bytes(make())
    tracemalloc.start()
    try:
        refusal = empty_site.call("POST", "samples", {"path": name}, 422)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "damaged" in refusal["detail"] and peak < 50 << 20


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_sound_zip_of_any_method_is_read(empty_site, method):
    with zipfile.ZipFile(empty_site.home.data / "a.zip", "w", method) as archive:
        archive.writestr("a.csv", "user,item\n" + "u,i\n" * 5000)
    (table,) = empty_site.call("POST", "samples", {"path": "a.zip"})["tables"]
    assert table["rows"][0] == ["u", "i"]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["gzip", "zstd", "bz2"])
def test_a_compressed_file_has_the_limit_of_an_archive(empty_site, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write((b"u" + b" " * 65_000 + b",i\n") * 16)
    block = sink.getvalue().to_pybytes()
    (empty_site.home.data / "log.csv").write_bytes(block * 300)
    job = {"name": "m", "task": "retrieval", "user": "u", "item": "i", "model": {"type": "linear"}}
    ended = empty_site.run(job | {"data": {"train": "log.csv", "columns": ["u", "i"]}})
    assert "expands to more than 256 MiB" in ended["error"]


def test_a_query_without_end_is_stopped(empty_site, monkeypatch):
    sqlite3.connect(empty_site.home.data / "shop.db").close()
    monkeypatch.setenv("SHARDREC_CONNECTION_SHOP", f"sqlite:///{empty_site.home.data}/shop.db")
    monkeypatch.setattr("training.read.sql._SQLITE_SECONDS", 1)
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT max(x) FROM n"
    refusal = empty_site.call(
        "POST", "drafts", {"path": {"sql": endless, "connection": "shop"}}, 422
    )
    assert "has not ended" in refusal["detail"]


def test_an_orphaned_transaction_holds_up_only_its_own_model(
    tmp_path, first_day, postgres, monkeypatch
):
    url = postgres.new_database()
    monkeypatch.setenv("SHARDREC_DATABASE_URL", url)
    home = copy_of(tmp_path, first_day)
    home.train(orders.JOB | {"name": "other"})
    event = {"user": "u", "item": "22423"}
    with site_of(home) as site, psycopg.connect(url) as orphan, ThreadPoolExecutor(10) as callers:
        site.send(event)
        orphan.execute("UPDATE shardrec_heads SET serial = serial")
        body = {"events": [event]}
        blocked = [
            callers.submit(site.http.post, "/v1/models/shop/events", json=body) for _ in range(10)
        ]
        assert next(as_completed(blocked)).result().status_code == 503
        assert site.ask("other", "events", events=[event])["accepted"] == 1
        assert not all(each.done() for each in blocked)
        orphan.rollback()


@pytest.mark.slow
def test_a_job_yields_the_cores_to_requests_and_its_threads_spin_only_briefly(site, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    spec = orders.JOB | {"model": {"type": "two_tower"}, "train": {"epochs": 1}}
    job = site.call("POST", "jobs", spec, 202)
    folder = JobFolder(site.home.path / "jobs" / job["id"])
    site.job_when(job["id"], "running")
    wait_for(lambda: folder.has_started() and folder.started_pid())
    assert os.getpriority(os.PRIO_PROCESS, folder.started_pid()) == min(19, os.nice(0) + 10)
    site.finished(job)
    assert "GOMP_SPINCOUNT = '10000'" in site.http.get(f"/v1/jobs/{job['id']}/logs").text

"""The time cost of keeping a home in a bucket, and of backups."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from benchmarks.bench import SHARDREC, Bench, Json
from service.home import Home
from service.jobs.store import JobStore
from service.live.opening import open_log
from service.live.records import NewEvent
from service.transfer import homes
from shardrec_client import Client
from tests.support.postgres import Postgres
from tests.support.s3 import S3Server

_BATCH = 10_000


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def bucket_cost(bench: Bench) -> Json:
    """Time upload, training and a new replica's first list, with a folder and with a bucket."""
    with S3Server() as s3, Postgres() as postgres:
        urls = {
            "SHARDREC_STORAGE_URL": "s3://shop/home",
            "SHARDREC_DATABASE_URL": postgres.new_database(),
        }
        settings = {"folder": {}, "bucket": s3.environment() | urls}
        figures = {
            name: _first_day(replace(bench, work=bench.work / name, variables=variables))
            for name, variables in settings.items()
        }
    return figures | {"same_list": figures["folder"]["titles"] == figures["bucket"]["titles"]}


def _first_day(bench: Bench) -> Json:
    shutil.rmtree(bench.work, ignore_errors=True)
    bench.work.mkdir(parents=True)
    files = sorted((bench.data / "online-retail").glob("*.csv.gz"))
    with (
        bench.server(SHARDREC, "serve", f"--data-root={bench.work / 'data'}") as (url, _),
        Client(url, trust_env=False) as client,
    ):
        upload = _seconds(lambda: [client.upload(file, f"days/{file.name}") for file in files])
        job = client.draft("days")["job"] | {"name": "retail"}
        training = _seconds(lambda: client.wait(client.submit(job)["id"]))
        result = client.version("retail", 1)
    empty = replace(bench, work=bench.work / "replica") if bench.variables else bench
    empty.work.mkdir(exist_ok=True)
    started = time.perf_counter()
    with (
        empty.server(SHARDREC, "serve", "--role=inference") as (url, _),
        Client(url, trust_env=False) as client,
    ):
        items = client.recommend("retail", user="17850", fields=["Description"])["items"]
        first_list = time.perf_counter() - started
    return {
        "upload_seconds": upload,
        "job_seconds": training,
        "first_list_seconds": first_list,
        "metrics": result["metrics"]["served"],
        "titles": [item["fields"]["Description"] for item in items],
    }


def backup_cost(bench: Bench) -> Json:
    """Time the backup and restore of a live log, and its deletion by `keep_events`."""
    figures = {}
    with Postgres() as postgres:
        for store, new_database in (("sqlite", str), ("postgresql", postgres.new_database)):
            for events in (100_000, 1_000_000):
                folder = bench.work / "backups"
                shutil.rmtree(folder, ignore_errors=True)
                home, restored = (Home(folder / name, new_database()) for name in ("old", "new"))
                JobStore(home).counts()
                with closing((log := open_log(home, writable=True)).database):
                    for first in range(0, events, _BATCH):
                        numbers = range(first, first + _BATCH)
                        log.add_events("m", [_event(number, events) for number in numbers])
                    figures[f"{store}, {events} events"] = {
                        "backup": _seconds(partial(homes.backup, home, folder / "copy", None)),
                        "restore": _seconds(
                            partial(homes.restore, folder / "copy", restored, None)
                        ),
                        "drop": _seconds(partial(log.drop_events, "m", time.time() + 60)),
                    }
    return figures


def _event(number: int, events: int) -> NewEvent:
    """Return event `number` of a log of `events` events, in which each user has 20."""
    return NewEvent(
        f"u{number % (events // 20)}", f"i{number % 5000}", number, event_id=str(number)
    )

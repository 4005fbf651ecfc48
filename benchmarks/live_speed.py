"""Live data speed: the delay until a write shows, event throughput, and a large overlay's cost."""

import json
import re
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import httpx
import numpy as np
import pandas as pd
import psutil
import psycopg

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json, spread
from benchmarks.connection import ModelConnection
from benchmarks.jobs import zipf
from benchmarks.next_items import next_job
from benchmarks.protocols import retail_lines
from embeddings.keys import id_key
from tests.support.postgres import Postgres

_NAME = "retail-titles"
_BATCH = 100


class _Traffic:
    """Generated events on Online Retail's products, by its customers and by new ones."""

    def __init__(self, bench: Bench) -> None:
        folder = next_protocols.prepare("retail-month", bench.data, bench.work)
        past = pd.read_csv(folder / "past.csv", dtype=str)
        lines = retail_lines(bench.data).drop_duplicates("StockCode")
        titles = pd.DataFrame({"item": lines.StockCode, "title": lines.Description})
        titles[titles.item.isin(past.item)].to_csv(folder / "titles.csv", index=False)
        job = next_job(folder, name=_NAME, features={"title": "text"})
        job["data"]["joins"] = [{"path": folder / "titles.csv", "key": "item"}]
        self.result = bench.train_once(job)
        self.titles = titles.title.tolist()
        self.customers = past.user.unique().tolist()
        self.items = past.item.value_counts().index.tolist()
        self.users = [*self.customers, *(f"visitor-{n}" for n in range(50_000))]
        self.random = np.random.default_rng(0)
        self._now = pd.Timestamp(past.time.max()).timestamp()

    def events(self, count: int) -> list[Json]:
        """Return `count` events with unique ids, in runs of ten per user."""
        users = self.random.integers(len(self.users), size=count // 10).repeat(10)
        items = zipf(self.random, len(self.items), count)
        self._now += count
        return [
            {
                "user": self.users[user],
                "item": self.items[item],
                "time": self._now - count + number,
                "id": uuid.uuid4().hex,
            }
            for number, (user, item) in enumerate(zip(users, items, strict=True))
        ]


def _on_both_stores(bench: Bench, measure: Callable[[Bench, _Traffic], Json]) -> Json:
    traffic = _Traffic(bench)
    figures = {"sqlite": measure(bench.with_copy_of(traffic.result, "live"), traffic)}
    with Postgres() as postgres:
        url = postgres.new_database()
        copy = bench.with_copy_of(traffic.result, "live", SHARDREC_DATABASE_URL=url)
        return figures | {"postgresql": measure(copy, traffic)}


@contextmanager
def _repeating(*works: Callable[[], object]) -> Iterator[list[int]]:
    """Run each function in a loop on its own thread, for up to 5 minutes. Yield the run counts."""
    stop = threading.Event()
    counts = [0] * len(works)
    deadline = time.monotonic() + 300

    def repeat(number: int) -> None:
        while not stop.is_set() and time.monotonic() < deadline:
            works[number]()
            counts[number] += 1

    threads = [threading.Thread(target=repeat, args=(number,)) for number in range(len(works))]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _one_to_each_worker(url: str, pid: int, workers: int) -> list[ModelConnection]:
    by_worker: dict[int, ModelConnection] = {}
    for _ in range(2000):
        connection = ModelConnection(url, _NAME)
        connection.call("POST", "recommend")
        port = connection.http.sock.getsockname()[1]
        for worker in psutil.Process(pid).children():
            if any(each.raddr and each.raddr.port == port for each in worker.net_connections()):
                by_worker[worker.pid] = connection
        if len(by_worker) == workers:
            return list(by_worker.values())
        for kept in by_worker.values():  # or it would be closed as idle
            kept.call("POST", "recommend")
    raise RuntimeError("A worker takes no connections.")


def _delays(bench: Bench, traffic: _Traffic) -> Json:
    with ExitStack() as stack:
        replica, _ = stack.enter_context(bench.server(SHARDREC, "serve", "--role=inference"))
        api, pid = stack.enter_context(bench.server(SHARDREC, "serve", "--workers=2"))
        probes = [*_one_to_each_worker(api, pid, 2), ModelConnection(replica, _NAME)]

        def delay(method: str, route: str, write: Json, ask: Json, shows: Callable) -> float:
            """Return the seconds from sending a write until all three processes show it."""
            started = time.perf_counter()
            probes[0].call(method, route, **write)
            for probe in probes:
                while not shows(probe.call("POST", "recommend", **ask)):
                    if time.perf_counter() - started > 30:
                        raise TimeoutError
            return time.perf_counter() - started

        def asking(url: str) -> Callable[[], object]:
            connection = ModelConnection(url, _NAME)
            return lambda: connection.call("POST", "recommend", user=traffic.customers[7])

        writer = ModelConnection(api, _NAME)
        load = [lambda: writer.call("POST", "events", events=traffic.events(_BATCH))]
        load += [asking(url) for url in (api, api, replica, replica)]
        seconds: dict[str, list[float]] = {"event": [], "hidden": [], "new item": []}
        started = time.perf_counter()
        with _repeating(*load) as counts:
            for number, item in enumerate(traffic.items[:50]):
                new = f"probe-{number}"
                write: Json = {"events": [{"user": new, "item": item, "time": "2011-11-01"}]}
                seconds["event"].append(
                    delay("POST", "events", write, {"user": new}, lambda r: not r["fallback"])
                )
                write = {"items": [{"id": item, "hidden": True}]}
                seconds["hidden"].append(
                    delay("PATCH", "items", write, {"candidates": [item]}, lambda r: not r["items"])
                )
                write = {"items": [{"id": new, "fields": {"title": traffic.titles[number]}}]}
                seconds["new item"].append(
                    delay("PATCH", "items", write, {"candidates": [new]}, lambda r: r["items"])
                )
        elapsed = time.perf_counter() - started
    figures = {kind: {"median": np.median(all), "max": max(all)} for kind, all in seconds.items()}
    rates = {"events": counts[0] * _BATCH / elapsed, "lists": sum(counts[1:]) / elapsed}
    return figures | {"load a second": rates}


def live_delay(bench: Bench) -> Json:
    return _on_both_stores(bench, _delays)


def _intake(bench: Bench, traffic: _Traffic) -> Json:
    """Compare the event route's throughput with plain inserts, one transaction per batch."""
    url = bench.variables.get("SHARDREC_DATABASE_URL")
    marks = ", ".join(["%s" if url else "?"] * 6)
    columns = "model, serial, user_key, item_id, time, event_id"
    insert = f"INSERT INTO shardrec_recorded_events ({columns}) VALUES ({marks})"
    rates: dict[str, list[float]] = {"bare": [], "route": []}
    serial = 0
    with bench.server(SHARDREC, "serve") as (api, _):
        ModelConnection(api, _NAME).call("POST", "events", events=traffic.events(_BATCH))
        bare = psycopg.connect(url) if url else sqlite3.connect(bench.work / "home/live.sqlite")
        if not url:
            bare.execute("PRAGMA synchronous = FULL")
        with closing(bare):
            for _ in range(5):
                batches = [traffic.events(_BATCH) for _ in range(300)]
                bodies = [json.dumps({"events": batch}).encode() for batch in batches]
                events = enumerate((each for batch in batches for each in batch), serial)
                rows = [
                    (
                        "bare",
                        number,
                        id_key(event["user"]),
                        event["item"],
                        event["time"],
                        event["id"],
                    )
                    for number, event in events
                ]
                serial += len(rows)

                started = time.perf_counter()
                for start in range(0, len(rows), _BATCH):
                    bare.cursor().executemany(insert, rows[start : start + _BATCH])
                    bare.commit()
                rates["bare"].append(len(rows) / (time.perf_counter() - started))
                connection = ModelConnection(api, _NAME)
                started = time.perf_counter()
                for body in bodies:
                    connection.send("POST", "events", body)
                rates["route"].append(len(rows) / (time.perf_counter() - started))
                time.sleep(0.5)  # let the follower finish before the next inserts are timed
    ratios = np.divide(rates["route"], rates["bare"]).tolist()
    return {name: spread(values) for name, values in (rates | {"ratio": ratios}).items()}


def live_intake(bench: Bench) -> Json:
    return _on_both_stores(bench, _intake)


def _fill(url: str, traffic: _Traffic) -> None:
    """Add 10,000 items, each titled with parts of two real titles, and then a million events."""
    connection = ModelConnection(url, _NAME)
    words = [title.split() for title in traffic.titles]
    items = [
        {"id": f"new-{number}", "fields": {"title": " ".join(words[a][:2] + words[b][-2:])}}
        for number, (a, b) in enumerate(traffic.random.integers(len(words), size=(10_000, 2)))
    ]
    connection.call("PATCH", "items", items=items)
    traffic.items = [*traffic.items, *(item["id"] for item in items)]
    for _ in range(100):
        connection.call("POST", "events", events=traffic.events(10_000))


def _overlay(bench: Bench, traffic: _Traffic) -> Json:
    stored_items = traffic.items
    with bench.server(SHARDREC, "serve") as (url, _):
        _fill(url, traffic)
    traffic.items = stored_items
    empty = bench.with_copy_of(traffic.result, "empty")
    figures: Json = {}
    with ExitStack() as stack:
        urls = {}
        for label, home in {"none": empty, "overlay": bench}.items():
            started = time.perf_counter()
            urls[label], pid = stack.enter_context(home.server(SHARDREC, "serve"))
            seconds = time.perf_counter() - started
            figures[label] = {"start": seconds, "memory": psutil.Process(pid).memory_info().rss}
        metrics = httpx.get(f"{urls['overlay']}/metrics", trust_env=False).text
        figures["held"] = dict(re.findall(r"^shardrec_overlay_(\w+)\S+ (\S+)", metrics, re.M))
        connections = {label: ModelConnection(url, _NAME) for label, url in urls.items()}
        times: dict[str, list[float]] = {label: [] for label in urls}
        for user in traffic.customers[:2000]:
            for label in traffic.random.permutation(list(connections)).tolist():
                connection = connections[label]
                started = time.perf_counter()
                connection.call("POST", "recommend", user=user)
                times[label].append(time.perf_counter() - started)
    for label, seconds in times.items():
        figures[label]["median ms"] = 1000 * np.median(seconds)
        figures[label]["p99 ms"] = 1000 * np.quantile(seconds, 0.99)
    return figures | {"ratio": np.median(times["overlay"]) / np.median(times["none"])}


def live_overlay(bench: Bench) -> Json:
    return _on_both_stores(bench, _overlay)

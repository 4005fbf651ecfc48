"""End-to-end benchmarks of the default model: serving under load, job time, and size."""

import json
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd

from benchmarks import next_protocols
from benchmarks.bench import Bench, Json, spreads
from benchmarks.connection import ModelConnection
from benchmarks.jobs import protocol_job, zipf
from benchmarks.next_items import list_ndcg, next_job, topical_log
from benchmarks.serving import measure_load
from benchmarks.shop_pages import retail_job
from recommender.store import layout

_CONNECTIONS = 32
_ROUNDS = 5
_SECONDS = 4
_EVENTS_A_BATCH = 100
_BATCHES_A_SECOND = 10
_FIRST_MOMENT = time.monotonic()
_RULES = {
    "filter": {"column": "price", "at_most": 5},
    "max_per": {"kind": 2},
    "boost": [{"filter": {"column": "price", "at_least": 3}, "factor": 2}],
    "pin": [{"id": "23084", "position": 3}],
    "fields": ["title"],
}


@contextmanager
def _sending_events(
    url: str, name: str, users: Sequence[object], items: Sequence[object], start: float
) -> Iterator[None]:
    """Send 1,000 events per second, ten per user, with timestamps from `start` on."""
    stop, random = threading.Event(), np.random.default_rng(time.time_ns())
    drawn = iter(zipf(random, len(items), 100_000).tolist())
    sent = []

    def send() -> None:
        connection = ModelConnection(url, name)
        with closing(connection.http):
            while not stop.wait(began + len(sent) / _BATCHES_A_SECOND - time.monotonic()):
                visitors = random.integers(len(users), size=_EVENTS_A_BATCH // 10).repeat(10)
                now = start + time.monotonic() - _FIRST_MOMENT
                events = [
                    {"user": users[user], "item": items[next(drawn)], "time": now}
                    for user in visitors.tolist()
                ]
                sent.append(connection.call("POST", "events", events=events))

    began = time.monotonic()
    (thread := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if len(sent) < 0.95 * _BATCHES_A_SECOND * (time.monotonic() - began) - 1:
        raise RuntimeError("The server has not kept up with the events.")


def _rate(bench: Bench, url: str, name: str, bodies: list[Json]) -> float:
    route = f"{url}/v1/models/{name}/recommend"
    return measure_load(bench, route, bodies, _CONNECTIONS, _SECONDS).requests_a_second


def _in_turns(cases: dict[str, Callable[[], float]]) -> list[dict[str, float]]:
    """Run the cases in turn for `_ROUNDS` rounds, after one discarded warm-up round."""
    return [{name: case() for name, case in cases.items()} for _ in range(1 + _ROUNDS)][1:]


def _retail(bench: Bench) -> tuple[Json, pd.DataFrame, list[Json]]:
    """Return the job, its log, and a request for each customer."""
    job = retail_job(bench, "auto")
    past = pd.read_csv(job["data"]["train"], dtype=str)
    users = past.user.drop_duplicates().sample(frac=1, random_state=0)
    return job, past, [{"user": user} for user in users]


def list_rate(bench: Bench) -> Json:
    """Measure lists per second on Online Retail: against `RELEASE`, with events, and with rules."""
    job, past, bodies = _retail(bench)
    name, release = job["name"], bench.of_release()
    release.train_once(job)
    quiet, live = (bench.with_copy_of(bench.train_once(job), each) for each in ("quiet", "live"))
    ruled = [body | {"scenario": "shelf"} for body in bodies]
    with ExitStack() as stack:
        old, ours, busy = (
            stack.enter_context(each.serving())[0] for each in (release, quiet, live)
        )
        for url in (ours, busy):
            ModelConnection(url, name).call("PUT", "scenarios/shelf", **_RULES)
        # Most events come from extra users, so that the customers' histories barely grow.
        users = [*past.user.unique(), *(f"visitor-{n}" for n in range(50_000))]
        items, newest = past.item.value_counts().index.tolist(), pd.Timestamp(past.time.max())

        def with_events(asked: list[Json]) -> float:
            with _sending_events(busy, name, users, items, newest.timestamp()):
                return _rate(bench, busy, name, asked)

        rounds = _in_turns(
            {
                "release": partial(_rate, bench, old, name, bodies),
                "plain": partial(_rate, bench, ours, name, bodies),
                "rules": partial(_rate, bench, ours, name, ruled),
                "events": partial(with_events, bodies),
                "both": partial(with_events, ruled),
            }
        )
    for each in rounds:
        each |= {
            f"{key} over plain": each[key] / each["plain"] for key in ("rules", "events", "both")
        }
        each["plain over release"] = each["plain"] / each["release"]
    return spreads(rounds)


def list_rate_million(bench: Bench) -> Json:
    """Measure lists per second under live events, with 10,000 and with a million items.

    The logs are generated, and one request in ten is for a cold-start user.
    """
    bodies = [{"user": user if user % 10 else f"new-{user}"} for user in range(5000)]
    cases, sources = {}, {}
    with ExitStack() as stack:
        for items in (10_000, 1_000_000):
            log, name = topical_log(2_000_000, items), f"items-{items}"
            log.to_parquet(path := bench.work / f"{name}.parquet")
            job = {
                "name": name,
                "task": "retrieval",
                "user": "user",
                "item": "item",
                "time": "time",
            }
            result = bench.train_once(job | {"data": {"train": path}})
            sources[name] = [each["name"] for each in result["sources"] if each["used"]]
            url, _ = stack.enter_context(bench.with_copy_of(result, name).serving())
            popular = log.item.value_counts().index.tolist()
            events = partial(_sending_events, url, name, range(100_000), popular, log.time.max())

            def rate(url: str = url, name: str = name, events: Callable = events) -> float:
                with events():
                    return _rate(bench, url, name, bodies)

            cases[name] = rate
        rounds = _in_turns(cases)
    for each in rounds:
        each["ratio"] = each["items-1000000"] / each["items-10000"]
    return spreads(rounds) | {"sources": sources}


def lists_during_job(bench: Bench) -> Json:
    """Measure list latency on four connections while the same server runs a default job."""
    job, _, bodies = _retail(bench)
    copy = bench.with_copy_of(bench.train_once(job), "training")
    other = next_job(next_protocols.prepare("beauty-next", bench.data, bench.work))
    figures = {}
    with (
        copy.serving(f"--data-root={bench.work}") as (url, _),
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        route = f"{url}/v1/models/{job['name']}/recommend"
        figures["idle"] = vars(measure_load(bench, route, bodies, 4, 20))
        id = http.post("/v1/jobs", content=json.dumps(other, default=str)).json()["id"]
        figures["during a job"] = vars(measure_load(bench, route, bodies, 4, 20))
        figures["the job's stage by then"] = http.get(f"/v1/jobs/{id}").json()["progress"]["stage"]
        http.post(f"/v1/jobs/{id}/cancel")
    return figures


def _served_bytes(version: Path) -> int:
    files = [path for path in version.rglob("*") if path.is_file()]
    served = [path for path in files if layout.is_for_serving(str(path.relative_to(version)))]
    return sum(path.stat().st_size for path in served)


def _gains(bench: Bench, job: Json, folder: Path, version: int) -> np.ndarray:
    """Return each user's NDCG@10 on the protocol's `future.csv`, with lists from a server."""
    wanted = pd.read_csv(folder / "future.csv", dtype=str).groupby("user").item.agg(set)
    with bench.serving() as (url, _):
        server = ModelConnection(url, job["name"])
        lists = (
            server.call("POST", f"recommend?version={version}", user=user) for user in wanted.index
        )
        ids = [[item["id"] for item in each["items"]] for each in lists]
    return np.array(list(map(list_ndcg, ids, wanted)))


def job_time(bench: Bench) -> Json:
    """Compare a default job's duration, served size and NDCG@10 with those of `RELEASE`."""
    figures: Json = {}
    for protocol in ("ta-feng-month", "beauty-next"):
        folder = next_protocols.prepare(protocol, bench.data, bench.work)
        job = next_job(folder, name=f"timed-{protocol}")
        seconds, sizes, gains = {}, {}, {}
        for who, each in {"release": bench.of_release(), "now": bench}.items():
            shutil.rmtree(each.work / "home" / "models" / job["name"], ignore_errors=True)
            trained = each.train(job)
            seconds[who] = trained.stages["end"]
            sizes[who] = _served_bytes(each.folder(trained.result))
            gains[who] = _gains(each, job, folder, trained.result["version"])
        lead = gains["now"] - gains["release"]
        figures[protocol] = {
            "seconds": seconds,
            "times as fast": seconds["release"] / seconds["now"],
            "served bytes": sizes,
            "NDCG@10": {who: each.mean() for who, each in gains.items()},
            "standard error": gains["now"].std() / len(lead) ** 0.5,
            "lead": {"mean": lead.mean(), "paired error": lead.std() / len(lead) ** 0.5},
        }
    return figures


def job_against_ease(bench: Bench) -> Json:
    """Time a default job on each of ML-1M's random splits, against one fit of EASE."""
    rounds = []
    for folder in bench.splits("ml1m-top10"):
        job = protocol_job(folder, name=f"timed-ml1m-{folder.name}")
        shutil.rmtree(bench.work / "home" / "models" / job["name"], ignore_errors=True)
        trained = bench.train(job)
        ease = bench.peer("ease.py", folder / "train.csv", bench.work / "ease.npz")["seconds"]
        ours = {"seconds": trained.stages["end"], "NDCG@10": trained.metric()}
        rounds.append(ours | {"EASE seconds": ease, "ratio": trained.stages["end"] / ease})
    return spreads(rounds)

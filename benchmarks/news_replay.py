"""Replays a day of Globo's clicks through a server, asking for a list before some of them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.connection import ModelConnection
from benchmarks.next_items import list_ndcg

_ASKED = 5000
_BATCH = 10_000
_DAY = 86400
_OCTOBER_1 = pd.Timestamp("2017-10-01").timestamp()
_JOB = {"name": "globo", "task": "retrieval", "user": "user", "item": "item", "time": "time"}


def clicks_of(data: Path, first_day: int, last_day: int) -> pd.DataFrame:
    """Return every fourth reader's clicks on those days of October 2017, in order."""
    table = pd.read_parquet(data / "globo" / "clicks.parquet").query("user_id % 4 == 0")
    clicks = pd.DataFrame({"user": table.user_id, "item": table.click_article_id}).astype(str)
    clicks["time"] = table.click_timestamp.astype("int64") / 1000
    days = 1 + (clicks.time - _OCTOBER_1) // _DAY
    return clicks[days.between(first_day, last_day)].sort_values("time", kind="stable")


def asked_clicks(clicks: pd.DataFrame) -> list[int]:
    return sorted(np.random.default_rng(0).choice(len(clicks), _ASKED, replace=False).tolist())


def send(site: ModelConnection, clicks: pd.DataFrame) -> None:
    """Send clicks as events, and return once the server has applied them.

    A `recommend` call for a batch's last user waits until that user's events are applied.
    """
    for start in range(0, len(clicks), _BATCH):
        site.call("POST", "events", events=clicks[start : start + _BATCH].to_dict("records"))
        site.call(
            "POST", "recommend", user=clicks.user.iloc[min(start + _BATCH, len(clicks)) - 1], k=1
        )


def served_gains(site: ModelConnection, clicks: pd.DataFrame, asked: list[int]) -> list[float]:
    gains = []
    for sent, row in zip([0, *asked], asked, strict=False):
        send(site, clicks[sent:row])
        listed = site.call("POST", "recommend", user=clicks.user.iloc[row])["items"]
        gains.append(list_ndcg([item["id"] for item in listed], [clicks.item.iloc[row]]))
    return gains


def rule_gains(
    past: pd.DataFrame, clicks: pd.DataFrame, asked: list[int]
) -> dict[str, list[float]]:
    """Return the NDCG@10 of a popularity and a next-item baseline at each asked click.

    Both use forward decay: later clicks weigh more, which ranks items as decaying old counts would.
    """
    both = pd.concat([past, clicks])
    items, ids = pd.factorize(both.item)
    lately = np.zeros(len(ids))
    following: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    read: dict[str, list[int]] = defaultdict(list)
    gains: dict[str, list[float]] = {"most read lately": [], "what follows": []}
    rows = {len(past) + row for row in asked}
    for row, (user, item, seconds) in enumerate(
        zip(both.user, items.tolist(), both.time - both.time.min(), strict=True)
    ):
        history = read[user]
        if row in rows:
            most_read = np.argsort(-lately)[: 10 + len(history)].tolist()
            links = following[history[-1]] if history else {}
            followers = sorted(links, key=links.__getitem__, reverse=True)
            for name, order in zip(gains, (most_read, followers + most_read), strict=True):
                listed = [each for each in dict.fromkeys(order) if each not in history][:10]
                gains[name].append(1 / math.log2(2 + listed.index(item)) if item in listed else 0.0)
        lately[item] += 2 ** (seconds / 1800)
        if history:
            following[history[-1]][item] += 2 ** (seconds / (4 * 3600))
        history.append(item)
    return gains


def summary(gains: dict[str, list[float]], against: str) -> Json:
    def mean(values: pd.Series) -> Json:
        return {"mean": float(values.mean()), "error": float(values.sem())}

    table = pd.DataFrame(gains)
    return {
        name: mean(table[name]) | {f"over {against}": mean(table[name] - table[against])}
        for name in table
    }


def _cold_job(bench: Bench, first_day: int, last_day: int) -> Json:
    name = f"globo-{first_day}-{last_day}"
    clicks_of(bench.data, first_day, last_day).to_csv(bench.work / f"{name}.csv", index=False)
    return bench.train_once(_JOB | {"name": name, "data": {"train": bench.work / f"{name}.csv"}})


@contextmanager
def _served(bench: Bench, result: Json) -> Iterator[ModelConnection]:
    with bench.server(SHARDREC, "serve") as (url, _):
        yield ModelConnection(url, result["name"])


def news_replay(bench: Bench) -> Json:
    """Train on 2 to 4 October, and replay 5 October against the baselines."""
    past, clicks = clicks_of(bench.data, 2, 4), clicks_of(bench.data, 5, 5)
    asked = asked_clicks(clicks)
    result = _cold_job(bench, 2, 4)
    with _served(bench.with_copy_of(result, "news"), result) as site:
        gains = {"served": served_gains(site, clicks, asked)}
    figures = summary(gains | rule_gains(past, clicks, asked), against="most read lately")
    return figures | {"half_lives": result["half_lives"], "seconds": result["training"]["seconds"]}


def news_nights(bench: Bench) -> Json:
    """Replay 5 October after one job from scratch, and after a chain of nightly warm starts.

    The chain is a job on 1 October, followed by one for each of the next three days.
    """
    clicks = clicks_of(bench.data, 5, 5)
    asked = asked_clicks(clicks)
    cold = _cold_job(bench, 2, 4)
    with _served(bench.with_copy_of(cold, "news"), cold) as site:
        gains = {"cold": served_gains(site, clicks, asked)}

    result = _cold_job(bench, 1, 1)
    own = bench.with_copy_of(result, "news")
    nightly = _JOB | {
        "name": result["name"],
        "data": {"events": True},
        "train": {"warm_start": "auto"},
    }
    nights = []
    for day in (2, 3, 4):
        with _served(own, result) as site:
            send(site, clicks_of(bench.data, day, day))
        result = own.train(nightly).result
        nights.append({name: result[name] for name in ("held", "half_lives")})
    with _served(own, result) as site:
        gains["nightly"] = served_gains(site, clicks, asked)
    return summary(gains, against="cold") | {"nights": nights}

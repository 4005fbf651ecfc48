"""Replays Online Retail's November through a server, asking for a list before each basket."""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.next_items import list_ndcg, next_job
from recommender.inference.query import ItemQuery, UserQuery
from service.registry.loaded import LoadedModel

_PANEL = 1500  # users, over whose lists the distinct items are counted
_WEEK = pd.Timedelta(days=7)


def _gain(ids: Sequence[str | None], basket: pd.DataFrame) -> float:
    return list_ndcg(ids, set(basket.item))


class _Shop:
    """Calls one model as a shop's pages and its checkout would."""

    def __init__(self, url: str, name: str) -> None:
        self._url = url
        self._http = httpx.Client(base_url=f"{url}/v1/models/{name}/", trust_env=False, timeout=60)

    def call(self, method: str, route: str, body: object = None) -> Any:
        reply = self._http.request(method, route, json=body).raise_for_status()
        return reply.json() if reply.content else None

    def recommend(self, user: str) -> list[str | None]:
        reply = self.call("POST", "recommend", {"user": user, "exclude_seen": False})
        return [item["id"] for item in reply["items"]]

    def check_out(self, basket: pd.DataFrame) -> None:
        """Send a basket's events, and add any product that is sold for the first time."""
        events = basket.assign(id=basket.index, time=basket.time.astype(str)).to_dict("records")
        unknown = self.call("POST", "events", {"events": events})["unknown_items"]
        if unknown:
            self.call("PATCH", "items", {"items": [{"id": id} for id in unknown]})

    def run_by_schedule(self, job: Json) -> None:
        """Run a job through the schedule, and wait for its version.

        A replayed week takes only seconds, so the schedule is set for the next minute.
        """
        self.call("PUT", "schedule", {"cron": "* * * * *", "job": job})
        id = _wait_for(lambda: self.call("GET", "schedule")["last_job"])
        self.call("DELETE", "schedule")
        route = f"{self._url}/v1/jobs/{id}"
        _wait_for(lambda: self.call("GET", route)["state"] not in ("queued", "running"))
        ended = self.call("GET", route)
        if ended["error"]:
            raise RuntimeError(ended["error"])
        version = ended["result"]["version"]
        if not ended["result"]["held"]:
            _wait_for(lambda: self.call("POST", "recommend", {})["version"] == version)


def _wait_for(condition: Callable[[], Any]) -> Any:
    for _ in range(3600):
        value = condition()
        if value:
            return value
        time.sleep(0.5)
    raise TimeoutError


def _replayed(
    bench: Bench, name: str, baskets: list[pd.DataFrame], panel: Sequence[str], weekly: Json | None
) -> tuple[list[float], list[int]]:
    """Return each basket's NDCG@10, and the distinct items recommended to `panel` each week."""
    gains = []
    distinct = []
    next_week = baskets[0].time.iloc[0].normalize()
    with bench.server(SHARDREC, "serve", f"--data-root={bench.work}") as (url, _):
        shop = _Shop(url, name)
        for basket in baskets:
            if basket.time.iloc[0] >= next_week:
                if weekly and gains:
                    shop.run_by_schedule(weekly)
                distinct.append(len({id for user in panel for id in shop.recommend(user)}))
                next_week += _WEEK
            gains.append(_gain(shop.recommend(basket.user.iloc[0]), basket))
            shop.check_out(basket)
    return gains, distinct


def _mean(values: pd.Series, users: pd.Series) -> Json:
    """Return the mean and its standard error, clustered by customer."""
    residuals = (values - values.mean()).groupby(users).sum()
    return {"mean": float(values.mean()), "error": float(np.linalg.norm(residuals) / len(values))}


def replay(bench: Bench, job: Json, past: Path, arms: Sequence[str]) -> Json:
    """Replay the 30 days after `past` for each arm, with all customers, including new ones."""
    known = pd.read_csv(past, dtype=str)
    start = pd.Timestamp(known.time.max()).normalize() + pd.Timedelta(days=1)
    log = next_protocols.retail_log(bench.data).astype({"user": str})
    month = log[(log.time >= start) & (log.time < start + pd.Timedelta(days=30))]
    baskets = [basket for _, basket in month.groupby("basket", sort=False)]
    users = pd.Series([basket.user.iloc[0] for basket in baskets])
    panel = known.user.unique()[:_PANEL].tolist()

    result = bench.train_once(job)
    frozen = LoadedModel(bench.folder(result)).recommender
    lists = [frozen.recommend(UserQuery(user, exclude_seen=False), ItemQuery()) for user in users]
    gains = pd.DataFrame({"frozen": map(_gain, (each.ids for each in lists), baskets)})
    weekly = {
        "files and events": {"train": past.name, "events": True},
        "events alone": {"events": True},
    }
    figures: Json = {"baskets": len(baskets), "frozen": _mean(gains.frozen, users)}
    for arm in arms:
        copy = bench.with_copy_of(result, "replay")
        shutil.copy(past, copy.work)
        retraining = None
        if arm in weekly:
            retraining = job | {"data": weekly[arm], "train": {"warm_start": "auto"}}
        gains[arm], distinct = _replayed(copy, job["name"], baskets, panel, retraining)
        figures[arm] = _mean(gains[arm], users) | {"distinct": distinct}
        for other in {"frozen", "live"} & set(gains) - {arm}:
            figures[arm][f"over {other}"] = _mean(gains[arm] - gains[other], users)
    is_known = users.isin(known.user)
    figures["known customers"] = gains[is_known].mean().to_dict()
    figures["new customers"] = gains[~is_known].mean().to_dict()
    return figures


_ARMS = ("live", "files and events", "events alone")


def live_replay(bench: Bench) -> Json:
    folder = next_protocols.prepare("retail-month", bench.data, bench.work)
    return replay(bench, next_job(folder), folder / "past.csv", _ARMS)


def live_replay_two_tower(bench: Bench) -> Json:
    """Replay with the first release's model: a two-tower model without order or timestamps."""
    past = next_protocols.prepare("retail-month", bench.data, bench.work) / "past.csv"
    job = {"name": "retail-sets", "task": "retrieval", "user": "user", "item": "item"}
    job |= {"data": {"train": past}, "model": {"type": "two_tower"}}
    return replay(bench, job, past, _ARMS)

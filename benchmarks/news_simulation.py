"""A closed-loop simulation: the clicks that each policy earns on `tests/support/news.py`'s site."""

import copy
import shutil
from dataclasses import replace

import numpy as np

from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.connection import ModelConnection
from tests.support import news

_DAYS = 3


def _figures(site: news.NewsSite, days: list[list[int]], since: int) -> Json:
    clicks = np.concatenate(days)
    return {
        "clicks a page": float(clicks.mean()),
        "error": float(clicks.std() / len(clicks) ** 0.5),
        "by day": [float(np.mean(day)) for day in days],
        "shown in the first hour": site.shown_in_first_hour(since),
    }


def _served_days(bench: Bench, site: news.NewsSite, request: Json) -> Json:
    """Simulate `_DAYS` days, retraining each night from the live version and recorded events."""
    own = replace(bench, work=bench.work / "simulation")
    shutil.rmtree(own.work, ignore_errors=True)
    own.work.mkdir()
    site.write(own.work)
    job: Json = news.JOB
    since, days, held = site.now, [], []
    for _ in range(_DAYS):
        held.append(own.train(job).result["held"])
        with own.server(SHARDREC, "serve") as (url, _):
            policy = news.Served(ModelConnection(url, "news").call, **request)
            days.append(site.run(policy, 24, server=policy))
        site.articles().to_csv(own.work / "articles.csv", index=False)
        job = job | {"data": job["data"] | {"events": True}, "train": {"warm_start": "auto"}}
    return _figures(site, days, since) | {"held": held}


def news_simulation(bench: Bench, seed: int = 1) -> Json:
    """Compare simple rules with shardrec, after two days of "newest first" as the initial log.

    Seed 0 is reserved for choosing defaults.
    """
    start = news.NewsSite(days=2 + _DAYS, seed=seed)
    start.run(news.newest_first, 48)
    figures = {}
    for rule in (news.most_read, news.newest_first, news.newest_in_sections):
        site = copy.deepcopy(start)
        figures[rule.__name__] = _figures(
            site, [site.run(rule, 24) for _ in range(_DAYS)], start.now
        )
    requests: dict[str, Json] = {"served": {}, "served, explore 0.1": {"explore": 0.1}}
    for name, request in requests.items():
        figures[name] = _served_days(bench, copy.deepcopy(start), request)
    return figures

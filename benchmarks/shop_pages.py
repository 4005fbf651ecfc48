"""The latency that business rules add to a list request."""

import time

import numpy as np
import pandas as pd

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.connection import ModelConnection
from benchmarks.next_items import next_job
from benchmarks.protocols import retail_lines
from benchmarks.retrieval import million_version

_CALLS = 500


def _ratio(server: ModelConnection, route: str, bodies: list[Json], rules: Json) -> Json:
    """Time each request with and without the rules, in random order, and return the ratios."""
    server.call("POST", route, **bodies[0], **rules)
    for body in bodies:  # warm the per-item caches, so that neither case pays to fill them
        server.call("POST", route, **body)
    random = np.random.default_rng(0)
    seconds = np.empty((2, len(bodies)))
    for number, body in enumerate(bodies):
        for with_rules in random.permutation(2):
            started = time.perf_counter()
            server.call("POST", route, **body, **(rules if with_rules else {}))
            seconds[with_rules, number] = time.perf_counter() - started
    plain, ruled = np.median(seconds, axis=1)
    of_means = seconds[1].mean() / seconds[0].mean()
    return {"plain ms": 1000 * plain, "ratio": ruled / plain, "of means": of_means}


def retail_job(bench: Bench, model_type: str) -> Json:
    """Return an Online Retail job with a product table. `kind` is the title's first word."""
    folder = next_protocols.prepare("retail-month", bench.data, bench.work)
    by_product = retail_lines(bench.data).groupby("StockCode")
    products = by_product.agg(title=("Description", "last"), price=("UnitPrice", "median"))
    products["kind"] = products.title.str.split().str[0]
    products.rename_axis("item").to_csv(folder / "products.csv")
    job = next_job(folder, name=f"pages-{model_type}", model={"type": model_type})
    job["data"]["joins"] = [{"path": folder / "products.csv", "key": "item"}]
    return job


def rules_cost(bench: Bench) -> Json:
    rules = {
        "filter": {"column": "price", "at_most": 5},
        "max_per": {"kind": 2},
        "pin": [{"id": "23084", "position": 3}],
    }
    boosts = {
        "dear by 2": {"filter": {"column": "price", "at_least": 3}, "factor": 2},
        "dear by 50": {"filter": {"column": "price", "at_least": 3}, "factor": 50},
        "a few by 20": {"filter": {"column": "price", "in": [4.25]}, "factor": 20},
    }
    figures = {}
    for model_type in ("auto", "two_tower", "linear"):
        job = retail_job(bench, model_type)
        past = pd.read_csv(job["data"]["train"], dtype=str)
        baskets = past.groupby("basket").item.agg(list).tolist()[-_CALLS:]
        routes = {"recommend": [{"user": user} for user in past.user.unique()[:_CALLS]]}
        if model_type == "auto":
            routes["similar"] = [{"item": item} for item in past.item.unique()[:_CALLS]]
            routes["together"] = [{"items": items} for items in baskets]
            routes["popular"] = [{"window": "7d"}] * _CALLS
        copy = bench.with_copy_of(bench.train_once(job), "pages")
        with copy.server(SHARDREC, "serve") as (url, _):
            server = ModelConnection(url, job["name"])
            for route, bodies in routes.items():
                figures[f"{route}, {model_type}"] = {
                    name: _ratio(server, route, bodies, rules | {"boost": [boost]})
                    for name, boost in boosts.items()
                }
    return figures


def rules_cost_million(bench: Bench) -> Json:
    """Measure the cost of rules with a million items.

    A user's best items are in a few topics, so `max_per` on the topic often forces another search.
    """
    rules = {
        "filter": {"column": "topic", "at_most": 1600},
        "boost": [{"filter": {"column": "topic", "at_most": 400}, "factor": 2}],
        "pin": [{"id": 5, "position": 3}],
    }
    bodies = [{"user": user} for user in range(_CALLS)]
    copy = bench.with_copy_of(million_version(bench), "pages")
    with copy.server(SHARDREC, "serve") as (url, _):
        server = ModelConnection(url, "million")
        return {
            f"{most} a topic": _ratio(
                server, "recommend", bodies, rules | {"max_per": {"topic": most}}
            )
            for most in (5, 2)
        }

"""Search, audiences, `maximize`, variants and pages, compared with simple alternatives.

With `earlier`, a benchmark runs on the earlier split, on which defaults are chosen.
"""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
import tantivy

from benchmarks import next_protocols
from benchmarks.bench import SHARDREC, Bench, Json
from benchmarks.connection import ModelConnection
from benchmarks.next_items import list_ndcg, next_job, with_titles
from recommender.inference.query import ItemQuery, UserQuery
from service.home import Home
from service.live.opening import open_log
from service.live.users import audience as users_of
from service.registry.loaded import LoadedModel


def _named(job: Json, folder: Path) -> Json:
    return job | {"name": f"{job['name']}-earlier"} if folder.name == "earlier" else job


def _beauty(bench: Bench, earlier: bool) -> tuple[Json, Path]:
    folder = next_protocols.prepare("beauty-next", bench.data, bench.work, earlier)
    return _named(with_titles(next_job(folder), bench.data), folder), folder


def _retail(bench: Bench, earlier: bool) -> tuple[Json, Path]:
    folder = next_protocols.prepare("retail-month", bench.data, bench.work, earlier)
    return _named(next_job(folder), folder), folder


def _groceries(bench: Bench, earlier: bool) -> tuple[Json, Path]:
    """Return a Ta-Feng job and its folder. `margin` is a product's mean over training orders."""
    folder = next_protocols.prepare("ta-feng-month", bench.data, bench.work, earlier)
    lines = _grocery_lines(bench.data)
    past = lines[lines.time <= pd.read_csv(folder / "past.csv").time.max()]
    past.groupby("item").margin.mean().round(2).to_csv(folder / "margins.csv")
    job = next_job(folder, name="ta-feng-margins")
    job["data"]["joins"] = [{"path": folder / "margins.csv", "key": "item"}]
    return _named(job, folder), folder


def _grocery_lines(data: Path) -> pd.DataFrame:
    lines = pd.read_csv(data / "ta-feng" / "ta_feng.csv.zip", dtype=str)
    log = pd.DataFrame({"user": lines.CUSTOMER_ID, "item": lines.PRODUCT_ID})
    log["time"] = pd.to_datetime(lines.TRANSACTION_DT, format="%m/%d/%Y")
    log["margin"] = lines.SALES_PRICE.astype(float) - lines.ASSET.astype(float)
    return log


def _mean(values: Sequence[float] | np.ndarray) -> Json:
    return {"mean": float(np.mean(values)), "error": float(np.std(values) / len(values) ** 0.5)}


def _beside(ours: str, figures: dict[str, list[float]]) -> Json:
    """Return each method's mean, and its paired difference from the method named `ours`."""
    return {
        name: _mean(each) | {"behind": _mean(np.subtract(figures[ours], each))}
        for name, each in figures.items()
    }


def _log(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    return pd.read_csv(folder / "past.csv", dtype=str), pd.read_csv(
        folder / "future.csv", dtype=str
    )


def search(bench: Bench, earlier: bool = False, users: int | None = None) -> Json:
    """Measure search NDCG@10, querying one or two random title words of each user's next item.

    The baselines search only the titles, which is where those words come from.
    """
    job, folder = _beauty(bench, earlier)
    recommender = LoadedModel(bench.folder(bench.train_once(job))).recommender
    past, future = _log(folder)
    items = pd.read_csv(bench.data / "amazon-beauty" / "items.csv.gz", dtype=str).dropna(
        subset="title"
    )
    popularity = past.item.value_counts().reindex(items.item, fill_value=0).to_numpy()
    index = tantivy.Index(
        tantivy.SchemaBuilder()
        .add_text_field("title", tokenizer_name="en_stem")
        .add_integer_field("row", fast=True)
        .build()
    )
    with index.writer(num_threads=1) as writer:
        for row, title in enumerate(items.title):
            writer.add_document(tantivy.Document(title=title, row=row))
    index.reload()
    searcher, ids = index.searcher(), items.item.to_numpy()

    random = np.random.default_rng(0)
    gains: dict[str, list[float]] = defaultdict(list)
    for user, item, title in future.merge(items)[["user", "item", "title"]].to_numpy()[:users]:
        words = re.findall("[a-z]{3,}", " ".join(filter(str.isalpha, title.lower().split())))
        if not words:
            continue
        text = " ".join(random.choice(words, min(len(words), random.integers(1, 3)), replace=False))
        query = index.parse_query(text, ["title"], conjunction_by_default=True)
        hits = searcher.search(query, len(items)).hits
        rows = np.array(searcher.fast_field_values("row", [each for _, each in hits]), int)
        lists = {
            "search": recommender.search(text, UserQuery(user), ItemQuery()).ids,
            "search without a user": recommender.search(text, UserQuery(), ItemQuery()).ids,
            "BM25": ids[rows[:10]],
            "BM25 by popularity": ids[rows[np.argsort(-popularity[rows], kind="stable")[:10]]],
        }
        for name, listed in lists.items():
            gains[name].append(list_ndcg(listed, [item]))
    return _beside("search", gains) | {"queries": len(gains["search"])}


def audience(bench: Bench, earlier: bool = False) -> Json:
    """Count next month's buyers among 100 chosen users, for each of last month's top 500 items."""
    job, folder = _retail(bench, earlier)
    model = LoadedModel(bench.folder(bench.train_once(job)))
    log = open_log(Home(bench.work / "no-live-data"), writable=False)
    past, future = _log(folder)
    times = pd.to_datetime(past.time)
    products = past[times > times.max() - pd.Timedelta(days=30)].item.value_counts().index[:500]
    activity = past.user.value_counts()
    found: dict[str, list[float]] = defaultdict(list)
    seconds = []
    for item in products:
        bought = past[past.item == item].user.value_counts().reindex(activity.index, fill_value=0)
        started = time.perf_counter()
        ours = users_of(log, model, [item], 100).users
        seconds.append(time.perf_counter() - started)
        lists = {
            "audience": [each["id"] for each in ours],
            "past buyers, then the most active": (bought > 0)
            .sort_values(ascending=False, kind="stable")
            .index[:100],
            "the same, by times bought": bought.sort_values(ascending=False, kind="stable").index[
                :100
            ],
        }
        buyers = set(future[future.item == item].user)
        for name, listed in lists.items():
            found[name].append(len(buyers.intersection(listed)))
    return _beside("audience", found) | {
        "products": len(products),
        "ms": 1000 * float(np.median(seconds)),
    }


def maximize(bench: Bench, earlier: bool = False, users: int | None = None) -> Json:
    """Measure the margin that each user's purchases next month earned on their list's ten items."""
    job, folder = _groceries(bench, earlier)
    recommender = LoadedModel(bench.folder(bench.train_once(job))).recommender
    _, future = _log(folder)
    lines = _grocery_lines(bench.data)
    lines = lines[
        lines.time.between(future.time.min(), future.time.max()) & lines.user.isin(future.user)
    ]
    margins: dict[str, list[float]] = defaultdict(list)
    gains: dict[str, list[float]] = defaultdict(list)
    for user, theirs in islice(lines.groupby("user"), users):
        bought = theirs.groupby("item").margin.sum().to_dict()
        for name, column in (("maximize", "margin"), ("plain", None)):
            ids = recommender.recommend(UserQuery(user), ItemQuery(maximize=column)).ids
            margins[name].append(sum(bought.get(id, 0) for id in ids))
            gains[name].append(list_ndcg(ids, bought))
    return {
        "margin": _beside("maximize", margins),
        "NDCG@10": _beside("maximize", gains),
        "users": len(gains["plain"]),
    }


def variants(bench: Bench, earlier: bool = False) -> Json:
    """Compare `variant_of` with `max_per`, scoring lists by parent product.

    Online Retail's codes such as 85099B are variants of 85099.
    """
    job, folder = _retail(bench, earlier)
    past, future = _log(folder)
    items = past.item.drop_duplicates()
    parents = pd.DataFrame({"item": items, "parent": items.str.extract(r"^(\d{5})[A-Za-z]+$")[0]})
    parents.to_csv(folder / "parents.csv", index=False)
    product_of = parents.set_index("item").parent.dropna().to_dict()
    job["data"]["joins"] = [{"path": folder / "parents.csv", "key": "item"}]
    job |= {"name": f"{job['name']}-variants", "variant_of": "parent"}
    version = bench.folder(bench.train_once(job))
    pooled = LoadedModel(version)
    apart = LoadedModel(version, schema=replace(pooled.schema, variant_of=None))
    by_sales = past.item.value_counts().index.to_series().map(product_of).dropna()
    best_sellers = list(by_sales[by_sales.duplicated(keep=False)].drop_duplicates().index)
    figures = {}
    for case, sold_out in (("all in stock", []), ("best variants sold out", best_sellers)):
        ways = {
            "variant_of": (pooled, ItemQuery(exclude=sold_out)),
            "max_per": (apart, ItemQuery(exclude=sold_out, max_per={"parent": 1})),
        }
        gains: dict[str, list[float]] = defaultdict(list)
        for user, bought in future.groupby("user").item.agg(set).items():
            wanted = {product_of.get(id, id) for id in bought}
            for name, (model, query) in ways.items():
                ids = model.recommender.recommend(UserQuery(user), query).ids
                gains[name].append(list_ndcg([product_of.get(id, id) for id in ids], wanted))
        figures[case] = _beside("variant_of", gains)
    return figures


def page_cost(bench: Bench) -> Json:
    """Time a page of four widgets against one filtered `recommend`, alternating over HTTP."""
    job, folder = _groceries(bench, earlier=False)
    past, _ = _log(folder)
    baskets = past.groupby("user").item.agg(list).sample(500, random_state=0)
    copy = bench.with_copy_of(bench.train_once(job), "pages")
    bands = [
        {"column": "margin", "at_least": least, "at_most": most}
        for least, most in pairwise((0, 5, 10, 30, 1000))
    ]
    seconds: dict[str, list[float]] = defaultdict(list)
    with copy.server(SHARDREC, "serve") as (url, _):
        server = ModelConnection(url, job["name"])
        server.call(
            "PUT",
            "scenarios/default",
            filter={"column": "margin", "at_least": 0},
            fields=["margin"],
        )
        for user, items in baskets.items():
            mixed = [
                {},
                {"verb": "similar", "item": items[-1]},
                {"verb": "together", "items": items[-3:]},
                {"verb": "popular"},
            ]
            calls = {
                "one list": ("recommend", {}),
                "four verbs": ("page", {"widgets": mixed}),
                "four shelves of recommend": (
                    "page",
                    {"widgets": [{"filter": each} for each in bands]},
                ),
            }
            for name, (route, body) in [*calls.items()] * 2:  # the first round fills the caches
                started = time.perf_counter()
                server.call("POST", route, user=user, **body)
                seconds[name].append(time.perf_counter() - started)
    medians = {name: float(np.median(each[1::2])) for name, each in seconds.items()}
    return {
        name: {"ms": 1000 * each, "lists": each / medians["one list"]}
        for name, each in medians.items()
    }


def site_growth(bench: Bench) -> Json:
    """Time search, audience and sign-in calls at 30,000 and 300,000 items, in milliseconds."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list(ascii_lowercase), 7)) for _ in range(20_000)])
    figures = {}
    for size in (30_000, 300_000):
        titles = list(map(" ".join, words[(random.zipf(1.3, (size, 8)) - 1) % len(words)]))
        items = pd.DataFrame(
            {"item": range(size), "title": titles, "parent": size + np.arange(size) // 4}
        )
        log = pd.DataFrame(
            {"user": random.integers(size, size=5 * size), "time": 1.7e9 + np.arange(5 * size)}
        )
        log["item"] = random.integers(3000, size=len(log)) * (size // 3000)
        paths = [bench.work / f"growth-{name}.parquet" for name in ("items", "log")]
        items.to_parquet(paths[0])
        log.to_parquet(paths[1])
        job = {
            "name": f"growth-{size}",
            "task": "retrieval",
            "user": "user",
            "item": "item",
            "time": "time",
        }
        job |= {"data": {"train": paths[1], "joins": [{"path": paths[0], "key": "item"}]}}
        job |= {"variant_of": "parent", "model": {"type": "linear"}}
        with bench.with_copy_of(bench.train_once(job), "growth").server(SHARDREC, "serve") as (
            url,
            _,
        ):
            server = ModelConnection(url, job["name"])
            anonymous = [{"visitor": n, "item": 0} for n in range(1, 1 + size // 30)]
            calls = {
                "the first search": ("search", {"query": words[50]}),
                "a rare word": ("search", {"query": words[99], "user": 1}),
                "the commonest word": ("search", {"query": words[0], "user": 1}),
                "audience": ("audience", {"items": [0], "k": 1000}),
                "anonymous events": ("events", {"events": anonymous}),
                "sign-ins": (
                    "events",
                    {"events": [each | {"user": each["visitor"]} for each in anonymous]},
                ),
            }
            for name, (route, body) in calls.items():
                started = time.perf_counter()
                server.call("POST", route, **body)
                figures[f"{name}, {size} items"] = 1000 * (time.perf_counter() - started)
    return figures

"""Next-item accuracy of shardrec's defaults, compared with simple rules and RecTools' SASRec."""

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import next_protocols
from benchmarks.bench import Bench, Json
from benchmarks.jobs import zipf
from recommender.inference.lists.recommend import Recommender
from recommender.inference.predict import Predictor
from recommender.inference.query import ItemQuery, UserQuery
from recommender.inference.served import ServedModel
from service.registry.loaded import LoadedModel

_DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_EVENTS: dict[str, Json] = {
    "retail-month": {"time": "time", "basket": "basket", "repeats": True},
    "ml1m-month": {"time": "time"},
    "ta-feng-month": {"time": "time", "repeats": True},
    "ml1m-next": {"order": "position"},
    "ml1m-shuffled": {"order": "position"},
    "beauty-next": {"order": "position"},
    "diginetica": {"order": "position", "repeats": True},
}


def next_job(folder: Path, **more: object) -> Json:
    """Return a job that only names the columns, with default settings except for `more`."""
    protocol = folder.parent.name
    job = {"name": protocol, "task": "retrieval", "user": "user", "item": "item"}
    return job | {"data": {"train": folder / "past.csv"}} | _EVENTS[protocol] | more


def with_titles(job: Json, data: Path, categories: bool = True) -> Json:
    join = {"path": data / "amazon-beauty" / "items.csv.gz", "key": "item"}
    features = {"title": "text"} | ({"categories": "ids"} if categories else {})
    changes = {"name": "beauty-titles", "features": features}
    return job | changes | {"data": job["data"] | {"joins": [join]}}


def list_ndcg(ids: Sequence[str | None], wanted: Collection[str]) -> float:
    hits = [id in wanted for id in ids]
    return float(hits @ _DISCOUNTS[: len(hits)] / _DISCOUNTS[: len(wanted)].sum())


def ndcg(recommend: Callable[[str], Sequence[str | None]], wanted: pd.Series) -> Json:
    """Return the mean NDCG@10 and its standard error. `wanted` maps each user to a set of items."""
    gains = [list_ndcg(recommend(user), items) for user, items in wanted.items()]
    return {"mean": float(np.mean(gains)), "error": float(np.std(gains) / len(gains) ** 0.5)}


def _wanted(folder: Path, new_only: bool) -> pd.Series:
    past, future = (pd.read_csv(folder / name, dtype=str) for name in ("past.csv", "future.csv"))
    if new_only:
        pairs = ["user", "item"]
        future = future[~future.set_index(pairs).index.isin(past.set_index(pairs).index)]
    return future.groupby("user").item.agg(set)


def served_ndcg(recommender: Recommender, folder: Path, new_only: bool = True) -> Json:
    """Return NDCG@10 on `future.csv`, through the same call that answers requests."""

    def recommend(user: str) -> list[str | None]:
        return recommender.recommend(UserQuery(user, exclude_seen=new_only), ItemQuery()).ids

    return ndcg(recommend, _wanted(folder, new_only))


def alone(model: LoadedModel, component: str) -> Recommender:
    """Return a recommender that uses only one component of an `auto` model.

    It equals the model that a job of that component's type would train.
    """
    served = ServedModel(model.served.data, {component: model.served.components[component]})
    return Recommender(Predictor(served))


def _measured(bench: Bench, job: Json, folder: Path) -> Json:
    result = bench.train_once(job)
    model = LoadedModel(bench.folder(result))
    figures = {
        "auto": served_ndcg(model.recommender, folder),
        "sequence": served_ndcg(alone(model, "sequence"), folder),
        "linear": served_ndcg(alone(model, "linear"), folder),
        "seconds": result["training"]["seconds"],
        "epochs": result["training"]["epochs"],
    }
    if job.get("repeats"):
        for name in ("sequence", "linear"):
            figures[f"{name}, all items"] = served_ndcg(alone(model, name), folder, new_only=False)
        figures["auto, all items"] = served_ndcg(model.recommender, folder, new_only=False)
    return figures


def _folder(bench: Bench, protocol: str, earlier: bool = False) -> Path:
    return next_protocols.prepare(protocol, bench.data, bench.work, earlier)


def next_month(bench: Bench) -> Json:
    folders = {name: _folder(bench, name) for name in ("retail-month", "ml1m-month")}
    return {name: _measured(bench, next_job(folder), folder) for name, folder in folders.items()}


def next_groceries(bench: Bench) -> Json:
    folder = _folder(bench, "ta-feng-month")
    return _measured(bench, next_job(folder), folder)


def next_movie_shuffled(bench: Bench) -> Json:
    folder = _folder(bench, "ml1m-shuffled")
    return _measured(bench, next_job(folder), folder)


def next_movie(bench: Bench) -> Json:
    folder = _folder(bench, "ml1m-next")
    return _measured(bench, next_job(folder), folder)


def next_beauty(bench: Bench) -> Json:
    folder = _folder(bench, "beauty-next")
    job = next_job(folder)
    linear = bench.train(job | {"name": "beauty-linear", "model": {"type": "linear"}})
    return {
        "ids": _measured(bench, job, folder),
        "titles": _measured(bench, with_titles(job, bench.data), folder),
        "linear": served_ndcg(LoadedModel(bench.folder(linear.result)).recommender, folder)
        | {"seconds": linear.result["training"]["seconds"], "command": linear.stages["end"]},
    }


def next_rules(bench: Bench) -> Json:
    """Evaluate the simple rules on each protocol, after tuning them on its `earlier` files."""
    return {
        name: bench.peer("rules.py", _folder(bench, name, earlier=True), _folder(bench, name))
        for name in next_protocols.PROTOCOLS
    }


def next_sasrec(bench: Bench) -> Json:
    return bench.peer("sasrec.py", _folder(bench, "beauty-next"), python=bench.rectools_python)


def sessions(bench: Bench) -> Json:
    folder = _folder(bench, "diginetica")
    result = bench.train_once(next_job(folder))
    recommender = LoadedModel(bench.folder(result)).recommender
    ranks = []
    for history, item in pd.read_csv(folder / "future.csv", dtype=str).itertuples(index=False):
        visitor = UserQuery(history=history.split(), exclude_seen=False)
        ids = recommender.recommend(visitor, ItemQuery(20)).ids
        ranks.append(ids.index(item) + 1 if item in ids else np.inf)
    return {
        "hit rate": float(np.isfinite(ranks).mean()),
        "mrr": float(np.reciprocal(ranks).mean()),
        "seconds": result["training"]["seconds"],
    }


def new_items(bench: Bench) -> Json:
    """Measure NDCG@10 on cold-start items: a tenth of Beauty's items, known only by title."""
    folder = _folder(bench, "beauty-next")
    future = pd.read_csv(folder / "future.csv", dtype=str)
    items = pd.read_csv(bench.data / "amazon-beauty" / "items.csv.gz", dtype=str).item
    new = list(items.sample(frac=0.1, random_state=0))
    job = with_titles(next_job(folder), bench.data, categories=False) | {"name": "beauty-new"}
    job["data"] |= {"filter": [{"column": "item", "not_in": new}]}
    recommender = LoadedModel(bench.folder(bench.train_once(job))).recommender
    wanted = future[future.item.isin(new)].groupby("user").item.agg(set)

    def among(candidates: list[str] | None) -> Json:
        query = ItemQuery(candidates=candidates)
        figure = ndcg(lambda user: recommender.recommend(UserQuery(user), query).ids, wanted)
        return figure | {"chance": float(_DISCOUNTS.sum() / len(candidates or items))}

    return {"among the new items": among(new), "among all items": among(None)}


def blend_latency(bench: Bench) -> Json:
    """Compare the median latency of `auto` and two-tower models, alternating for each user."""
    folder = _folder(bench, "beauty-next")
    job = next_job(folder)
    two_tower = {key: value for key, value in job.items() if key != "order"}
    two_tower |= {"name": "beauty-towers", "model": {"type": "two_tower"}, "train": {"epochs": 1}}
    jobs = {"two_tower": two_tower, "auto": job, "titles": with_titles(job, bench.data)}
    models = {
        name: LoadedModel(bench.folder(bench.train_once(each))).warmed()
        for name, each in jobs.items()
    }
    torch.set_num_threads(1)  # as in a server's process
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for user in _wanted(folder, False).index[:2000]:
        for name, model in models.items():
            started = time.perf_counter()
            model.recommender.recommend(UserQuery(user), ItemQuery())
            seconds[name].append(time.perf_counter() - started)
    return {f"{name} ms": 1000 * float(np.median(times)) for name, times in seconds.items()}


def topical_log(events: int, items: int) -> pd.DataFrame:
    """Generate a log with 20 events per user, in three topics of 250 items. Every item occurs."""
    random = np.random.default_rng(0)
    topics = items // 250
    user = np.arange(events) // 20
    favourites = zipf(random, topics, 3 * (events // 20), power=0.5).reshape(-1, 3)
    topic = favourites[user, random.integers(3, size=events)]
    item = zipf(random, 250, events, power=0.8) * topics + topic
    item[random.choice(events, items, replace=False)] = np.arange(items)
    moment = 1_700_000_000 + random.integers(180 * 86400, size=events)
    return pd.DataFrame({"user": user, "item": item, "time": moment})


def blend_scale(bench: Bench) -> Json:
    figures = {}
    for events in (500_000, 5_000_000):
        path = bench.work / f"events-{events}.parquet"
        topical_log(events, events // 10).to_parquet(path)
        job = {"name": path.stem, "task": "retrieval", "user": "user", "item": "item"}
        job |= {"time": "time", "data": {"train": path}, "train": {"epochs": 1}}
        trained = bench.train(job, watched=True)
        figures[path.stem] = {
            "seconds": trained.stages["end"],
            "bytes": trained.memory.total_bytes,
            "stages": trained.stages,
            "validation": {
                name: trained.metric(name, "valid") for name in trained.result["metrics"]
            },
        }
    return figures

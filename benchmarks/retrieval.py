"""Top-10 accuracy against ALS and EASE, cold-start users, and search in a million items."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.bench import Bench, Json, spread
from benchmarks.jobs import protocol_job, zipf
from benchmarks.stored import full_model
from recommender.inference.query import ItemQuery, UserQuery
from service.registry.loaded import LoadedModel

PROTOCOLS = ("ml1m-top10", "retail-top10")
WITH_LONG_TAIL = (*PROTOCOLS, "small-top10")
_MILLION_USERS = 50_000
_DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def top10(bench: Bench) -> Json:
    figures: Json = {}
    for protocol in WITH_LONG_TAIL:
        results = [bench.train_once(protocol_job(folder)) for folder in bench.splits(protocol)]
        figures[protocol] = {
            model: spread([result["metrics"][model]["test"]["ndcg@10"] for result in results])
            for model in ("served", "two_tower", "linear", "popularity")
        }
        figures[protocol]["seconds"] = spread([r["training"]["seconds"] for r in results])
    return figures


def top10_peers(bench: Bench) -> Json:
    return {
        protocol: {
            peer: {
                name: runs if name == "settings" else spread(runs) for name, runs in results.items()
            }
            for peer, results in bench.peer("factorizers.py", *bench.splits(protocol)).items()
        }
        for protocol in WITH_LONG_TAIL
    }


def strangers(bench: Bench) -> Json:
    """Measure NDCG@10 for cold-start users: a tenth is held out, and sent only as `history`."""
    figures: Json = {}
    for protocol in PROTOCOLS:
        runs = [_strangers(bench, folder) for folder in bench.splits(protocol)]
        figures[protocol] = {name: spread([run[name] for run in runs]) for name in runs[0]}
    return figures


def _strangers(bench: Bench, folder: Path) -> dict[str, float]:
    train, valid, test = (
        pd.read_csv(folder / f"{p}.csv", dtype=str) for p in ("train", "valid", "test")
    )
    users = test.user.drop_duplicates().sample(frac=0.1, random_state=0)
    job = protocol_job(folder, name="strangers", model={"type": "two_tower"}, train={"epochs": 6})
    job["data"] |= {"filter": [{"column": "user", "not_in": list(users)}]}
    recommender = LoadedModel(bench.folder(bench.train(job).result)).recommender
    had, wanted = (
        rows.groupby("user").item.agg(list) for rows in (pd.concat([train, valid]), test)
    )
    gains: dict[str, list[float]] = {"history": [], "popularity": []}
    for user in users:
        asked = {
            "history": (UserQuery(history=had[user]), ItemQuery()),
            "popularity": (UserQuery(), ItemQuery(exclude=had[user])),
        }
        for name, request in asked.items():
            hits = np.isin(recommender.recommend(*request).ids, wanted[user])
            gains[name].append(hits @ _DISCOUNTS / _DISCOUNTS[: len(wanted[user])].sum())
    return {name: float(np.mean(values)) for name, values in gains.items()}


def million_version(bench: Bench) -> Json:
    """Train on a million generated items in 2,000 topics. Each user keeps to three topics."""
    random, items, topics, users = np.random.default_rng(0), 1_000_000, 2000, _MILLION_USERS
    user = np.repeat(np.arange(users), 40)
    topic = random.integers(topics, size=(users, 3))[user, random.integers(3, size=len(user))]
    item = zipf(random, items // topics, len(user), power=0.5) * topics + topic
    pd.DataFrame({"user": user, "item": item}).to_parquet(log := bench.work / "million.parquet")
    listed = pd.DataFrame({"item": np.arange(items), "topic": np.arange(items) % topics})
    listed.to_parquet(side := bench.work / "million-items.parquet")
    data = {"train": log, "split": {"valid": 0}, "joins": [{"path": side, "key": "item"}]}
    job = {"name": "million", "task": "retrieval", "user": "user", "item": "item", "data": data}
    return bench.train_once(
        job | {"model": {"type": "two_tower"}, "features": {"topic": "id"}, "train": {"epochs": 1}}
    )


def million(bench: Bench) -> Json:
    result = million_version(bench)
    model = LoadedModel(bench.folder(result)).warmed()
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        exact = torch.tensor(full_model(model.folder, Path(scratch)).item_vectors.weights)
    seconds, recalls = {"recommend": [], "exact": []}, []
    for visitor in np.random.default_rng(0).choice(_MILLION_USERS, 200, replace=False).tolist():
        scorer = model.served.scorer
        inputs = scorer.network_input(*model.predictor.encode(scorer, [{"user": visitor}], None))
        query = scorer.towers.users(inputs.pooled[:, : -exact.shape[1]], inputs.numbers)[0]
        started = time.perf_counter()
        reply = model.recommender.recommend(UserQuery(visitor, exclude_seen=False), ItemQuery())
        seconds["recommend"].append(time.perf_counter() - started)
        started = time.perf_counter()
        top = (exact @ query).topk(10).indices.numpy()
        seconds["exact"].append(time.perf_counter() - started)
        recalls.append(np.isin(model.served.data.catalogue.ids(top), reply.ids).mean())
    medians = {f"{name} ms": 1000 * float(np.median(times)) for name, times in seconds.items()}
    return medians | {"recall@10 against fp32": float(np.mean(recalls)), "search": result["search"]}

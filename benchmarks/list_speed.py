"""Retrieval speed: from a log to a version, with concurrent callers, and in batch for all users."""

import subprocess
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchmarks.bench import SHARDREC, Bench, Json, spreads
from benchmarks.jobs import protocol_job, zipf
from benchmarks.protocols import PARTS
from benchmarks.serving import send_load

_ROLES = {"task": "retrieval", "user": "user", "item": "item"}
_TWO_TOWER = {"model": {"type": "two_tower", "dim": 64}, "train": {"epochs": 1}}


def linear_start(bench: Bench) -> Json:
    """Time a whole `linear` job against a script that reads the same file and fits EASE."""
    folder = bench.splits("ml1m-top10")[0]
    log = bench.work / "ml1m.csv"
    pd.concat(pd.read_csv(folder / f"{part}.csv") for part in PARTS).to_csv(log, index=False)
    job = _ROLES | {"name": "linear", "data": {"train": log}, "model": {"type": "linear"}}
    rounds = []
    for _ in range(5):
        started = time.monotonic()
        bench.peer("ease.py", log, bench.work / "ease.npz")
        script = time.monotonic() - started
        trained = bench.train(job)
        ours = trained.stages["end"]
        rounds.append({"script seconds": script, "seconds": ours, "ratio": ours / script})
    return spreads(rounds) | {"validation NDCG@10": trained.metric(part="valid")}


def many_callers(bench: Bench) -> Json:
    """Measure requests per second on 64 connections to one process with a two-tower model."""
    folder = bench.splits("ml1m-top10")[0]
    name = bench.train_once(protocol_job(folder, name="callers", **_TWO_TOWER))["name"]
    log = pd.read_csv(folder / "test.csv", dtype=str, usecols=["user", "item"])
    rows = log.sample(2000, random_state=0).to_dict("records")
    bodies = {
        "predict": [{"rows": [row]} for row in rows],
        "recommend": [{"user": row["user"]} for row in rows],
    }
    rounds = []
    with bench.server(SHARDREC, "serve") as (url, _):
        for _ in range(7):
            rates = {
                route: send_load(bench, f"{url}/v1/models/{name}/{route}", sent, 64)
                for route, sent in bodies.items()
            }
            rounds.append(rates | {"ratio": rates["recommend"] / rates["predict"]})
    return spreads(rounds)


def all_users(bench: Bench) -> Json:
    """Time batch recommendation for a million users with two events each, and 10,000 items.

    shardrec's time covers the whole command, which writes Parquet. The peer's covers one call on
    arrays in memory.
    """
    users = np.repeat(np.arange(1_000_000), 2)
    items = zipf(np.random.default_rng(0), 10_000, len(users), power=0.8)
    log = bench.work / "all-users.parquet"
    pd.DataFrame({"user": users, "item": items}).to_parquet(log)
    data = {"train": log, "split": {"valid": 0}}
    job = _ROLES | _TWO_TOWER | {"name": "everyone", "data": data, "export": {"bits": 8, "keep": 1}}
    job["train"] = job["train"] | {"batch_size": 512}  # the softmax's cost is quadratic in this
    name = bench.train_once(job)["name"]

    output = bench.work / "lists.parquet"
    command = [SHARDREC, "recommend", name, "--all-users", f"--output={output}"]
    rounds = []
    for _ in range(3):
        started = time.monotonic()
        subprocess.run(command, env=bench.environment, check=True)
        ours = time.monotonic() - started
        peer = bench.peer("batch_lists.py", log, 64)["seconds"]
        rounds.append({"seconds": ours, "implicit seconds": peer, "ratio": peer / ours})
    return spreads(rounds) | {"rows written": pq.ParquetFile(output).metadata.num_rows}

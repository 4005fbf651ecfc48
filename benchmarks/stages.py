"""The cost of a job's stages: the share that runs in its main process, and growth with the data."""

import resource
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import PEERS, SHARDREC, Bench, Json, Watch, spread
from benchmarks.jobs import NETWORK_ALONE, generate, zipf

_PREPARE = [sys.executable, "-m", "benchmarks.prepare"]


def job_share(bench: Bench) -> Json:
    """Measure the share of CPU time in the job's main process, which cannot be distributed."""
    job = {
        "name": "globo",
        "task": "retrieval",
        "data": {"train": bench.data / "globo" / "clicks.parquet"},
        "user": "user_id",
        "item": "click_article_id",
        "time": "click_timestamp",
        "train": {"epochs": 1, "workers": 2},
    }
    trained = bench.train(job, watched=True)
    assert trained.memory and trained.memory.job_pid
    seconds = trained.memory.cpu_seconds
    return {
        "CPU seconds": sum(seconds.values()),
        "the job's own share": seconds[trained.memory.job_pid] / sum(seconds.values()),
        "seconds": trained.stages["end"],
        "validation NDCG@10": trained.metric(part="valid"),
    }


def plan_cost(bench: Bench) -> Json:
    """Measure the CPU time of `plan` and of preparation, against a minimal DuckDB script.

    The log has 5 million rows of 26 ids and 13 numbers.
    """
    log, rows = bench.work / "wide.parquet", 5_000_000
    if not log.exists():
        random = np.random.default_rng(0)
        sizes = np.geomspace(10, 10**6, 26).astype(int)
        columns = {f"c{number}": zipf(random, ids, rows) for number, ids in enumerate(sizes)}
        columns |= {f"n{number}": random.lognormal(size=rows).round(2) for number in range(13)}
        pq.write_table(pa.table(columns | {"label": random.integers(2, size=rows)}), log)
    features = {f"c{n}": "id" for n in range(26)} | {f"n{n}": "number" for n in range(13)}
    job = {"name": "wide", "task": "binary", "data": {"train": log}, "label": "label"}
    job |= {"features": features, "model": NETWORK_ALONE}
    script = [sys.executable, str(PEERS / "duckdb_prepare.py"), str(log), str(bench.work / "duck")]
    commands = {
        "plan": [SHARDREC, "plan", bench.job_file(job)],
        "preparation in one process": ["taskset", "-c", "0", *_PREPARE, bench.job_file(job)],
        "script": script,
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            bench.watched(command)
            seconds[name].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return {name: spread(each) for name, each in seconds.items()}


def many_clicks(bench: Bench) -> Json:
    """Prepare 20 and 200 million rows of three ids and a label."""
    figures = {}
    for millions in (20, 200):
        folder = bench.work / f"clicks{millions}"
        job = generate(folder, 3, 1_000_000, millions * 10**6, files=millions // 5)
        figures[f"{millions} million"] = _costs(*bench.watched([*_PREPARE, bench.job_file(job)]))
    return figures


def many_events(bench: Bench) -> Json:
    """Train `linear` on 50 million events, 2 million users and a million items, and on a tenth."""
    figures = {}
    for millions in (5, 50):
        folder = bench.work / f"events{millions}"
        folder.mkdir(exist_ok=True)
        random = np.random.default_rng(0)
        users, items, rows = 40_000 * millions, 20_000 * millions, 1_000_000
        tastes = random.integers(items, size=users)
        for number in range(millions):
            user = zipf(random, users, rows, power=0.5)
            # Half of a user's events are on popular items, and half on items near their taste.
            near = (tastes[user] + random.geometric(0.02, rows)) % items
            item = np.where(random.random(rows) < 0.5, zipf(random, items, rows), near)
            pq.write_table(pa.table({"user": user, "item": item}), folder / f"{number}.parquet")
        job = {"name": folder.name, "task": "retrieval", "data": {"train": folder}}
        job |= {"user": "user", "item": "item", "model": {"type": "linear"}}
        trained = bench.train(job, watched=True)
        assert trained.memory
        figures[f"{millions} million"] = _costs(trained.stages["end"], trained.memory) | {
            "preparing": trained.stages["exporting"] - trained.stages["preparing"],
            "validation NDCG@10": trained.metric(part="valid"),
        }
        shutil.rmtree(bench.folder(trained.result).parent)
    return figures


def _costs(seconds: float, watched: Watch) -> Json:
    return {
        "seconds": seconds,
        "CPU seconds": sum(watched.cpu_seconds.values()),
        "most anonymous bytes in a process": watched.anonymous_bytes,
        "most resident bytes in a process": watched.resident_bytes,
    }

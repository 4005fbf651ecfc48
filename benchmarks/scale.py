"""Tables and logs that are too large for one process's memory, and warm starts."""

import shutil
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import SHARDREC, Bench, Json, watch
from benchmarks.jobs import NETWORK_ALONE, generate, protocol_job, zipf
from benchmarks.protocols import ml1m_click


def _evicted_pages() -> int:
    lines = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
    return int(lines.get("pgsteal_file", 0))


def large_tables(bench: Bench) -> Json:
    """Train and serve 4.1 GB of fp32 tables. The network is small, so that the tables dominate."""
    job = generate(bench.work / "large", tables=4, ids=2_000_000, rows=5_000_000, every_id=True)
    job["data"]["split"] = {"valid": 0}
    job |= {
        "model": NETWORK_ALONE | {"type": "deepfm", "dim": 128, "layers": [16]},
        "export": {"bits": 4, "keep": 0.05},
    }
    figures = {}
    for placement in ("cached", "memory"):
        before = _evicted_pages()
        settings = {"train": {"workers": 2, "epochs": 1}, "tables": {"placement": placement}}
        trained = bench.train(job | settings, watched=True)
        assert trained.memory
        with bench.server(SHARDREC, "serve") as (url, pid):
            served = watch(pid)
            for start in range(0, 200_000, 5000):
                rows = [dict.fromkeys(job["features"], n) for n in range(start, start + 5000)]
                httpx.post(f"{url}/v1/models/large/predict", json={"rows": rows}).raise_for_status()
        figures[placement] = {
            "fp32 bytes": trained.result["compression"]["fp32_bytes"],
            "rows a second": trained.speed,
            "most anonymous bytes in a process": trained.memory.anonymous_bytes,
            "the same, serving": served.anonymous_bytes,
            "pages evicted on the machine": _evicted_pages() - before,
            "major faults": sum(trained.memory.major_faults.values()),
            "last loss": trained.result["training"]["curve"][-1]["loss"],
            "seconds": trained.stages["end"],
        }
        shutil.rmtree(bench.folder(trained.result).parent)
    return figures


def many_users(bench: Bench) -> Json:
    """Train on 9 million users with one row each: a 4.1 GB fp32 table, kept whole at 8 bits."""
    rows = 9_000_000
    random = np.random.default_rng(0)
    columns = {"user": np.arange(rows), "item": zipf(random, 1000, rows)}
    log = bench.work / "many-users.parquet"
    pq.write_table(pa.table(columns | {"label": random.integers(2, size=rows)}), log)
    job = {
        "name": "many-users",
        "task": "binary",
        "data": {"train": log},
        "user": "user",
        "item": "item",
        "label": "label",
        "model": {"type": "deepfm", "dim": 128, "layers": [16]},
        "train": {"workers": 2, "epochs": 1},
        "tables": {"placement": "cached"},
    }
    figures = {}
    for remap in ("hashmap", "perfect"):
        export = {"bits": 8, "keep": 1, "remap": remap}
        trained = bench.train(job | {"export": export}, watched=True)
        assert trained.memory
        shutil.rmtree(bench.folder(trained.result).parent)
        figures[remap] = {
            "fp32 bytes": trained.result["compression"]["fp32_bytes"],
            "most anonymous bytes in a process": trained.memory.anonymous_bytes,
            "the same in each worker": list(trained.memory.workers.values()),
            "seconds": trained.stages["end"],
        }
    return figures


def warm_start(bench: Bench) -> Json:
    """Compare a stale model, a warm start and training from scratch on only the new rows.

    ML-1M is split by time: 80% old, 10% new, 5% validation and 5% test.
    """
    log = ml1m_click(bench.data).sort_values("timestamp", kind="stable")
    (folder := bench.work / "ml1m-click" / "by-time").mkdir(parents=True, exist_ok=True)
    for name, start, stop in (
        ("old", 0, 80),
        ("train", 80, 90),
        ("valid", 90, 95),
        ("test", 95, 100),
    ):
        log[len(log) * start // 100 : len(log) * stop // 100].to_csv(
            folder / f"{name}.csv", index=False
        )
    job = protocol_job(folder, model=NETWORK_ALONE)
    stale = bench.train(job | {"data": job["data"] | {"train": folder / "old.csv"}})
    warm = bench.train(job | {"train": {"warm_start": stale.result["version"]}})
    return {"stale": stale.metric(), "warm": warm.metric(), "cold": bench.train(job).metric()}

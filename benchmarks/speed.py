"""Training speed with many tables and with more workers, and a job's start-up time."""

import shutil
import subprocess
import sys
import time

from benchmarks.bench import Bench, Json, spread
from benchmarks.jobs import click_job, generate

_QUICK = {"bits": 32, "keep": 1}


def _wide_job(bench: Bench) -> Json:
    job = generate(bench.work / "wide", tables=26, ids=200_000, rows=600_000, every_id=True)
    job["data"]["split"] = {"valid": 0}
    return job | {"train": {"epochs": 1}, "export": _QUICK}


def wide(bench: Bench) -> Json:
    job = _wide_job(bench)
    folder = job["data"]["train"]
    return {
        "shardrec": bench.train(job).speed,
        "plain": bench.peer("rankers.py", "plain", folder, 1)["rows_per_second"],
        "rechub": bench.peer("rankers.py", "rechub", folder, 1, 100_000)["rows_per_second"],
    }


def wide_workers(bench: Bench) -> Json:
    """Train `wide`'s tables at dim 64 on one single-thread worker (without Ray), and on two."""
    job = _wide_job(bench)
    job["model"] = job["model"] | {"dim": 64}
    figures: Json = {}
    for count in (1, 2) * 2:
        job["train"] = {"epochs": 1, "workers": count}
        trained = bench.train(job, watched=True, OMP_NUM_THREADS="1")
        assert trained.memory
        shutil.rmtree(bench.folder(trained.result).parent)
        sizes = list(trained.memory.workers.values()) or [trained.memory.anonymous_bytes]
        run = {"rows a second": trained.speed, "bytes": sizes}
        figures.setdefault(f"{count} workers", []).append(run)
    return figures


def workers(bench: Bench) -> Json:
    """Compare the default, one process on all cores, with one and two single-thread workers."""
    job = click_job(bench.splits("ml1m-click")[0]) | {"name": "short"}
    ways = {
        "one process": ({}, {}),
        "1 worker": ({"workers": 1}, {"OMP_NUM_THREADS": "1"}),
        "2 workers": ({"workers": 2}, {"OMP_NUM_THREADS": "1"}),
    }
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(3):
        for name, (train, environment) in ways.items():
            trained = bench.train(job | {"train": train | {"epochs": 3}}, **environment)
            speeds[name].append(trained.speed)
    return {name: spread(values) for name, values in speeds.items()}


def start(bench: Bench) -> Json:
    """Time a tiny job up to its published version, against the unavoidable import of TorchRec."""
    job = generate(bench.work / "tiny", tables=2, ids=100, rows=5000)
    seconds: dict[str, list[float]] = {"import": [], "default": [], "2 Ray workers": []}
    for _ in range(5):
        started = time.monotonic()
        command = [sys.executable, "-c", "import torchrec.distributed"]
        subprocess.run(command, capture_output=True, check=True)
        seconds["import"].append(time.monotonic() - started)
        seconds["default"].append(bench.train(job | {"train": {"epochs": 2}}).stages["end"])
        on_ray = bench.train(job | {"train": {"epochs": 2, "workers": 2}})
        seconds["2 Ray workers"].append(on_ray.stages["end"])
    return {f"{name} seconds": spread(values) for name, values in seconds.items()}

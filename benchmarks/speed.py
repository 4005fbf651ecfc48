"""Training speed with many tables, with more workers, and from a cold start."""

import subprocess
import sys
import time

from benchmarks.bench import Bench, Json, spread
from benchmarks.jobs import click_job, generate

_QUICK = {"bits": 32, "keep": 1}


def wide(bench: Bench) -> Json:
    job = generate(
        folder := bench.work / "wide", tables=26, ids=200_000, rows=600_000, every_id=True
    )
    job["data"]["split"] = {"valid": 0}
    return {
        "shardrec": bench.train(job | {"train": {"epochs": 1}, "export": _QUICK}).speed,
        "plain": bench.peer("rankers.py", "plain", folder, 1)["rows_per_second"],
        "rechub": bench.peer("rankers.py", "rechub", folder, 1, 100_000)["rows_per_second"],
    }


def workers(bench: Bench) -> Json:
    job = click_job(bench.splits("ml1m-click")[0]) | {"name": "short"}
    jobs = {count: job | {"train": {"workers": count, "epochs": 3}} for count in (1, 2)}
    rounds = [
        {count: bench.train(own, OMP_NUM_THREADS="1").speed for count, own in jobs.items()}
        for _ in range(3)
    ]
    return {f"{count} workers": spread([own[count] for own in rounds]) for count in jobs}


def start(bench: Bench) -> Json:
    job = generate(bench.work / "tiny", tables=2, ids=100, rows=5000) | {"train": {"epochs": 1}}
    ours, empty, note = [], [], bench.work / "first-step"
    for _ in range(2):
        stages = bench.train(job).stages
        ours.append(
            min(
                seconds
                for line, seconds in stages.items()
                if line.startswith(("training", "epoch"))
            )
        )
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "benchmarks.empty_job", note], capture_output=True, check=True
        )
        empty.append(float(note.read_text()) - started)
    return {"shardrec seconds": spread(ours), "empty job seconds": spread(empty)}

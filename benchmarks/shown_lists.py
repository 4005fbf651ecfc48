"""Ranking within shown lists: trivago's impressions, and a simulated position bias."""

import json
import subprocess
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.stats import spearmanr

from benchmarks.bench import SHARDREC, Bench, Json, spread
from embeddings.keys import keys_of
from service.registry.loaded import LoadedModel
from tests.support.impressions import JOB, biased_log
from training.evaluate.shown_lists import evaluate_lists


def _predicted(bench: Bench, name: str, rows: Path) -> pd.DataFrame:
    output = bench.work / "scores.parquet"
    command = [SHARDREC, "predict", name, str(rows), f"--output={output}"]
    subprocess.run(command, env=bench.environment, check=True, capture_output=True)
    return pd.read_parquet(output)


def trivago(bench: Bench) -> Json:
    """Evaluate the job that `init` drafts from the training rows, on a 70/15/15 split by time."""
    folder = bench.work / "trivago"
    folder.mkdir(exist_ok=True)
    log = pd.read_parquet(bench.data / "trivago" / "sessions.parquet")
    parts = np.digitize(
        log.timestamp, log.dropna(subset="impressions").timestamp.quantile([0.7, 0.85])
    )
    files = {part: str(folder / f"{part}.parquet") for part in ("train", "valid", "test")}
    for number, path in enumerate(files.values()):
        log[parts == number].to_parquet(path, index=False)
    drafted = subprocess.run([SHARDREC, "init", files["train"]], check=True, capture_output=True)
    job = yaml.safe_load(drafted.stdout) | {"name": "trivago"}
    job["data"] |= files
    (folder / "job.json").write_text(json.dumps(job))

    trained = bench.train(job)
    peer = bench.peer("lambdarank.py", folder)
    rows = _predicted(bench, "trivago", Path(files["test"])).dropna(subset=job["list"])
    lists, users = (keys_of(list(rows[name])) for name in (job["list"], job["user"]))
    labels = (rows.action_type == "clickout item").to_numpy(float)
    scores = {
        "shardrec": rows.score.to_numpy(),
        "shown": -rows[job["position"]].to_numpy(float),
        "lambdarank.py": pd.read_parquet(folder / "lambdarank.parquet").score.to_numpy(),
    }
    judged = {name: evaluate_lists(lists, labels, users, each) for name, each in scores.items()}
    ours = judged.pop("shardrec")
    assert ours is not None
    return {
        "shardrec": ours.metrics,
        **{
            name: each.metrics | {"lead": ours.against(each).model_dump()}
            for name, each in judged.items()
            if each
        },
        "report": trained.result["lists"],
        "without events": trained.result["metrics"]["without_events"]["test"],
        "peer's choices": peer,
        "seconds": trained.stages["end"],
    }


def position_bias(bench: Bench) -> Json:
    """Correlate scores with true relevance (Spearman), with and without `position`, on 3 seeds."""
    runs = []
    for seed in range(3):
        log, truth = biased_log(seed)
        log.to_csv(bench.work / "log.csv", index=False)
        truth.to_csv(bench.work / "truth.csv", index=False)
        run = {}
        for name, position in (("with", "slot"), ("without", None)):
            bench.train(JOB | {"name": name, "position": position, "promote": "always"})
            scores = _predicted(bench, name, bench.work / "truth.csv").score
            run[name] = float(spearmanr(scores, truth.relevance).statistic)
        runs.append(run)
    return {name: spread([run[name] for run in runs]) for name in runs[0]}


def counts_cost(bench: Bench) -> Json:
    """Time preparation and `predict` with and without four `count` features, at two log sizes."""
    groups = {"item": ["item"], "own": ["user", "item"]}
    counts = {
        f"{name}_{window}": {"type": "count", "by": by, "window": window}
        for name, by in groups.items()
        for window in ("1h", "1d")
    }
    figures: Json = {}
    for lists in (25_000, 250_000):
        log, truth = biased_log(lists=lists)
        columns = {
            name: log[name].astype(str).to_numpy().reshape(lists, -1) for name in ("item", "click")
        }
        nested = log[::8].assign(
            **{name: list(map("|".join, rows)) for name, rows in columns.items()}
        )
        nested[["user", "at", "item", "click"]].to_csv(bench.work / "log.csv", index=False)
        job = JOB | {"time": "at", "model": {"history": 0}, "train": {"epochs": 1}}
        job["data"] = {"train": "log.csv", "unnest": {"columns": ["item", "click"]}}
        for name, features in (("plain", {}), ("counted", counts)):
            stages = bench.train(
                job | {"name": name, "features": features, "promote": "always"}
            ).stages
            models = bench.work / "home" / "models" / name
            predictor = LoadedModel(max(models.glob("[0-9]*"))).warmed().predictor
            run = {"preparing": stages["launching"] - stages["preparing"]}
            for size in (1, 150):
                rows = [{"item": item} for item in truth.item[:size]]
                call = partial(predictor.predict, rows, {"user": "u1"})
                run[f"ms for {size}"] = min(timeit.repeat(call, number=100, repeat=30)) * 10
            figures[f"{8 * lists:,} rows, {name}"] = run
    return figures

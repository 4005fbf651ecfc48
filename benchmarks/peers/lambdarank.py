"""LightGBM's LambdaRank on trivago's impressions, tuned on validation: lambdarank.py FOLDER

FOLDER has the three parts of the log, and the job whose columns and counts are to be used. The
counts are recomputed here. The test rows' scores are written to FOLDER/lambdarank.parquet.
"""

import json
import sys
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def events() -> pd.DataFrame:
    parts = {
        part: pd.read_parquet(FOLDER / f"{part}.parquet") for part in ("train", "valid", "test")
    }
    log = pd.concat(parts, names=["part", "row"]).reset_index().reset_index(names="request")
    log = log[~log.action_type.isin(JOB["data"]["filter"][0]["not_in"])]
    others = log[log.impressions.isna()].assign(impressions=log.reference)
    shown = log.dropna(subset="impressions")
    shown = shown.assign(**{name: shown[name].str.split("|") for name in ("impressions", "prices")})
    shown = shown.explode(["impressions", "prices"])
    shown["position"] = shown.groupby("request").cumcount()
    shown["label"] = shown.impressions == shown.reference
    shown["action_type"] = shown.action_type.where(shown.label, "impression")
    return pd.concat([shown, others], ignore_index=True)


def count(log: pd.DataFrame, by: list[str], window: str, event: list[str] | None) -> np.ndarray:
    points = log.groupby(by).ngroup() * 10**10 + log.timestamp
    is_counted = ~log.duplicated(["user_id", "impressions", "timestamp", "action_type"])
    counted = np.sort(points[is_counted & (log.action_type.isin(event) if event else True)])
    start = points - int(window[:-1]) * SECONDS[window[-1]]
    return counted.searchsorted(points) - counted.searchsorted(start)


def columns(log: pd.DataFrame) -> pd.DataFrame:
    table = {}
    for name, options in JOB["features"].items():
        if isinstance(options, dict):
            table[name] = count(log, options["by"], options["window"], options.get("event"))
        elif options == "time":
            table |= {"hour": log[name] // 3600 % 24, "weekday": log[name] // 86400 % 7}
        else:
            table[name] = log[name].astype(float if options == "number" else "category")
    ids = {name: log[name].astype("category") for name in ("user_id", "impressions")}
    return pd.DataFrame(table | ids)


def mrr(rows: pd.DataFrame, scores: np.ndarray) -> float:
    noise = np.random.default_rng(0).random(len(rows)) * 1e-9
    ranks = (pd.Series(scores + noise, rows.index)).groupby(rows.request).rank(ascending=False)
    return float((1 / ranks[rows.label.astype(bool)]).groupby(rows.request).max().mean())


log = events()
table = columns(log)[log.position.notna()]
log = log.loc[table.index]
categories = list(table.select_dtypes("category"))
few = [name for name in categories if table[name].nunique() < 100]
choices = {
    "all": list(table),
    "few ids": [*(name for name in table if name not in categories), *few],
}


def dataset(parts: list[str], names: list[str], debiased: bool) -> lightgbm.Dataset:
    rows = log[log.part.isin(parts)]
    return lightgbm.Dataset(
        table.loc[rows.index, names],
        rows.label.astype(int),
        group=rows.groupby("request", sort=False).size().to_numpy(),
        position=rows.position.to_numpy(np.int32) if debiased else None,
    )


runs = []
valid, test = (log[log.part == part] for part in ("valid", "test"))
for choice, debiased, leaves, least in product(choices, (False, True), (7, 31), (20, 200)):
    settings = {"objective": "lambdarank", "learning_rate": 0.05, "verbose": -1, "seed": 0}
    settings |= {"num_leaves": leaves, "min_data_in_leaf": least, "feature_fraction": 0.8}
    model = lightgbm.train(settings, dataset(["train"], choices[choice], debiased), 400)
    for trees in (25, 50, 100, 200, 400):
        scores = model.predict(table.loc[valid.index, choices[choice]], num_iteration=trees)
        runs.append((mrr(valid, scores), choice, debiased, settings, trees))

# Like the job, the chosen model learns from the validation rows too.
best, choice, debiased, settings, trees = max(runs, key=lambda run: run[0])
model = lightgbm.train(settings, dataset(["train", "valid"], choices[choice], debiased), trees)
test = test.assign(score=model.predict(table.loc[test.index, choices[choice]]))
test[["score"]].to_parquet(FOLDER / "lambdarank.parquet", index=False)
print(
    json.dumps({"valid": best, "columns": choice, "debiased": debiased, "trees": trees} | settings)
)

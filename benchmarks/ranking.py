"""Ranking models: the defaults at every size, several labels, the user's history, and `tune`."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.bench import SHARDREC, Bench, Json, spread
from benchmarks.jobs import protocol_job
from benchmarks.protocols import ml1m_click, prepare
from training.evaluate.metrics import evaluate_scores

_PEERS = {
    "criteo-click": "logistic.py",
    "small-click": "logistic.py",
    "census-income": "boosting.py",
    "ml1m-click": None,
}
_POOR_SETTINGS = {
    "model": {"dim": 4, "layers": [4], "dropout": 0.6},
    "train": {"epochs": 1, "lr": 0.001, "dense_lr": 0.00001, "l2": 1000},
}


def _test(report: Json, model: str = "served", metric: str = "auc") -> float:
    return float(report["metrics"][model]["test"][metric])


def ranking_defaults(bench: Bench) -> Json:
    """Measure the test AUC of default jobs, including the compressed model that is served."""
    figures = {}
    for protocol, peer in _PEERS.items():
        folders = bench.splits(protocol)
        results = [bench.train(protocol_job(folder)).result for folder in folders]
        figures[protocol] = {
            **{
                model: spread([_test(result, model) for result in results])
                for model in ("served", "fp32", "network", "linear")
            },
            "calibration": spread([_test(result, metric="calibration") for result in results]),
            "linear share": spread([result["calibration"]["linear_share"] for result in results]),
        }
        if peer:
            figures[protocol][peer] = spread([bench.peer(peer, each)["test"] for each in folders])
    return figures


def more_criteo(bench: Bench) -> Json:
    """Compare with logistic regression on twelve more Criteo splits.

    Three splits of 1,000 test rows each cannot resolve an AUC difference of 0.002.
    """
    ours, theirs = [], []
    for folder in prepare("criteo-click", bench.data, bench.work, range(3, 15)):
        ours.append(_test(bench.train(protocol_job(folder)).result))
        theirs.append(bench.peer("logistic.py", folder)["test"])
    leads = np.subtract(ours, theirs)
    return {
        "shardrec": spread(ours),
        "logistic.py": spread(theirs),
        "lead": spread(leads),
        "standard error": float(leads.std(ddof=1) / len(leads) ** 0.5),
        "splits won": int((leads > 0).sum()),
    }


def linear_cost(bench: Bench) -> Json:
    """Train three epochs of ML-1M click, with and without the linear part."""
    figures = {}
    for has_it in (False, True):
        settings = {
            "model": {"linear": has_it},
            "train": {"epochs": 3},
            "export": {"bits": 2, "keep": 1},
        }
        trained = bench.train(protocol_job(bench.splits("ml1m-click")[0], **settings))
        figures["with" if has_it else "without"] = {
            "rows a second": trained.speed,
            "seconds in all": trained.stages["end"],
            "AUC lost at 2 bits": trained.metric("fp32") - trained.metric(),
        }
    return figures


def several_labels(bench: Bench) -> Json:
    """Compare one model of two census labels, income and never married, with one per label."""
    labels = {
        "income": {"task": "binary", "column": "label"},
        "single": {"task": "binary", "column": "marital", "in": ["Never married"]},
    }
    runs: list[dict[str, float]] = []
    for folder in bench.splits("census-income"):
        job = protocol_job(folder)
        del job["task"], job["label"]
        job["features"] = {
            name: kind for name, kind in job["features"].items() if name != "marital"
        }
        both = bench.train(job | {"name": "both", "labels": labels}).result
        apart = {
            name: bench.train(job | {"name": name, "labels": {name: label}}).result
            for name, label in labels.items()
        }
        run = {f"{name}, together": _test(both["labels"][name]) for name in labels}
        run |= {f"{name}, apart": _test(result) for name, result in apart.items()}
        run["tables' bytes"] = both["compression"]["bytes"] / sum(
            result["compression"]["bytes"] for result in apart.values()
        )
        run["served bytes"] = _served_bytes(bench, both) / sum(
            _served_bytes(bench, result) for result in apart.values()
        )
        runs.append(run)
    return {name: spread([run[name] for run in runs]) for name in runs[0]}


def _served_bytes(bench: Bench, result: Json) -> int:
    """Return the file size of a version's tables and network."""
    files = bench.folder(result).glob("components/*/*.safetensors")
    return sum(file.stat().st_size for file in files)


def ranking_history(bench: Bench) -> Json:
    """Measure the AUC with and without user history, on ML-1M clicks split by time.

    The standard error of the difference is paired, and clustered by user.
    """
    folder = bench.work / "ml1m-click" / "by-time"
    folder.mkdir(parents=True, exist_ok=True)
    log = ml1m_click(bench.data).sort_values("timestamp", kind="stable")
    valid_from, test_from = log.timestamp.quantile([0.8, 0.9])
    parts = np.digitize(log.timestamp, [valid_from, test_from])
    for number, part in enumerate(("train", "valid", "test")):
        log[parts == number].to_csv(folder / f"{part}.csv", index=False)
    test = log[parts == 2]

    figures = {}
    evaluations = {}
    for name, model in {"without": {"history": 0}, "with": {}}.items():
        trained = bench.train(protocol_job(folder, name=name, time="timestamp", model=model))
        output = bench.work / "scores.parquet"
        command = [SHARDREC, "predict", name, str(folder / "test.csv"), f"--output={output}"]
        subprocess.run(command, env=bench.environment, check=True, capture_output=True)
        scores = pq.read_table(output)["score"].to_numpy()
        evaluations[name] = evaluate_scores("binary", scores, test.label.to_numpy(float))
        figures[name] = {
            "AUC": _test(trained.result),
            "AUC from `predict`": evaluations[name].main,
            "calibration": _test(trained.result, metric="calibration"),
            "rows a second": trained.speed,
            "AUC with no newer events": _without_newer_events(bench, name, folder, model),
        }
    differences = evaluations["with"].influence - evaluations["without"].influence
    return figures | {"standard error": float(np.linalg.norm(np.bincount(test.user, differences)))}


def _without_newer_events(bench: Bench, name: str, folder: Path, model: Json) -> float:
    """Return the test AUC when histories lack the test rows, as if a shop sent no live events."""
    job = protocol_job(folder, name=f"{name}-stale", time="timestamp", model=model)
    test = job["data"].pop("test")
    bench.train(job)
    command = [SHARDREC, "evaluate", job["name"], str(test), "--json"]
    done = subprocess.run(command, env=bench.environment, check=True, capture_output=True)
    return float(json.loads(done.stdout)["evaluation"]["contenders"][0]["metrics"]["auc"])


def tuning(bench: Bench) -> Json:
    """Run twelve trials of `tune` from poor settings, and compare the result with the defaults."""
    runs = []
    for folder in bench.splits("small-click"):
        poor = protocol_job(folder, **_POOR_SETTINGS)
        path = bench.work / "poor.json"
        path.write_text(json.dumps(poor, default=str))
        started = time.monotonic()
        command = [SHARDREC, "tune", str(path), "--trials=12", "--json"]
        done = subprocess.run(command, env=bench.environment, check=True, capture_output=True)
        tuned = json.loads(done.stdout)
        runs.append(
            {
                "seconds": time.monotonic() - started,
                "stopped early": sum(trial["state"] == "stopped" for trial in tuned["trials"]),
                "poor": _test(bench.train(poor).result),
                "defaults": _test(bench.train(protocol_job(folder)).result),
                "tuned": _test(bench.train(tuned["job"]).result),
            }
        )
    return {name: spread([run[name] for run in runs]) for name in runs[0]}

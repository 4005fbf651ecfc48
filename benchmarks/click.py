"""Accuracy and training speed on the ML-1M click task, compared with other libraries."""

from benchmarks import bare
from benchmarks.bench import Bench, Json, spread
from benchmarks.jobs import click_job

GOAL = 0.90


def _auc(result: Json, model: str) -> float:
    return float(result["metrics"][model]["test"]["auc"])


def click(bench: Bench) -> Json:
    """Train shardrec and its peers, alternating on each split so that machine noise is shared."""
    results, fuxictr, loops = [], [], []
    for folder in (folders := bench.splits("ml1m-click")):
        fuxictr.append(bench.peer("rankers.py", "fuxictr", folder, 30))
        results.append(bench.train_once(click_job(folder)))
        loops.append([bare.rows_per_second(folder, ours) for ours in (False, True)])
    return {
        "shardrec": {
            "served test AUC": spread([_auc(result, "served") for result in results]),
            "test AUC": spread([_auc(result, "fp32") for result in results]),
            "rows a second": spread([result["training"]["rows_per_second"] for result in results]),
            "training seconds": spread([result["training"]["seconds"] for result in results]),
            "seconds to the goal": _seconds_to_goal(bench, results[0]),
        },
        "bare loop": spread([speeds[0] for speeds in loops]),
        "bare loop with our network": spread([speeds[1] for speeds in loops]),
        "fuxictr": _peer_figures(fuxictr),
        **{
            peer: _peer_figures([bench.peer("rankers.py", peer, folders[0], 8)])
            for peer in ("rechub", "deepctr")
        },
    }


def _seconds_to_goal(bench: Bench, full: Json) -> float | None:
    """Return the training time of the shortest job that reaches a test AUC of `GOAL`, or None.

    Only epoch counts whose validation AUC in `full` exceeds `GOAL` - 0.002 are tried.
    """
    epochs = [
        round(p["epoch"]) for p in full["training"]["curve"] if (p["metric"] or 0) > GOAL - 0.002
    ]
    for count in epochs:
        job = click_job(bench.splits("ml1m-click")[0]) | {
            "name": "short",
            "train": {"epochs": count},
        }
        if (trained := bench.train(job)).metric("fp32") >= GOAL:
            return float(trained.result["training"]["seconds"])
    return None


def _peer_figures(runs: list[Json]) -> Json:
    reached = (point["seconds"] for point in runs[0]["curve"] if point["test"] >= GOAL)
    return {
        "test AUC": spread([max(run["curve"], key=lambda p: p["valid"])["test"] for run in runs]),
        "rows a second": spread([run["rows_per_second"] for run in runs]),
        "training seconds": spread([run["curve"][-1]["seconds"] for run in runs]),
        "seconds to the goal": next(reached, None),
    }

"""Exact metrics over all rows, with what a paired comparison of two models needs."""

from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from recommender.store.result import Metrics

TOP = 10
_DISCOUNTS = 1 / np.log2(np.arange(2, TOP + 2))


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    quality: float | None
    """The main metric, with its sign set so that more is better."""
    influence: np.ndarray
    """Each row's first-order effect on `quality`. For AUC this is DeLong's method."""
    support: int
    """How many rows or users carry the evidence: for AUC, those of the rarer class."""
    reason: str | None = None
    """Why a metric is null."""

    @property
    def main(self) -> float | None:
        return next(iter(self.metrics.values()))

    def drop_from(self, other: "Evaluation") -> tuple[float, float]:
        """How much worse this is than `other` on the same rows, with the standard error."""
        assert self.quality is not None and other.quality is not None
        return other.quality - self.quality, float(np.linalg.norm(other.influence - self.influence))


def evaluate_scores(task: str, scores: np.ndarray, labels: np.ndarray) -> Evaluation:
    return _binary(scores, labels > 0) if task == "binary" else _regression(scores - labels)


def _binary(scores: np.ndarray, positive: np.ndarray) -> Evaluation:
    ones, zeros = int(positive.sum()), int((~positive).sum())
    metrics: Metrics = {
        "auc": None,
        "logloss": float(-np.log(np.where(positive, scores, 1 - scores).clip(1e-15)).mean()),
        "calibration": float(scores.sum() / ones) if ones else None,
    }
    influence = np.zeros(len(scores), np.float32)
    if not (ones and zeros):
        return Evaluation(metrics, None, influence, 0, f"every label is {int(ones > 0)}")
    for own, sign in ((positive, 1), (~positive, -1)):
        rows = np.flatnonzero(own)
        rows = rows[np.argsort(scores[rows])]
        others, ranked = np.sort(scores[~own]), scores[rows]
        beaten = (others.searchsorted(ranked) + others.searchsorted(ranked, "right")) / 2
        beaten /= len(others)
        influence[rows] = sign * (beaten - beaten.mean()) / len(rows)
        if sign > 0:
            metrics["auc"] = float(beaten.mean())
    return Evaluation(metrics, metrics["auc"], influence, min(ones, zeros))


def _regression(errors: np.ndarray) -> Evaluation:
    squares = errors**2
    rmse = float(np.sqrt(squares.mean()))
    influence = (squares.mean() - squares) / (2 * len(errors) * (rmse or 1))
    metrics: Metrics = {"rmse": rmse, "mae": float(np.abs(errors).mean())}
    return Evaluation(metrics, -rmse, influence, len(errors))


def evaluate_rankings(top: np.ndarray, wanted: Bags, items: int) -> Evaluation:
    """`top` is [users, 10] positions, padded with -1. A wanted item at -1 cannot be found."""
    width = int(max(top.max(), wanted.ids.max())) + 2
    pairs = np.arange(len(top))[:, None] * width + top
    hits = np.isin(pairs, wanted.owners * width + wanted.ids) & (top >= 0)
    gains = hits @ _DISCOUNTS / _DISCOUNTS.cumsum()[np.minimum(wanted.lengths, TOP) - 1]
    metrics: Metrics = {
        "ndcg@10": float(gains.mean()),
        "recall@10": float((hits.sum(axis=1) / wanted.lengths).mean()),
        "coverage": len(np.unique(top[top >= 0])) / items,
    }
    return Evaluation(metrics, float(gains.mean()), (gains - gains.mean()) / len(top), len(top))

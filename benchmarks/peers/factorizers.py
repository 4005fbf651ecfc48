"""ALS from `implicit`, and EASE: tuned on the first folder's validation rows, tested on all.

factorizers.py FOLDER...
"""

import offline  # noqa: F401  # isort: skip

import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

Scorer = Callable[[csr_matrix | None], np.ndarray]


def read(folder: str) -> list[csr_matrix]:
    parts = [pd.read_csv(f"{folder}/{name}.csv", dtype=str) for name in ("train", "valid", "test")]
    users, items = (pd.Index(pd.concat(parts)[name].unique()) for name in ("user", "item"))
    places = [(users.get_indexer(part.user), items.get_indexer(part.item)) for part in parts]
    return [
        csr_matrix((np.ones(len(at[0]), np.float32), at), (len(users), len(items))) for at in places
    ]


def ndcg(scores: np.ndarray, seen: csr_matrix, wanted: csr_matrix) -> float:
    scores[seen.nonzero()] = -np.inf
    top = np.argpartition(-scores, 10)[:, :10]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
    discounts, counts = 1 / np.log2(np.arange(2, 12)), wanted.getnnz(axis=1)
    gains = np.take_along_axis(wanted.toarray(), top, 1) @ discounts
    return float((gains / discounts.cumsum()[counts.clip(1, 10) - 1])[counts > 0].mean())


def als(train: csr_matrix, penalty: float, alpha: float) -> Scorer:
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, penalty, alpha, iterations=15, random_state=0)
        model.fit(train, show_progress=False)

    def score(history: csr_matrix | None) -> np.ndarray:
        users = model.user_factors
        if history is not None:
            users = model.recalculate_user(np.arange(history.shape[0]), history)
        return users @ model.item_factors.T

    return score


def ease(train: csr_matrix, penalty: float) -> Scorer:
    """Fit EASE (arXiv 1905.03375), and return its scorer."""
    inverse = np.linalg.inv(
        (train.T @ train).toarray() + penalty * np.eye(train.shape[1], dtype=np.float32)
    )
    weights = inverse / -np.diag(inverse)
    np.fill_diagonal(weights, 0)
    return lambda history: (train if history is None else history) @ weights


splits, results = [read(folder) for folder in sys.argv[1:]], {}
grids: dict[Any, list[tuple[float, ...]]] = {
    als: list(itertools.product((10, 30, 60, 100), (1, 2, 5, 10, 20))),
    ease: [(100,), (300,), (1000,)],
}
for fit, grid in grids.items():
    train, valid, _ = splits[0]
    best = max(grid, key=lambda settings: ndcg(fit(train, *settings)(None), train, valid))
    results[fit.__name__] = figures = {
        "settings": best,
        "seconds": [],
        "train": [],
        "train and valid": [],
    }
    for train, valid, test in splits:
        started = time.perf_counter()
        score = fit(train, *best)
        figures["seconds"].append(time.perf_counter() - started)
        figures["train"].append(ndcg(score(None), train + valid, test))
        figures["train and valid"].append(ndcg(score(train + valid), train + valid, test))
print(json.dumps(results))

"""Simple rules and EASE for what comes next: tuned on the first folder, and tested on the second.

rules.py EARLIER TEST
"""

import offline  # noqa: F401  # isort: skip

import json
import sys
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.sparse import csr_matrix, diags

Scorer = Callable[[slice], np.ndarray]  # maps a slice of cases to scores, [cases, items]
Variants = Iterator[tuple[str, Scorer]]
DENSE_LIMIT = 15_000
CASES_AT_ONCE = 1024


class Task:
    """A training log, and test cases that each have a history and some target items."""

    def __init__(self, folder: str, most_cases: int | None = None) -> None:
        self.past = pd.read_csv(f"{folder}/past.csv", dtype={"item": str})
        future = pd.read_csv(f"{folder}/future.csv", dtype={"item": str, "history": str})
        self.is_sessions = "history" in future
        if self.is_sessions:
            future["user"] = np.arange(len(future))
            shown = future.assign(item=future.history.str.split()).explode("item")
        else:
            shown = self.past[self.past.user.isin(future.user)]
        self.users = pd.Index(future.user.unique()[:most_cases])
        self.shown = shown[shown.user.isin(self.users)]
        self.items = pd.Index(pd.concat([self.past.item, future.item, shown.item]).unique())
        future = future[future.user.isin(self.users)]
        self.wanted = self.matrix(future, self.users, 1.0) > 0
        self.seen = self.matrix(self.shown, self.users, 1.0) > 0

    def matrix(self, rows: pd.DataFrame, users: pd.Index, weights: object) -> csr_matrix:
        cells = (users.get_indexer(rows.user), self.items.get_indexer(rows.item))
        values = np.broadcast_to(np.asarray(weights, np.float32), len(rows))
        return csr_matrix((values, cells), (len(users), len(self.items)))

    @cached_property
    def had(self) -> csr_matrix:
        """The binary user-item matrix of the training log."""
        return self.matrix(self.past, pd.Index(self.past.user.unique()), 1.0).sign()

    def days_back(self, rows: pd.DataFrame) -> np.ndarray:
        return (pd.Timestamp(self.past.time.max()) - pd.to_datetime(rows.time)) / pd.Timedelta("1D")

    def queries(self) -> Iterator[tuple[str, csr_matrix]]:
        yield "all items alike", self.seen.astype(np.float32)
        steps_back = self.shown.groupby("user").cumcount(ascending=False)
        for life in (0.5, 2):
            yield (
                f"half-life {life} events",
                self.matrix(self.shown, self.users, 0.5 ** (steps_back / life)),
            )

    def measure(self, score: Scorer, new_only: bool) -> dict[str, float]:
        k = 20 if self.is_sessions else 10
        discounts = 1 / np.log2(np.arange(2, k + 2))
        hits = []
        counts = []
        for start in range(0, len(self.users), CASES_AT_ONCE):
            cases = slice(start, start + CASES_AT_ONCE)
            wanted = self.wanted[cases].toarray()
            scores = np.array(np.broadcast_to(score(cases), wanted.shape))
            if new_only:
                scores[self.seen[cases].nonzero()] = -np.inf
                wanted[self.seen[cases].nonzero()] = False
            top = np.argpartition(-scores, k)[:, :k]
            top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
            hits.append(np.take_along_axis(wanted, top, 1)[wanted.any(axis=1)])
            counts.append(wanted.sum(axis=1)[wanted.any(axis=1)])
        found = np.concatenate(hits)
        if self.is_sessions:
            reciprocals = found @ (1 / np.arange(1, k + 1))
            return {"hit rate": float(found.any(axis=1).mean()), "mrr": float(reciprocals.mean())}
        ideals = discounts.cumsum()[np.minimum(np.concatenate(counts), k) - 1]
        return {"ndcg": float((found @ discounts / ideals).mean())}


def best_sellers(task: Task) -> Variants:
    columns = task.items.get_indexer(task.past.item)
    days_back = task.days_back(task.past) if "time" in task.past else np.zeros(len(columns))
    for life in (1, 3, 10, 30, np.inf) if "time" in task.past else (np.inf,):
        counts = np.bincount(columns, 0.5 ** (days_back / life), len(task.items))
        yield f"half-life {life} days", lambda cases, counts=counts: counts


def own_items(task: Task) -> Variants:
    """Rank a user's own past items with time decay. Recent popularity breaks ties."""
    counts = dict(best_sellers(task))["half-life 10 days"](slice(0))
    tie_breaks = 1e-3 * counts / counts.max()
    for life in (30, 90, 270):
        own = task.matrix(task.shown, task.users, 0.5 ** (task.days_back(task.shown) / life))
        yield f"half-life {life} days", lambda cases, own=own: own[cases].toarray() + tie_breaks


def times(queries: csr_matrix, weights: np.ndarray | csr_matrix) -> Scorer:
    def score(cases: slice) -> np.ndarray:
        product = queries[cases] @ weights
        return product if isinstance(product, np.ndarray) else product.toarray()

    return score


def ease(task: Task, only: str = "") -> Variants:
    """Yield EASE (arXiv 1905.03375) scorers for each penalty and history weighting."""
    for penalty in (100, 1000):
        if only and not only.startswith(f"l2 {penalty},"):
            continue
        gram = (task.had.T @ task.had).toarray()
        gram[np.diag_indices_from(gram)] += penalty
        weights = linalg.inv(gram, overwrite_a=True, assume_a="pos")
        weights = np.ascontiguousarray(weights / -weights.diagonal())
        np.fill_diagonal(weights, 0)
        for name, queries in task.queries():
            yield f"l2 {penalty}, {name}", times(queries, weights)


def item_to_item(task: Task) -> Variants:
    """Score by the users that two items share, normalized by powers of each item's user count."""
    together = task.had.T @ task.had
    counts = together.diagonal() + 1
    for power in (0.0, 0.25, 0.5):
        weights = diags(counts ** (power - 1)) @ together @ diags(counts**-power)
        for name, queries in task.queries():
            yield f"power {power}, {name}", times(queries, weights.tocsr())


def session_knn(task: Task) -> Variants:
    """Yield V-SkNN (arXiv 1803.09587) scorers: the nearest past sessions vote for their items."""
    unit = (diags(task.had.getnnz(axis=1) ** -0.5) @ task.had).T.tocsr()

    def scorer(queries: csr_matrix, neighbours: int) -> Scorer:
        def score(cases: slice) -> np.ndarray:
            similarities = queries[cases] @ unit
            for row in np.split(similarities.data, similarities.indptr[1:-1]):
                row[np.argsort(row)[:-neighbours]] = 0
            similarities.eliminate_zeros()
            return (similarities @ task.had).toarray()

        return score

    for neighbours in (100, 500):
        for name, queries in task.queries():
            yield f"{neighbours} neighbours, {name}", scorer(queries, neighbours)


earlier = Task(sys.argv[1], most_cases=5000)
test = Task(sys.argv[2])
has_repeats = test.is_sessions or test.wanted.multiply(test.seen).nnz > 0
rules = [best_sellers]
if test.is_sessions:
    rules += [item_to_item, session_knn]
elif has_repeats:
    rules.append(own_items)
if len(test.items) <= DENSE_LIMIT:
    rules.append(ease)
modes = {"all": False} if has_repeats else {}
if not test.is_sessions:
    modes["new"] = True

results = {}
for rule in rules:
    tried = {
        name: {mode: earlier.measure(score, new_only) for mode, new_only in modes.items()}
        for name, score in rule(earlier)
    }
    for mode, new_only in modes.items():
        best = max(tried, key=lambda name: sum(tried[name][mode].values()))
        variants = ease(test, only=best) if rule is ease else rule(test)
        score = next(score for name, score in variants if name == best)
        results[f"{rule.__name__}, {mode}"] = test.measure(score, new_only) | {"settings": best}
print(json.dumps(results))

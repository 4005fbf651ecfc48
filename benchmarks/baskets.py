"""Measures `together` on Online Retail's November baskets, each with one item held out."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks import next_protocols
from benchmarks.bench import Bench, Json
from benchmarks.next_items import next_job
from recommender.inference.query import ItemQuery, Recommendation, UserQuery
from service.registry.loaded import LoadedModel

Case = tuple[list[str], str]  # the rest of a basket, in order, and the item that is held out
HELD_OUT = ("last", "random")


def cases_after(past: pd.DataFrame, data: Path, held_out: str) -> list[Case]:
    """Return a case for each basket of two or more items in the 30 days after `past`.

    New customers' baskets are included.
    """
    start = pd.Timestamp(past.time.max()).normalize() + pd.Timedelta(days=1)
    log = next_protocols.retail_log(data).drop_duplicates(["basket", "item"])
    month = log[(log.time >= start) & (log.time < start + pd.Timedelta(days=30))]
    random = np.random.default_rng(0)
    cases = []
    for items in month.groupby("basket", sort=False).item.agg(list):
        if len(items) > 1:
            item = items.pop(-1 if held_out == "last" else random.integers(len(items)))
            cases.append((items, item))
    return cases


class CoOccurrence:
    """A baseline that scores an item by its co-occurrence with each item in the basket."""

    def __init__(self, past: pd.DataFrame) -> None:
        lines = past.drop_duplicates(["basket", "item"])
        self._items = pd.Index(lines.item.unique())
        baskets, _ = pd.factorize(lines.basket)
        ones = np.ones(len(lines), np.float32)
        self._matrix = sparse.csr_array((ones, (baskets, self._items.get_indexer(lines.item))))
        times = pd.to_datetime(lines.time)
        self._days = (times.max() - times).dt.days.groupby(baskets).min().to_numpy()

    def weights(self, half_life: float, size_power: float, alpha: float) -> np.ndarray:
        """Return item-to-item weights: conditional probability at `alpha` 0, and cosine at 0.5."""
        sizes = np.diff(self._matrix.indptr).astype(float)
        by_basket = np.exp2(-self._days / half_life) * sizes**-size_power
        by_basket = (by_basket / np.average(by_basket, weights=sizes)).astype(np.float32)
        counts = (self._matrix.T @ (self._matrix * by_basket[:, None])).toarray()
        totals = counts.diagonal() + 5
        return np.asarray(counts / totals[:, None] ** (1 - alpha) / totals**alpha)

    def hits(self, weights: np.ndarray, cases: Sequence[Case], fading: float) -> np.ndarray:
        """Return whether each case's held-out item is in the top 10.

        The n-th item from the end of the basket has the weight n ** -`fading`.
        """
        queries = np.zeros((len(cases), len(self._items) + 1), np.float32)  # -1 is a new item
        is_in_basket = np.zeros(queries.shape, bool)
        for row, (items, _) in enumerate(cases):
            columns = self._items.get_indexer(items)
            queries[row, columns] = np.arange(len(items), 0, -1.0) ** -fading
            is_in_basket[row, columns] = True
        scores = sparse.csr_array(queries[:, :-1]) @ weights
        scores[is_in_basket[:, :-1]] = -1
        wanted = self._items.get_indexer([item for _, item in cases])
        ranks = (scores >= scores[np.arange(len(cases)), wanted][:, None]).sum(axis=1)
        return np.asarray((ranks <= 10) & (wanted >= 0))


def _tuned(past: pd.DataFrame, data: Path) -> dict[tuple[str, bool], tuple[float, ...]]:
    """Return the best settings on the month after `past`, by (held out, may use `fading`)."""
    counts = CoOccurrence(past)
    cases = {name: cases_after(past, data, name) for name in HELD_OUT}
    tried: dict[tuple[str, bool], list[tuple[float, tuple[float, ...]]]] = {}
    for settings in product((30, 90, 365), (0, 0.5, 1), (0, 0.25, 0.5)):
        weights = counts.weights(*settings)
        for name, fading in product(HELD_OUT, (0, 1, 2, 8)):
            result = (counts.hits(weights, cases[name], fading).mean(), (*settings, fading))
            for may_fade in {True, bool(fading)}:
                tried.setdefault((name, may_fade), []).append(result)
    return {key: max(results)[1] for key, results in tried.items()}


def served_hits(ask: Callable[[list[str]], Recommendation], cases: Sequence[Case]) -> np.ndarray:
    return np.array([item in ask(items).ids for items, item in cases])


def _mean(values: np.ndarray) -> Json:
    return {"mean": float(values.mean()), "error": float(values.std() / len(values) ** 0.5)}


def baskets(bench: Bench) -> Json:
    """Compare the top-10 hit rate of `together` with other calls and tuned co-occurrence.

    When only the last item is sent, the basket's other items are in `exclude`.
    """
    folder, earlier = (
        next_protocols.prepare("retail-month", bench.data, bench.work, each)
        for each in (False, True)
    )
    past, earlier_past = (pd.read_csv(each / "past.csv", dtype=str) for each in (folder, earlier))
    model = LoadedModel(bench.folder(bench.train_once(next_job(folder)))).recommender
    job = next_job(folder, name="retail-no-baskets", model={"type": "linear"}, basket=None)
    by_users = LoadedModel(bench.folder(bench.train_once(job))).recommender
    ways: dict[str, Callable[[list[str]], Recommendation]] = {
        "together": lambda items: model.together(items, ItemQuery()),
        "together, last item": lambda items: model.together(items[-1:], ItemQuery(exclude=items)),
        "together, without `basket`": lambda items: by_users.together(items, ItemQuery()),
        "recommend": lambda items: model.recommend(
            UserQuery(history=items, exclude_seen=True), ItemQuery()
        ),
        "popular": lambda items: model.popular("7d", ItemQuery(exclude=items)),
    }
    settings = _tuned(earlier_past, bench.data)
    counts = CoOccurrence(past)
    figures: Json = {}
    for held_out in HELD_OUT:
        cases = cases_after(past, bench.data, held_out)
        hits = {name: served_hits(ask, cases) for name, ask in ways.items()}
        for name, may_fade in (("co-occurrence", False), ("co-occurrence, fading", True)):
            *of_weights, fading = settings[held_out, may_fade]
            hits[f"{name} {of_weights} {fading}"] = counts.hits(
                counts.weights(*of_weights), cases, fading
            )
        figures[held_out] = {"baskets": len(cases)} | {
            name: _mean(each) | {"behind": _mean(1.0 * hits["together"] - each)}
            for name, each in hits.items()
        }
    return figures

"""Sparse item scores for a batch of users.

The loops are in `kernels.py`. It is imported at first use, so that a command which only checks a
job does not load the compiler.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embeddings.bags import Bags, offsets_of
from recommender.models.protocols import TopItems

_LEAST_FACTOR = 1e-30  # smaller ones make denormal numbers, which are very slow
_NO_ITEMS = np.empty(0, np.int64)
_of_thread = threading.local()


def _marks(item_count: int) -> np.ndarray:
    """Return this thread's scratch array for the kernels."""
    if len(getattr(_of_thread, "marks", ())) <= item_count:
        _of_thread.marks = np.zeros(2 * item_count + 1, np.uint32)
    marks: np.ndarray = _of_thread.marks[: max(item_count, 1)]
    return marks


def _csr(bags: Bags) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.arange(len(bags) + 1) if bags.offsets is None else bags.offsets
    return np.ascontiguousarray(offsets, np.int64), np.ascontiguousarray(bags.ids, np.int64)


def _ranks(bits: np.ndarray) -> np.ndarray:
    """Map float32 bit patterns to int32 that sort like the floats. The map is its own inverse."""
    return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@dataclass(frozen=True)
class SparseScores:
    """One or more rows of sparse item scores per user.

    Every method's cost depends on the number of scored items, not on the size of the catalogue.
    """

    item_count: int
    offsets: np.ndarray
    """int64 [users + 1]"""
    items: np.ndarray
    """uint32: each user's distinct items, in no order."""
    scores: np.ndarray
    """float32 [rows, more than items]. The column after the last item's is zero."""

    @staticmethod
    def of_rows(
        item_count: int, entries: Bags, rows: Bags, queries: Sequence[np.ndarray] | np.ndarray
    ) -> SparseScores:
        """Return each user's weighted sums of some `rows`, which hold items and their weights.

        `entries` has a bag of row indexes per user. Each query has one factor per entry, and gives
        one row of scores.
        """
        from recommender.models import kernels

        assert rows.offsets is not None and rows.weights is not None
        bounds, numbers = _csr(entries)
        starts, stops = rows.offsets[numbers], rows.offsets[numbers + 1]
        targets, weights = rows.ids, rows.weights
        if weights.dtype != np.int8 or targets.dtype != np.uint16:
            targets = targets.view(np.uint32) if targets.itemsize == 4 else targets.astype("u4")
        if weights.dtype != np.int8:
            weights = weights.astype(np.float32, copy=False)
        factors = np.array(queries, np.float32, order="C")
        factors[abs(factors) < _LEAST_FACTOR] = 0
        assert factors.shape[1:] == numbers.shape and len(targets) == len(weights)

        cells = offsets_of(stops - starts)[bounds]
        room = int(np.minimum(cells[1:] - cells[:-1], item_count).sum()) + 1
        offsets = np.zeros(len(bounds), np.int64)
        items, sums = np.empty(room, np.uint32), np.empty((len(factors), room), np.float32)
        marks = _marks(item_count)
        kernels.sum_rows(
            bounds, starts, stops, targets, weights, factors, marks, offsets, items, sums
        )
        sums[:, offsets[-1]] = 0
        return SparseScores(item_count, offsets, items[: offsets[-1]], sums)

    @staticmethod
    def of_terms(
        item_count: int, items: Bags, terms: Sequence[np.ndarray] | np.ndarray
    ) -> SparseScores:
        """Return scores in which row r sums `terms[r]` over each item's occurrences in a bag."""
        places = np.arange(len(items.ids) + 1)
        rows = Bags(items.ids.astype(np.uint32), places, np.ones(len(items.ids), np.float32))
        return SparseScores.of_rows(item_count, items.with_ids(places[:-1]), rows, terms)

    @property
    def positions(self) -> Bags:
        return Bags(self.items.astype(np.int64), self.offsets)

    @cached_property
    def highest(self) -> np.ndarray:
        """The highest score of each row and user, [rows, users]. It is at least 1e-12."""
        scores = self.scores[:, : len(self.items) + 1]
        highest = np.maximum.reduceat(scores, self.offsets[:-1], axis=1)
        return np.asarray(np.maximum(highest * (self.offsets[1:] > self.offsets[:-1]), 1e-12))

    def at(self, positions: Bags) -> np.ndarray:
        """Return the scores, [rows, positions.ids], of a bag of positions per user."""
        from recommender.models import kernels

        assert len(positions) == len(self.offsets) - 1
        places = np.full(len(positions.ids), len(self.items))
        kernels.find(self.offsets, self.items, *_csr(positions), _marks(self.item_count), places)
        return self.scores.take(places, axis=1)

    def relative_at(self, positions: Bags) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of `at`, and those divided by the user's highest score in each row."""
        scores = self.at(positions)
        return scores, scores / self.highest.repeat(positions.lengths, axis=1)

    def best(
        self, counts: Sequence[int], excluded: Bags, allowed: np.ndarray | None, least: float = 0.0
    ) -> np.ndarray:
        """Return [users, sum of counts]: the top `counts[r]` positions of each row r, unordered.

        Only scores above `least` qualify. Unfilled places hold -1.
        """
        return self._best_keys(counts, excluded, allowed, least)[0]

    def top(
        self, k: int, excluded: Bags, allowed: np.ndarray | None, least: float = 0.0
    ) -> TopItems:
        """Return the first row's top k positions and scores, sorted. Earlier items win ties."""
        positions, keys = self._best_keys([k], excluded, allowed, least, in_order=True)
        scores = _ranks((keys >> 32).astype(np.int32)).view(np.float32)
        return positions, np.where(positions < 0, -np.inf, scores.astype(np.float64))

    def _best_keys(
        self,
        counts: Sequence[int],
        excluded: Bags,
        allowed: np.ndarray | None,
        least: float,
        in_order: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        from recommender.models import kernels

        assert len(excluded) == len(self.offsets) - 1 and len(counts) <= len(self.scores)
        columns = offsets_of(np.maximum(counts, 1))
        floor = int(_ranks(np.array(least, np.float32).view(np.int32))) << 32 | 0xFFFFFFFF
        keys = np.full((len(excluded), columns[-1]), floor)
        kernels.select(
            self.offsets,
            self.items,
            self.scores.view(np.int32),
            columns,
            *_csr(excluded),
            _NO_ITEMS if allowed is None else np.ascontiguousarray(allowed, np.int64),
            allowed is None,
            _marks(self.item_count),
            keys,
        )
        if in_order:
            keys = np.sort(keys, axis=1)[:, ::-1]
        return np.where(keys > floor, kernels.LAST_POSITION - (keys & 0xFFFFFFFF), -1), keys


def top_of_each(item_count: int, candidates: Bags, scores: np.ndarray, k: int) -> TopItems:
    """Return the top k of each user's distinct candidates. `scores` is [candidates.ids]."""
    offsets, items = _csr(candidates)
    row = np.append(scores, 0).astype(np.float32)[None]
    sparse = SparseScores(item_count, offsets, items.astype(np.uint32), row)
    return sparse.top(k, Bags.empty(len(candidates)), None, -np.inf)


def first_of_each(item_count: int, order: np.ndarray, count: int, excluded: Bags) -> np.ndarray:
    """Return [users, count]: the first positions of `order` not `excluded`, padded with -1."""
    from recommender.models import kernels

    tops = np.full((len(excluded), count), -1)
    kernels.first_not_excluded(order, *_csr(excluded), _marks(item_count), tops)
    return tops


def distinct_in_rows(positions: np.ndarray) -> Bags:
    """Return a sorted bag for each row of [users, n], without repeats and without -1."""
    ordered = np.sort(positions.astype(np.int32), axis=1)
    is_first = ordered >= 0
    is_first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return Bags(ordered[is_first].astype(np.int64), offsets_of(is_first.sum(axis=1)))

"""Each item's interaction counts: over all time, and with exponential decay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from recommender.log.item_array import ItemArray

_LEAST_SCALE = 0.5
_TRACE = 1e-12


def decays(half_lives: Sequence[float], seconds: np.ndarray | float) -> np.ndarray:
    """Return [1 + half-lives, seconds]: the factors 2^(-seconds / half-life), after a row of 1."""
    return np.asarray(np.exp2(-seconds / np.array([np.inf, *half_lives])[:, None]))


@dataclass(frozen=True)
class DecayedCounts:
    """Exponentially decayed counts at one time. Counts of stored and live events can be added."""

    half_lives: Sequence[float]
    """In seconds."""
    rows: np.ndarray
    """[1 + half-lives, items]. The first row does not decay."""

    @staticmethod
    def zeros(half_lives: Sequence[float], item_count: int = 0) -> "DecayedCounts":
        return DecayedCounts(half_lives, np.zeros((1 + len(half_lives), item_count)))

    @property
    def item_count(self) -> int:
        return int(self.rows.shape[1])

    def aged(self, seconds: float) -> "DecayedCounts":
        return replace(self, rows=self.rows * decays(self.half_lives, seconds))

    def with_events(
        self, items: np.ndarray, ages: np.ndarray, weights: np.ndarray
    ) -> "DecayedCounts":
        """Return the counts plus these events.

        `weights` is [events], or [1 + half-lives, events] to weight each row of counts differently.
        """
        terms = weights * decays(self.half_lives, ages)
        rows = np.array([np.bincount(items, row, self.item_count) for row in terms], float)
        return self + replace(self, rows=rows)

    def __add__(self, other: "DecayedCounts") -> "DecayedCounts":
        """Return the sum. The two may have different item counts, because a catalogue grows."""
        fewer, more = sorted((self.rows, other.rows), key=lambda rows: rows.shape[1])
        rows = more.astype(np.float64)
        rows[:, : fewer.shape[1]] += fewer
        return replace(self, rows=rows)


@dataclass(frozen=True)
class RunningCounts:
    """Decayed counts for which adding a batch of events costs the same at any catalogue size.

    They use forward decay (Cormode and others, 2009): the passing of time only changes one scale
    per row, and an event's weight is divided by that scale when it is added. All states share
    `_sums`, which is changed in place, so an earlier state may come to include later events. Those
    have at most twice their weight there, because the sums are copied and rescaled as soon as a
    scale has halved.
    """

    half_lives: Sequence[float]
    item_count: int
    _sums: np.ndarray
    """[1 + half-lives, at least item_count]"""
    _totals: np.ndarray
    _scales: np.ndarray
    """`_totals` and `_scales` are both [1 + half-lives]."""

    @staticmethod
    def zeros(half_lives: Sequence[float]) -> "RunningCounts":
        rows = 1 + len(half_lives)
        return RunningCounts(half_lives, 0, np.zeros((rows, 0)), np.zeros(rows), np.ones(rows))

    def row(self, number: int) -> ItemArray:
        sums = ItemArray.of(self._sums[number, : self.item_count], self._totals[number])
        return ItemArray.computed(partial(np.multiply, self._scales[number]), sums)

    @property
    def whole(self) -> DecayedCounts:
        rows = self._sums[:, : self.item_count] * self._scales[:, None]
        return DecayedCounts(self.half_lives, rows)

    def aged(self, seconds: float) -> "RunningCounts":
        scales = self._scales * decays(self.half_lives, seconds)[:, 0]
        if scales.min() > _LEAST_SCALE:
            return replace(self, _scales=scales)
        sums, totals = self._sums * scales[:, None], self._totals * scales
        return replace(self, _sums=sums, _totals=totals, _scales=np.ones(len(scales)))

    def with_events(
        self, items: np.ndarray, ages: np.ndarray, weights: np.ndarray, item_count: int
    ) -> "RunningCounts":
        """Return the counts plus these events. A negative weight cancels an earlier event.

        A count that ends up within 1e-12 of zero is set to zero, to remove rounding error.
        """
        sums, scales = with_room(self._sums, item_count), self._scales[:, None]
        terms = weights * decays(self.half_lives, ages) / scales
        touched, places = np.unique(items, return_inverse=True)
        changed = sums[:, touched] + [np.bincount(places, row, len(touched)) for row in terms]
        sums[:, touched] = np.where(abs(changed * scales) < _TRACE, 0, changed)
        totals = self._totals + terms.sum(axis=1)
        return replace(self, item_count=item_count, _sums=sums, _totals=totals)


def with_room(values: np.ndarray, item_count: int, filler: float = 0.0) -> np.ndarray:
    """Return `values`, padded with spare capacity if its last axis is shorter than `item_count`."""
    missing = item_count - values.shape[-1]
    if missing <= 0:
        return values
    widths = [(0, 0)] * (values.ndim - 1) + [(0, missing + item_count // 16)]
    return np.pad(values, widths, constant_values=filler)

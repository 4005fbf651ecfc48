"""How much each item has been had: of all time, and lately."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class DecayedCounts:
    """Exponentially decayed counts as of one moment. Those of stored and live events add up."""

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

    def decays(self, seconds: np.ndarray | float) -> np.ndarray:
        """Return [1 + half-lives, seconds]: what is left of an event after so long."""
        return np.asarray(np.exp2(-seconds / np.array([np.inf, *self.half_lives])[:, None]))

    def aged(self, seconds: float) -> "DecayedCounts":
        return replace(self, rows=self.rows * self.decays(seconds))

    def with_events(
        self, items: np.ndarray, ages: np.ndarray, weights: np.ndarray, item_count: int = 0
    ) -> "DecayedCounts":
        """`weights` is [events], or has a row for each row of counts."""
        terms = weights * self.decays(ages)
        size = max(item_count, self.item_count)
        return self + replace(
            self, rows=np.array([np.bincount(items, row, size) for row in terms], float)
        )

    def __add__(self, other: "DecayedCounts") -> "DecayedCounts":
        """Either may have more items, as a catalogue grows."""
        fewer, more = sorted((self.rows, other.rows), key=lambda rows: rows.shape[1])
        rows = more.astype(np.float64)
        rows[:, : fewer.shape[1]] += fewer
        return replace(self, rows=rows)

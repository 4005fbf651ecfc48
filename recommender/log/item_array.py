"""A number for each item of a catalogue, worked out only where it is read if there are many.

Live events change every decayed count ten times a second, and a list reads a few hundred of them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

FEW_ITEMS = 30_000  # so many are quicker to work out at once

Index = np.ndarray | slice


class ItemArray:
    """It is read as a one-dimensional array is, by positions."""

    def __init__(
        self, size: int, at: Callable[[Index], np.ndarray], total: Callable[[], float]
    ) -> None:
        self._size = size
        self._at = at
        self._total = total

    @staticmethod
    def of(values: np.ndarray, total: float | None = None) -> ItemArray:
        """`total` spares a pass over the values."""
        of_values = values.sum if total is None else partial(float, total)
        return ItemArray(len(values), values.__getitem__, of_values)

    @staticmethod
    def computed(function: Callable[..., np.ndarray], *inputs: ItemArray) -> ItemArray:
        """Return an elementwise function of some arrays of one size.

        In a large catalogue its `total` is the function of theirs, which is right if it is linear.
        """
        if len(inputs[0]) <= FEW_ITEMS:
            return ItemArray.of(function(*(each.whole for each in inputs)))
        return ItemArray(
            len(inputs[0]),
            lambda index: function(*(each[index] for each in inputs)),
            lambda: float(function(*(np.float64(each.total) for each in inputs))),
        )

    def padded(self, size: int, filler: float = 0.0) -> ItemArray:
        """Return it for a catalogue that has grown."""
        if size == self._size:
            return self

        def at(index: Index) -> np.ndarray:
            if isinstance(index, slice):
                return np.pad(self.whole, (0, size - self._size), constant_values=filler)[index]
            return np.where(index < self._size, self[np.minimum(index, self._size - 1)], filler)

        return ItemArray(size, at, lambda: self.total)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Index) -> np.ndarray:
        return self._at(index)

    @cached_property
    def whole(self) -> np.ndarray:
        return self._at(slice(None))

    @cached_property
    def total(self) -> float:
        return float(self._total())

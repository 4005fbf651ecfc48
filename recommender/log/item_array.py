"""An array with one number per catalogue item, which is computed lazily in a large catalogue.

Live events change every decayed count ten times a second, but a list reads only a few hundred.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

FEW_ITEMS = 30_000  # up to this size, computing the whole array at once is faster

Index = np.ndarray | slice


class ItemArray:
    """A one-dimensional array, indexed by catalogue position, that may compute values lazily."""

    def __init__(
        self, size: int, at: Callable[[Index], np.ndarray], total: Callable[[], float]
    ) -> None:
        self._size = size
        self._at = at
        self._total = total

    @staticmethod
    def of(values: np.ndarray, total: float | None = None) -> ItemArray:
        """Wrap an existing array. Pass its sum as `total`, if known, to save a pass over it."""
        of_values = values.sum if total is None else partial(float, total)
        return ItemArray(len(values), values.__getitem__, of_values)

    @staticmethod
    def computed(function: Callable[..., np.ndarray], *inputs: ItemArray) -> ItemArray:
        """Return `function` applied elementwise to arrays of equal size.

        Above `FEW_ITEMS` items, the result's `total` is `function` of the inputs' totals, which is
        correct only if the function is linear.
        """
        if len(inputs[0]) <= FEW_ITEMS:
            return ItemArray.of(function(*(each.whole for each in inputs)))
        return ItemArray(
            len(inputs[0]),
            lambda index: function(*(each[index] for each in inputs)),
            lambda: float(function(*(np.float64(each.total) for each in inputs))),
        )

    def padded(self, size: int, filler: float = 0.0) -> ItemArray:
        """Return the array padded with `filler` to `size` items, for a catalogue that has grown."""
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

"""Which rows to keep, and the fallback row that stands for the others."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.compress.quantize import distances
from embeddings.tensorfile import chunks


@dataclass(frozen=True)
class FullTable:
    """A trained table, mapped from disk. Row 0 is the fallback; the rest go by falling count."""

    name: str
    keys: np.ndarray  # int64 [rows]
    counts: np.ndarray  # int64 [rows]; the fallback's is how often it is expected to be read
    weights: np.ndarray  # fp32 [rows, dim]
    hessian: np.ndarray  # [dim, dim]: a change e to one row costs count * e'He / 2 in mean loss

    @property
    def rows(self) -> int:
        return len(self.keys)

    @property
    def dim(self) -> int:
        return int(self.weights.shape[1])


class RowPruner:
    """Keeps `kept` ids of a table: the most frequent, or those worth most under its Hessian."""

    def __init__(self, table: FullTable, kept: int, by_hessian: bool, scratch: Path) -> None:
        self.table, self.kept = table, kept
        self.fallback = np.array(table.weights[0])
        self._worth: np.ndarray | None = None
        self._bar = self._ties = 0
        if kept >= table.rows - 1:
            return
        self._refit()
        if by_hessian and kept:
            # In a file, so that memory does not grow with the table.
            with tempfile.TemporaryFile(dir=scratch) as file:
                self._worth = np.memmap(file, np.int32, "w+", shape=table.rows)
            # Worth depends on the fallback, and the fallback on what is pruned.
            for _ in range(2):
                self._rank(self._worth)
                self._refit()

    def masks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """For each chunk of the table, which of its rows stay. Row 0 is never among them."""
        ties = self._ties
        for part in chunks(self.table.rows, self.table.dim):
            if self._worth is None:
                rows = np.arange(part.start, part.stop)
                yield part, (rows > 0) & (rows <= self.kept)
                continue
            stays = self._worth[part] > self._bar
            tied = np.flatnonzero(self._worth[part] == self._bar)[:ties]
            stays[tied] = True
            ties -= len(tied)
            yield part, stays

    def _refit(self) -> None:
        """The count-weighted mean minimises the Hessian distance to the rows it replaces."""
        total, weight = np.zeros(self.table.dim), 0.0
        for part, stays in self.masks():
            counts = np.where(stays, 0, self.table.counts[part]).astype(np.float64)
            total += counts @ self.table.weights[part]
            weight += counts.sum()
        if weight:
            self.fallback = (total / weight).astype(np.float32)

    def _rank(self, worth: np.ndarray) -> None:
        table = self.table
        for part in chunks(table.rows, table.dim):
            distance = distances(table.weights[part] - self.fallback, table.hessian)
            # The bits of floats that are not negative sort as the floats do.
            worth[part] = np.abs(distance * table.counts[part]).astype(np.float32).view(np.int32)
        worth[0] = -1
        self._bar, self._ties = _kth_largest(worth[1:], self.kept)


def _kth_largest(values: np.ndarray, k: int) -> tuple[int, int]:
    """Its value, and how many equal to it are in the top k. A radix select, in two passes."""
    prefix = 0
    for shift in (16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for part in chunks(len(values), 8):
            shifted = values[part] >> shift
            counts += np.bincount(shifted[shifted >> 16 == prefix] & 0xFFFF, minlength=1 << 16)
        from_top = counts[::-1].cumsum()
        place = int(from_top.searchsorted(k))
        digit = 0xFFFF - place
        k -= int(from_top[place] - counts[digit])
        prefix = prefix << 16 | digit
    return prefix, k

"""Chooses which rows to keep, and fits the fallback row that replaces the pruned ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.compress.quantize import distances
from embeddings.tensorfile import chunks, scratch_array

_DIGIT_BITS = 16
_MAX_DIGIT = (1 << _DIGIT_BITS) - 1


@dataclass(frozen=True)
class FullTable:
    """A trained table, mapped from disk. After fallback row 0, frequent ids come first."""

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
    """Chooses `kept` ids of a table to keep, and fits the fallback row to the pruned ones.

    It keeps the most frequent ids or, with `by_hessian`, the most salient (Optimal Brain Damage).
    A row's saliency is count * e'He, where e [dim] is its difference from the fallback row: it is
    proportional to the loss that pruning the row would add.
    """

    def __init__(self, table: FullTable, kept: int, by_hessian: bool, scratch: Path) -> None:
        self.table = table
        self.kept = kept
        self.fallback = np.array(table.weights[0])
        self._saliency: np.ndarray | None = None  # [rows], the bits of fp32 values as int32
        self._threshold = 0  # the saliency of the last row that is kept
        self._kept_ties = 0  # how many rows with exactly that saliency are kept
        if kept >= table.rows - 1:
            return
        self._refit_fallback()
        if by_hessian and kept:
            self._saliency = scratch_array(scratch, np.int32, table.rows)
            # Saliency depends on the fallback, and the fallback on what is pruned.
            for _ in range(2):
                self._rank_rows(self._saliency)
                self._refit_fallback()

    def masks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each chunk of the table with a mask of its kept rows. Row 0 is never marked."""
        ties_left = self._kept_ties
        for chunk in chunks(self.table.rows, self.table.dim):
            if self._saliency is None:
                rows = np.arange(chunk.start, chunk.stop)
                is_kept = (rows > 0) & (rows <= self.kept)
            else:
                is_kept = self._saliency[chunk] > self._threshold
                tied = np.flatnonzero(self._saliency[chunk] == self._threshold)[:ties_left]
                is_kept[tied] = True
                ties_left -= len(tied)
            yield chunk, is_kept

    def _refit_fallback(self) -> None:
        """Set the fallback row to the count-weighted mean of itself and the pruned rows.

        That mean minimises the Hessian distance to the rows that it replaces.
        """
        weighted_sum = np.zeros(self.table.dim)
        total_count = 0.0
        for chunk, is_kept in self.masks():
            counts = np.where(is_kept, 0, self.table.counts[chunk]).astype(np.float64)
            weighted_sum += counts @ self.table.weights[chunk]
            total_count += counts.sum()
        if total_count:
            self.fallback = (weighted_sum / total_count).astype(np.float32)

    def _rank_rows(self, saliency: np.ndarray) -> None:
        """Fill `saliency`, and set the threshold that keeps `kept` rows."""
        table = self.table
        for chunk in chunks(table.rows, table.dim):
            distance = distances(table.weights[chunk] - self.fallback, table.hessian)
            values = np.abs(distance * table.counts[chunk]).astype(np.float32)
            # The bit patterns of non-negative floats sort in the same order as the floats.
            saliency[chunk] = values.view(np.int32)
        saliency[0] = -1  # below any threshold: the fallback row does not count as kept
        self._threshold, self._kept_ties = _kth_largest(saliency[1:], self.kept)


def _kth_largest(values: np.ndarray, k: int) -> tuple[int, int]:
    """Return the k-th largest of non-negative int32 [n], and how many of the top k equal it.

    Radix select, in constant memory: one histogram finds the high digit, and a second the low.
    """
    prefix = 0  # the digits that are known so far
    for shift in (_DIGIT_BITS, 0):
        histogram = np.zeros(_MAX_DIGIT + 1, np.int64)
        for chunk in chunks(len(values), 8):
            shifted = values[chunk] >> shift
            has_prefix = (shifted >> _DIGIT_BITS) == prefix
            histogram += np.bincount(shifted[has_prefix] & _MAX_DIGIT, minlength=len(histogram))
        counts_from_top = histogram[::-1].cumsum()
        steps_from_top = int(counts_from_top.searchsorted(k))
        digit = _MAX_DIGIT - steps_from_top
        larger_count = int(counts_from_top[steps_from_top] - histogram[digit])
        k -= larger_count
        prefix = (prefix << _DIGIT_BITS) | digit
    return prefix, k

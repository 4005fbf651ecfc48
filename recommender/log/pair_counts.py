"""Decayed counts of (key, item) pairs, such as an item and the item that followed it.

Like the live events, they form a log-structured merge tree of immutable runs. A count is the sum
over the runs, so a negative weight cancels an earlier positive one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import is_among, narrowed
from recommender.log.histories import starts_run

_SIZE_RATIO = 8
_FADED = 1e-5  # a count below this is dropped when runs are merged


@dataclass(frozen=True)
class _Run:
    """A CSR matrix with a row for each of the sorted `keys`. Its values are `weights * scale`."""

    keys: np.ndarray
    offsets: np.ndarray
    items: np.ndarray
    weights: np.ndarray
    scale: float = 1.0

    @staticmethod
    def of_sorted(keys: np.ndarray, items: np.ndarray, weights: np.ndarray) -> _Run:
        starts = np.flatnonzero(starts_run(keys))
        offsets = np.append(starts, len(keys))
        return _Run(keys[starts], offsets, items.astype(np.int32), weights.astype(np.float32))

    @staticmethod
    def summed(keys: np.ndarray, items: np.ndarray, weights: np.ndarray) -> _Run:
        distinct, rows = None, keys.astype(np.int64)
        if (rows >> 31).any():  # the keys are hashes, too large to pack with an item
            distinct, rows = np.unique(keys, return_inverse=True)
        cells = rows << 32 | items
        order = np.argsort(cells)
        starts = np.flatnonzero(starts_run(cells[order]))
        sums = np.add.reduceat(weights[order], starts, dtype=float)
        cells, sums = cells[order[starts[abs(sums) > _FADED]]], sums[abs(sums) > _FADED]
        keys = cells >> 32 if distinct is None else distinct[cells >> 32]
        return _Run.of_sorted(keys, cells & 0xFFFFFFFF, sums)

    @staticmethod
    def merged(runs: Sequence[_Run]) -> _Run:
        return _Run.summed(*map(np.concatenate, zip(*(run.pairs for run in runs), strict=True)))

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.keys.repeat(np.diff(self.offsets)), self.items, self.weights * self.scale


@dataclass(frozen=True)
class PairCounts:
    """Pair counts as of one point in time. Items are catalogue positions, and keys any int64."""

    half_life: float
    runs: tuple[_Run, ...] = ()
    """The runs, largest first. No run is empty."""

    @property
    def bytes(self) -> int:
        return sum(16 * len(run.keys) + 8 * len(run.items) for run in self.runs)

    def with_pairs(self, keys: np.ndarray, items: np.ndarray, weights: np.ndarray) -> PairCounts:
        """Return the counts with these pairs added. The weights must already be decayed to now."""
        return self._with_run(_Run.summed(keys, items, weights)) if len(keys) else self

    def _with_run(self, run: _Run) -> PairCounts:
        runs, merged = list(self.runs), [run]
        while runs and len(runs[-1].items) < _SIZE_RATIO * sum(len(each.items) for each in merged):
            merged.insert(0, runs.pop())
        runs.append(_Run.merged(merged) if merged[1:] else run)
        return replace(self, runs=tuple(each for each in runs if len(each.items)))

    def aged(self, seconds: float) -> PairCounts:
        decay = 2.0 ** (-seconds / self.half_life)
        return replace(self, runs=tuple(replace(run, scale=run.scale * decay) for run in self.runs))

    def __add__(self, other: PairCounts) -> PairCounts:
        """Return the sum, which shares the runs of both."""
        return replace(self, runs=self.runs + other.runs)

    def absorbing(self, other: PairCounts) -> PairCounts:
        return reduce(PairCounts._with_run, other.runs, self)

    def thinned(self, most: int) -> PairCounts:
        """Return the counts merged into one run, in which each key keeps its `most` largest."""
        if not self.runs:
            return self
        run = _Run.merged(self.runs) if self.runs[1:] else self.runs[0]
        keys, items, weights = run.pairs
        rows = Bags(items, run.offsets)
        # Positive floats sort in the same order as their bit patterns read as integers.
        rising = np.argsort(rows.owners << 32 | weights.clip(0).view(np.int32))
        kept = np.sort(rising[rows.steps_back < most])
        run = _Run.of_sorted(keys[kept], items[kept], weights[kept])
        return PairCounts(self.half_life)._with_run(run)

    def strongest(self, count: int) -> PairCounts:
        """Return at most the `count` largest counts. Call `thinned` first."""
        if not self.runs or len(self.runs[0].items) <= count:
            return self
        keys, items, weights = self.runs[0].pairs
        # Without timestamps many counts are equal. Drop all those that tie at the cutoff.
        is_kept = weights > np.partition(weights, -count - 1)[-count - 1]
        run = _Run.of_sorted(keys[is_kept], items[is_kept], weights[is_kept])
        return PairCounts(self.half_life)._with_run(run)

    def has(self, keys: np.ndarray) -> np.ndarray:
        """Return bool [keys]: whether each key has any count."""
        return np.any(
            [np.zeros(len(keys), bool), *(is_among(keys, run.keys) for run in self.runs)], 0
        )

    def rows(self, keys: np.ndarray) -> Bags:
        """Return a weighted bag of items for each key.

        An item may occur once per run. Its count is the sum of those weights.
        """
        items, weights, lengths = [np.empty(0, np.int32)], [np.empty(0, np.float32)], []
        for run in self.runs:
            starts = run.offsets[run.keys.searchsorted(keys)]
            lengths.append(run.offsets[run.keys.searchsorted(keys, "right")] - starts)
            cells = Bags.ranges(starts, lengths[-1]).ids
            items.append(run.items[cells])
            weights.append(run.weights[cells] * np.float32(run.scale))
        by_run = np.array(lengths, np.int64).reshape(len(self.runs), len(keys))
        order: np.ndarray | slice = slice(None)
        if len(self.runs) > 1:  # reorder the terms from grouped by run to grouped by key
            starts = offsets_of(by_run.ravel())[:-1].reshape(by_run.shape)
            order = Bags.ranges(starts.T.ravel(), by_run.T.ravel()).ids
        offsets = offsets_of(by_run.sum(axis=0))
        return Bags(np.concatenate(items)[order], offsets, np.concatenate(weights)[order])

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        """Return the tensors to store, with `name` as their prefix. Call `thinned` first."""
        if not self.runs:
            return {}
        (run,) = self.runs
        arrays = {"keys": run.keys, "offsets": run.offsets, "items": run.items}
        arrays = {key: narrowed(array) for key, array in arrays.items()} | {"weights": run.weights}
        return {f"{name}/{key}": array for key, array in arrays.items()}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray], name: str, half_life: float) -> PairCounts:
        if f"{name}/keys" not in tensors:
            return PairCounts(half_life)
        keys, offsets = (tensors[f"{name}/{each}"].astype(np.int64) for each in ("keys", "offsets"))
        run = _Run(keys, offsets, tensors[f"{name}/items"], tensors[f"{name}/weights"])
        return PairCounts(half_life, (run,))

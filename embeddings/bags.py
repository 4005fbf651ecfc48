"""A batch of bags of ids: the input of every lookup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the CSR offsets, int64 [n + 1], for n lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, slots=True)
class Bags:
    """Lists of ids in CSR layout: bag i is `ids[offsets[i]:offsets[i + 1]]`.

    Without offsets, every bag holds one id. `weights`, if given, has one value for each id.
    """

    ids: np.ndarray
    offsets: np.ndarray | None = None
    weights: np.ndarray | None = None

    @staticmethod
    def of(bags: Sequence[Sequence[int]]) -> Bags:
        offsets = offsets_of(np.fromiter(map(len, bags), np.int64, len(bags)))
        return Bags(np.fromiter(chain.from_iterable(bags), np.int64, offsets[-1]), offsets)

    @staticmethod
    def of_arrays(bags: Sequence[np.ndarray]) -> Bags:
        return Bags(np.concatenate(bags), offsets_of(np.fromiter(map(len, bags), np.int64)))

    @staticmethod
    def empty(count: int) -> Bags:
        return Bags(np.empty(0, np.int64), np.zeros(count + 1, np.int64))

    @staticmethod
    def one(ids: np.ndarray) -> Bags:
        return Bags(ids, np.array([0, len(ids)]))

    @staticmethod
    def ranges(starts: np.ndarray, lengths: np.ndarray) -> Bags:
        """Return bags in which bag i holds `lengths[i]` consecutive integers from `starts[i]`."""
        offsets = offsets_of(lengths)
        return Bags(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), offsets)

    @staticmethod
    def concat(parts: Sequence[Bags]) -> Bags:
        ids = np.concatenate([part.ids for part in parts])
        offsets = weights = None
        if any(part.offsets is not None for part in parts):
            offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        if any(part.weights is not None for part in parts):
            weights = np.concatenate([part.weights_or_ones for part in parts])
        return Bags(ids, offsets, weights)

    def __len__(self) -> int:
        return len(self.ids) if self.offsets is None else len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        if self.offsets is None:
            return np.ones(len(self.ids), np.int64)
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.ids), np.float32) if self.weights is None else self.weights

    @property
    def owners(self) -> np.ndarray:
        """The index of the bag that each id is in, [ids]."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def steps_back(self) -> np.ndarray:
        """The number of ids that follow each id in its bag, [ids]."""
        lengths = self.lengths
        return np.repeat(lengths.cumsum() - 1, lengths) - np.arange(len(self.ids))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` [ids] within each bag, [bags]."""
        lengths = self.lengths
        starts = lengths.cumsum() - lengths
        return np.add.reduceat(np.append(values, values.dtype.type(0)), starts) * (lengths > 0)

    def owners_of(self, entries: np.ndarray) -> np.ndarray:
        """Return `owners[entries]` without a pass over all ids."""
        return entries if self.offsets is None else self.offsets.searchsorted(entries, "right") - 1

    def with_ids(self, ids: np.ndarray) -> Bags:
        return Bags(ids, self.offsets, self.weights)

    def places(self, index: np.ndarray) -> Bags:
        """Return bags that hold the positions in `ids` of the bags at `index`."""
        if self.offsets is None:
            return Bags(index)
        starts = self.offsets[index]
        return Bags.ranges(starts, self.offsets[index + 1] - starts)

    def take(self, index: np.ndarray) -> Bags:
        """Return the bags at `index`, in that order."""
        places = self.places(index)
        weights = None if self.weights is None else self.weights[places.ids]
        return Bags(self.ids.take(places.ids), places.offsets, weights)

    def with_bags(self, index: np.ndarray, new: Bags) -> Bags:
        """Return a copy in which the bags at `index` are replaced by those of `new`.

        Indexes past the end append bags, and must leave no gap.
        """
        taken = np.arange(len(self) + (index >= len(self)).sum())
        taken[index] = len(self) + np.arange(len(new))
        return Bags.concat([self, new]).take(taken)

    def slice(self, start: int, stop: int) -> Bags:
        """Return the bags from `start` up to `stop`. Both may lie past the end."""
        stop = min(stop, len(self))
        start = min(start, stop)
        offsets = None
        id_start = start
        id_stop = stop
        if self.offsets is not None:
            id_start = self.offsets[start]
            id_stop = self.offsets[stop]
            offsets = self.offsets[start : stop + 1] - id_start
        weights = None if self.weights is None else self.weights[id_start:id_stop]
        return Bags(self.ids[id_start:id_stop], offsets, weights)

    def last(self, count: int) -> Bags:
        """Return the bags with only their last `count` ids."""
        if self.offsets is None or len(self.ids) <= count:
            return self
        return self.where(self.steps_back < count)

    def ids_of(self, bag: int) -> np.ndarray:
        if self.offsets is None:
            return self.ids[bag : bag + 1]
        return self.ids[self.offsets[bag] : self.offsets[bag + 1]]

    def where(self, keep: np.ndarray) -> Bags:
        """Return the bags with only the ids at which `keep` is true."""
        offsets = offsets_of(np.bincount(self.owners[keep], minlength=len(self)))
        return Bags(self.ids[keep], offsets, None if self.weights is None else self.weights[keep])

    def each_with(self, ids: np.ndarray) -> Bags:
        """Return the bags with `ids` appended to each. Appending drops any weights."""
        if not len(ids):
            return self
        return self.joined(Bags(np.tile(ids, len(self)), np.arange(len(self) + 1) * len(ids)))

    def joined(self, other: Bags) -> Bags:
        """Append each bag of `other` to the matching bag. Weights are kept if both have them."""
        ends = np.repeat(self.lengths.cumsum(), other.lengths)
        all_ids = np.insert(self.ids, ends, other.ids) if len(self.ids) else other.ids
        weights = None
        if self.weights is not None and other.weights is not None:
            weights = np.insert(self.weights, ends, other.weights)
        return Bags(all_ids, offsets_of(self.lengths + other.lengths), weights)

    def or_else(self, filler: int) -> Bags:
        """Return the bags with the id `filler` added to each empty one."""
        lengths = self.lengths
        if self.offsets is None or lengths.all():
            return self
        empty_starts = self.offsets[:-1][lengths == 0]
        weights = None if self.weights is None else np.insert(self.weights, empty_starts, 1)
        ids = np.insert(self.ids, empty_starts, filler)
        return Bags(ids, offsets_of(np.maximum(lengths, 1)), weights)

    def any(self, flags: np.ndarray) -> np.ndarray:
        """Return whether each bag has an id at which `flags` is true."""
        if self.offsets is None:
            return flags
        return np.bincount(self.owners[flags], minlength=len(self)) > 0

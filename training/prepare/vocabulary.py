"""Decides which ids get table rows. `recommender/store/vocabulary.py` reads the result.

Whatever is as long as a table lies in a mapped file, and is worked on in chunks.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from embeddings.keys import MISSING_KEY, KeyIndex, is_among
from embeddings.tensorfile import TensorFile, chunks, scratch_array
from recommender.config.job import FeatureOptions
from recommender.store.vocabulary import Vocabulary
from training.prepare.key_counts import Counted, KeyCounts

_PLACE_BITS = 31  # a table's rows are numbered in int32
_MOST_COUNTED = (1 << 32) - 1  # so that a count fits into one int64 beside a place


def write_vocabulary(
    path: Path,
    counts: KeyCounts,
    options: Mapping[str, FeatureOptions],
    parent: Vocabulary | None,
    scratch: Path,
) -> dict[str, KeyIndex]:
    """A parent's ids all keep a row, and its counts are added in.

    Returns, by table as `options` is, an index from key to row. It lies in `scratch`.
    """
    tables = {
        name: _TableIds(name, counts, each, parent, scratch) for name, each in options.items()
    }
    path.parent.mkdir(exist_ok=True)
    file = TensorFile.create(
        path,
        {
            f"{kind}/{name}": (np.int64, (table.rows,))
            for name, table in tables.items()
            for kind in ("keys", "counts")
        },
    )
    index_file = TensorFile.create(
        scratch / "rows-by-key.safetensors",
        {
            f"{kind}/{name}": (dtype, (table.candidates,))
            for name, table in tables.items()
            for kind, dtype in (("keys", np.int64), ("rows", np.int32))
        },
    )
    indexes = {}
    for name, table in tables.items():
        rising_keys = index_file[f"keys/{name}"]
        rows = index_file[f"rows/{name}"]
        table.fill(file[f"keys/{name}"], file[f"counts/{name}"], rising_keys, rows)
        indexes[name] = KeyIndex.of_rising(rising_keys, rows)
    return indexes


class _TableIds:
    """One table's candidates for a row: the parent's ids, and those that reach `min_count`."""

    def __init__(
        self,
        name: str,
        counts: KeyCounts,
        options: FeatureOptions,
        parent: Vocabulary | None,
        scratch: Path,
    ) -> None:
        self._name = name
        self._counts = counts
        self._min_count = options.min_count
        self._parent = parent
        self._scratch = scratch
        inherited_count = 0
        for keys, parent_counts in self._parent_ids():
            counts.add(name, keys, parent_counts)
            inherited_count += len(keys)

        inherited = self._inherited_keys()
        self.candidates = 0
        self._reads = 0
        for keys, totals in counts.totals(name):
            self.candidates += int(self._is_candidate(keys, totals, inherited).sum())
            self._reads += int(totals.sum())
        self._room = self.candidates - inherited_count
        """How many new ids get a row."""
        if options.max_rows is not None:
            self._room = min(self._room, max(0, options.max_rows - inherited_count))
        self.rows = 1 + inherited_count + self._room

    def fill(
        self, keys: np.ndarray, counts: np.ndarray, rising_keys: np.ndarray, rows: np.ndarray
    ) -> None:
        """The first two are [rows]. The others are [candidates], and a row of -1 is none."""
        inherited = self._inherited_keys()
        totals = self._list_candidates(rising_keys, inherited)
        rows[:] = -1
        next_row = 1
        room = self._room
        fallback_count = self._reads
        for places in _by_falling_count(totals, self._scratch):
            is_new = ~is_among(rising_keys[places], inherited)
            places = places[~is_new | (is_new.cumsum() <= room)]
            room -= int(is_new.sum())
            filled = slice(next_row, next_row + len(places))
            keys[filled] = rising_keys[places]
            counts[filled] = totals[places]
            rows[places] = np.arange(filled.start, filled.stop)
            next_row = filled.stop
            # Good-Turing: unseen ids will come about as often as ids that were seen once did.
            fallback_count += int((counts[filled] == 1).sum() - counts[filled].sum())
        keys[0] = MISSING_KEY
        counts[0] = fallback_count

    def _list_candidates(self, rising_keys: np.ndarray, inherited: np.ndarray) -> np.ndarray:
        """Returns their counts."""
        listed_totals = scratch_array(self._scratch, np.int64, self.candidates)
        start = 0
        for keys, totals in self._counts.totals(self._name):
            is_candidate = self._is_candidate(keys, totals, inherited)
            stop = start + int(is_candidate.sum())
            rising_keys[start:stop] = keys[is_candidate]
            listed_totals[start:stop] = totals[is_candidate]
            start = stop
        return listed_totals

    def _is_candidate(
        self, keys: np.ndarray, totals: np.ndarray, inherited: np.ndarray
    ) -> np.ndarray:
        has_claim = (totals >= self._min_count) | is_among(keys, inherited)
        return np.asarray(has_claim & (keys != MISSING_KEY))

    def _parent_ids(self) -> Iterator[Counted]:
        if self._parent:
            counts = self._parent.counts(self._name)
            for chunk in chunks(len(counts), 8):
                keys = self._parent.keys(self._name, chunk)
                yield keys[keys != MISSING_KEY], counts[chunk][keys != MISSING_KEY]

    def _inherited_keys(self) -> np.ndarray:
        """Rising. Made anew for each use, since a mapping holds a file open."""
        if self._parent is None:
            return np.empty(0, np.int64)
        keys = scratch_array(self._scratch, np.int64, len(self._parent.counts(self._name)))
        for chunk in chunks(len(keys), 8):
            keys[chunk] = self._parent.keys(self._name, chunk)
        keys.sort()
        return keys


def _by_falling_count(totals: np.ndarray, scratch: Path) -> Iterator[np.ndarray]:
    """A stable argsort, in chunks. NumPy's own would make its result in memory."""
    packed = scratch_array(scratch, np.int64, len(totals))
    for chunk in chunks(len(totals), 8):
        packed[chunk] = -totals[chunk].clip(max=_MOST_COUNTED) << _PLACE_BITS
        packed[chunk] |= np.arange(chunk.start, chunk.stop)
    packed.sort()
    for chunk in chunks(len(totals), 8):
        yield packed[chunk] & ((1 << _PLACE_BITS) - 1)


def write_parent_rows(
    path: Path, new: Vocabulary, indexes: Mapping[str, KeyIndex], old: Vocabulary
) -> None:
    """For a warm start: each row's place in the parent's table, or -1. `indexes` are `new`'s."""
    file = TensorFile.create(path, {name: (np.int64, new.counts(name).shape) for name in indexes})
    for table, index in indexes.items():
        parent_rows = file[table]
        parent_rows[1:] = -1
        for chunk in chunks(len(old.counts(table)), 8):
            rows = index.find(old.keys(table, chunk))
            parent_rows[rows[rows > 0]] = chunk.start + np.flatnonzero(rows > 0)

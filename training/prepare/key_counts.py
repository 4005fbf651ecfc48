"""How often each id of each table has been seen, in memory that does not grow with the ids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.keys import id_key
from recommender.data.rows import EncodedRows, no_numbers
from training.prepare.external_sort import RunWriter, SortedRuns

KEYS_IN_MEMORY = 1 << 18  # of one table. Twice as many may wait to be added up.
Counted = tuple[np.ndarray, np.ndarray]  # int64 keys, and their counts


@dataclass(frozen=True)
class _CountedRows(EncodedRows):
    """A run on disk."""

    key: np.ndarray
    count: np.ndarray


class KeyCounts:
    """Adds counts up in memory, and spills those of a large table as sorted runs.

    All passes over a log share `folder`, and each has its own `name`. A pass that is run again
    writes the same files again, so nothing counts twice.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._parts: dict[str, list[Counted]] = {}
        self._spills = 0

    def add(self, table: str, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Without `counts`, each mention of a key counts once."""
        if counts is None:
            keys, counts = np.unique(keys, return_counts=True)
        parts = self._parts.setdefault(table, [])
        parts.append((keys, counts))
        if sum(len(part_keys) for part_keys, _ in parts) > 2 * KEYS_IN_MEMORY:
            keys, counts = self._summed(table)
            if len(keys) > KEYS_IN_MEMORY:
                self._spill(table)

    def absorb(self, other: KeyCounts) -> None:
        """What the other has spilled is in the folder already."""
        for table in other._parts:
            self.add(table, *other._summed(table))

    def totals(self, table: str) -> Iterator[Counted]:
        """Each key once and rising, some at a time."""
        if not self._runs_folder(table).exists():
            yield self._summed(table)
            return
        self._spill(table)
        for rows in SortedRuns(self._runs_folder(table), _CountedRows).merged():
            yield _sum_neighbours(rows.key, rows.count)

    def _summed(self, table: str) -> Counted:
        """What is in memory."""
        parts = self._parts.get(table, [])
        keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in parts)])
        counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in parts)])
        order = np.argsort(keys, kind="stable")  # quick on parts that are sorted
        summed = _sum_neighbours(keys[order], counts[order])
        self._parts[table] = [summed]
        return summed

    def _spill(self, table: str) -> None:
        keys, counts = self._summed(table)
        with RunWriter(self._runs_folder(table), f"{self._name}-{self._spills}") as writer:
            writer.add(_CountedRows(len(keys), {}, no_numbers(len(keys)), keys, counts), keys)
        self._spills += 1
        self._parts[table] = []

    def _runs_folder(self, table: str) -> Path:
        """By a hash, as a table has the name of a user's column."""
        return self._folder / str(id_key(table.encode().hex()))


def _sum_neighbours(keys: np.ndarray, counts: np.ndarray) -> Counted:
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
    return keys[starts], np.add.reduceat(counts, starts)

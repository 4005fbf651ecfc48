"""The ids of a log's users, as text and in order, by an external merge sort.

Unlike keys, ids are not spread evenly. So the merge takes its cuts from a sample of every run.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from recommender.store.side_tables import KEY_COLUMN

IDS_IN_MEMORY = 1 << 18  # twice as many may wait to have their repeats taken out
_SAMPLES_A_PIECE = 64
_ID = "id"
_SCHEMA = pa.schema({_ID: pa.string(), KEY_COLUMN: pa.int64()})


class UserIds:
    """All passes over a log share `folder`, and each has its own `name`. See `KeyCounts`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._parts = [_SCHEMA.empty_table()]
        self._spills = 0

    def add(self, users: pa.Table) -> None:
        """Its columns are the ids and their keys."""
        self._parts.append(users.rename_columns(_SCHEMA.names).cast(_SCHEMA))
        if sum(map(len, self._parts)) > 2 * IDS_IN_MEMORY:
            self._parts = [_distinct(self._parts)]
            if len(self._parts[0]) > IDS_IN_MEMORY:
                self._spill()

    def absorb(self, other: UserIds) -> None:
        self.add(pa.concat_tables(other._parts))

    def write(self, path: Path, column: str) -> None:
        """As Parquet, each id once."""
        self._spill()
        schema = _SCHEMA.set(0, pa.field(column, pa.string()))
        with pq.ParquetWriter(path, schema) as writer:
            for users in self._merged():
                writer.write_table(users.rename_columns(schema.names))

    def _spill(self) -> None:
        users = _distinct(self._parts).sort_by(_ID).combine_chunks()
        self._folder.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(self._folder / f"{self._name}-{self._spills}.arrow", _SCHEMA) as file:
            file.write_table(users)
        self._spills += 1
        self._parts = [_SCHEMA.empty_table()]

    def _merged(self) -> Iterator[pa.Table]:
        runs = list(map(_mapped, self._folder.glob("*.arrow")))
        step = max(1, IDS_IN_MEMORY // _SAMPLES_A_PIECE)
        samples = sorted(id for run in runs for id in run[_ID][::step].to_pylist())
        cuts = samples[_SAMPLES_A_PIECE::_SAMPLES_A_PIECE]
        # Python orders text by code point, and Arrow by UTF-8 bytes. The two agree.
        spans_by_run = [
            pairwise([0, *(bisect_left(run[_ID], cut, key=str) for cut in cuts), len(run)])
            for run in runs
        ]
        for spans in zip(*spans_by_run, strict=True):
            parts = [run[start:stop] for run, (start, stop) in zip(runs, spans, strict=True)]
            yield _distinct(parts).sort_by(_ID)


def _mapped(path: Path) -> pa.Table:
    """The mapping outlives the open file, of which there may be too many."""
    with pa.memory_map(str(path)) as source:
        return pa.ipc.open_file(source).read_all()


def _distinct(parts: list[pa.Table]) -> pa.Table:
    groups = pa.concat_tables(parts).group_by(_SCHEMA.names, use_threads=False)
    return groups.aggregate([])

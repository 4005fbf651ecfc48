"""Reads each side table fully into memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, canonical_id
from recommender.config.events import TimeColumn
from recommender.config.job import Join
from recommender.data.frame import Frame, is_blank
from recommender.data.values import TimeReader, time_zone
from recommender.errors import InputError, quoted
from recommender.features.schema import SideInfo
from recommender.log.histories import last_of_each
from recommender.store.side_tables import KEY_COLUMN, UPDATED, SideTable
from recommender.tasks import Tasks
from training.ingest.recorded_events import LogSource
from training.read.chunk import BadRow, Chunk
from training.read.source import FileSource
from training.read.times import time_formats

ID_COLUMN = "\x00id"
"""Each row's id as the file writes it. KEY_COLUMN holds its int64 key."""
IN_FILE = "\x00in file"
"""A column that is true for rows from this job's files, and null for inherited or live rows."""


def read_side(
    join: Join, field: str, sources: list[FileSource], columns: list[str], timezone: str
) -> tuple[SideTable, list[Chunk], list[BadRow]]:
    """Return the table, the chunks that it came from, and the rows that could not be read.

    `timezone` is the job's time zone. It applies to `join.updated` unless that sets its own.
    """
    _, side_key = join.keys
    dated = [(chunk, source.file.modified) for source in sources for chunk in source.chunks()]
    chunks = [chunk for chunk, _ in dated]
    read_time = _time_reader(join.updated, chunks, timezone) if join.updated else None
    tables = []
    bad_rows = []
    for chunk, modified in dated:
        frame = Frame.of(chunk.table, [side_key, join.updated.column if join.updated else ""])
        keys = frame.keys(side_key)
        updated = np.full(frame.size, modified)
        if join.updated and read_time:  # no row is newer than its file
            updated = np.fmin(updated, frame.numbers(join.updated.column, read_time))
        keyless = np.flatnonzero(keys == MISSING_KEY).tolist()
        problems = frame.problems | dict.fromkeys(keyless, (side_key, "the key is missing"))
        bad_rows += chunk.bad_rows(problems)
        own_columns = {
            ID_COLUMN: chunk.table[side_key],
            KEY_COLUMN: keys,
            UPDATED: updated,
            IN_FILE: np.ones(frame.size, bool),
        }
        tables.append(pa.table(_columns_or_nulls(chunk.table, columns) | own_columns))
    if not sum(map(len, tables)):
        message = bad_rows[0].message if bad_rows else f"{sources[0].file.name} has no rows."
        raise InputError(message, field)
    table = _deduplicated(pa.concat_tables(tables), join, chunks, field)
    return SideTable(table), chunks, bad_rows


def _time_reader(updated: TimeColumn, chunks: list[Chunk], timezone: str) -> Callable[[Any], float]:
    form = updated.format or time_formats(chunks, [updated.column]).get(updated.column)
    if "timezone" in updated.model_fields_set:
        timezone = updated.timezone
    return TimeReader(form, time_zone(timezone))


def is_in_file(side: SideTable) -> np.ndarray:
    """Return bool [rows]: whether each row of a joined table is from this job's own files."""
    return np.asarray(side.table[IN_FILE].is_valid())


def last_values(tasks: Tasks, log: Sequence[LogSource], info: SideInfo) -> SideTable:
    """Build a side table from the log: each key's last row with a value in `info.columns[0]`."""
    return SideTable(_last_of_each_key(tasks.map("last values", partial(_last_in, info), log)))


def _last_in(info: SideInfo, source: LogSource) -> pa.Table:
    no_rows = dict.fromkeys(info.columns, pa.array([], pa.string()))
    pieces = [pa.table(no_rows | {KEY_COLUMN: np.empty(0, np.int64)})]
    for chunk in source.chunks():
        frame = Frame.of(chunk.table, [info.key, info.columns[0]])
        keys = np.broadcast_to(frame.keys(info.key), frame.size)
        column = frame.column(info.columns[0])
        is_missing = np.fromiter(map(is_blank, column.values), bool)[column.positions(frame.size)]
        rows = pa.table(_columns_or_nulls(chunk.table, info.columns) | {KEY_COLUMN: keys})
        pieces.append(rows.filter(~is_missing & (keys != MISSING_KEY)))
        if sum(map(len, pieces[1:])) > len(pieces[0]):  # memory then grows with keys, not rows
            pieces = [_last_of_each_key(pieces)]
    return _last_of_each_key(pieces)


def _last_of_each_key(pieces: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(pieces)
    return table.take(last_of_each(table[KEY_COLUMN].to_numpy()))


def _columns_or_nulls(table: pa.Table, names: list[str]) -> dict[str, pa.ChunkedArray | pa.Array]:
    present = table.column_names
    nulls = pa.nulls(len(table), pa.string())
    return {name: table[name] if name in present else nulls for name in names}


def _deduplicated(table: pa.Table, join: Join, chunks: list[Chunk], field: str) -> pa.Table:
    """Return one row per key, sorted by key. Rows without a key are dropped."""
    keys = table[KEY_COLUMN].to_numpy()
    order = np.arange(len(keys))
    if join.duplicates == "last":
        order = order[::-1]  # np.unique keeps the first
    distinct, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    is_key = distinct != MISSING_KEY
    repeated = distinct[is_key & (counts > 1)]
    if len(repeated) and join.duplicates == "error":
        first = np.flatnonzero(np.isin(keys, repeated))[0]
        second = np.flatnonzero(keys == keys[first])[1]
        places = [chunk.place(line) for chunk in chunks for line in chunk.lines]
        repeated_id = canonical_id(table[ID_COLUMN][first].as_py())
        raise InputError(
            f"the key {quoted(repeated_id)} is in both {places[first]} and {places[second]}. "
            "Set `duplicates: first` or `duplicates: last` to keep one.",
            field,
        )
    return table.take(order[firsts[is_key]])


def upsert(new: pa.Table, old: pa.Table) -> pa.Table:
    """Return the rows of `new`, plus the rows of `old` whose keys are not in `new`."""
    old = old.filter(~np.isin(old[KEY_COLUMN].to_numpy(), new[KEY_COLUMN].to_numpy()))
    old = old.select([name for name in old.column_names if name != IN_FILE])
    both = pa.concat_tables([new, old], promote_options="default")
    return both.select(new.column_names)

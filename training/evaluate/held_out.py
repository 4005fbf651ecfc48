"""Reads a version's held-out rows."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import KeyIndex, is_among, mix
from recommender.data.frame import Frame, fold
from recommender.features.schema import Schema
from recommender.log.identity import EventKeys
from recommender.store import layout
from recommender.store.version_data import VersionData


def held_out_tables(held_out: Path) -> Iterator[pa.Table]:
    for path in sorted(held_out.iterdir()):
        yield from file_tables(path)


def file_tables(path: Path) -> Iterator[pa.Table]:
    for batch in pq.ParquetFile(path).iter_batches(1 << 16, use_threads=False):
        yield pa.Table.from_batches([batch])


def model_frame(table: pa.Table, schema: Schema) -> Frame:
    """Return the table as a `Frame`, with its columns renamed to the model's spellings."""
    names = [schema.spellings.get(fold(name), name) for name in table.column_names]
    return Frame.of(table.rename_columns(names))


def row_hashes(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Return uint64 [rows], equal for rows that have the same text in these columns."""
    frame = Frame.of(table, columns)
    hashes = np.zeros(frame.size, np.uint64)
    for name in columns:
        hashes = mix(hashes + frame.keys(name).view(np.uint64))
    return hashes


def held_out_hashes(version: Path, parts: Iterable[str], columns: Sequence[str]) -> np.ndarray:
    """Return the `row_hashes` of the rows that a version has held out in these parts."""
    folders = [version / layout.held_out(part) for part in parts]
    tables = (table for folder in folders if folder.exists() for table in held_out_tables(folder))
    return np.concatenate([np.empty(0, np.uint64), *(row_hashes(each, columns) for each in tables)])


def rows_of_entries(
    held_out: Path, data: VersionData, entries: np.ndarray
) -> tuple[np.ndarray, pa.Table]:
    """Find the held-out row behind each of the given history entries.

    Return bool [entries], true where there is such a row, and a table with the first such row of
    each of those entries.
    """
    schema, histories = data.schema, data.log.stored
    user, item, clock = str(schema.user), str(schema.item), str(schema.events.order_column)
    is_timed = schema.events.has_clock and schema.events.keeps_repeats and clock in schema.columns
    wanted = EventKeys(
        histories.users[histories.offsets.searchsorted(entries, "right") - 1],
        data.log.items.keys[histories.items[entries]],
        histories.times[entries] if is_timed and histories.times is not None else None,
    )
    pairs = np.sort(wanted._replace(times=None).hashes())
    tables, hashes = [], []
    for table in held_out_tables(held_out):
        frame = Frame.of(table, [user, item])
        table = table.filter(
            is_among(EventKeys(frame.keys(user), frame.keys(item)).hashes(), pairs)
        )
        frame = Frame.of(table, [user, item, clock])
        times = frame.numbers(clock, schema.time_reader(clock)) if is_timed else None
        tables.append(table)
        hashes.append(EventKeys(frame.keys(user), frame.keys(item), times).hashes())
    rows = KeyIndex.of_rising(*np.unique(np.concatenate(hashes), return_index=True)).find(
        wanted.hashes()
    )
    return rows >= 0, pa.concat_tables(tables).take(rows[rows >= 0])

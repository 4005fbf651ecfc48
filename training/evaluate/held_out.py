"""Reads a version's held-out rows."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import mix
from recommender.data.frame import Frame, fold
from recommender.features.schema import Schema
from recommender.store import layout


def held_out_tables(held_out: Path) -> Iterator[pa.Table]:
    for path in sorted(held_out.iterdir()):
        yield from file_tables(path)


def file_tables(path: Path) -> Iterator[pa.Table]:
    for batch in pq.ParquetFile(path).iter_batches(1 << 16, use_threads=False):
        yield pa.Table.from_batches([batch])


def model_frame(table: pa.Table, schema: Schema) -> Frame:
    """Under the model's own spellings of the columns."""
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

"""Reads a version's held-out rows."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from recommender.data.frame import Frame, fold
from recommender.features.schema import Schema


def held_out_tables(held_out: Path) -> Iterator[pa.Table]:
    for path in sorted(held_out.iterdir()):
        for batch in pq.ParquetFile(path).iter_batches(1 << 16, use_threads=False):
            yield pa.Table.from_batches([batch])


def model_frame(table: pa.Table, schema: Schema) -> Frame:
    """Under the model's own spellings of the columns."""
    names = [schema.spellings.get(fold(name), name) for name in table.column_names]
    return Frame.of(table.rename_columns(names))

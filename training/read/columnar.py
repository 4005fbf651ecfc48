"""Reads Parquet, Feather and Arrow stream files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import BinaryIO, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from training.read.arrow_text import typed_or_text
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk
from training.read.compression import first_bytes
from training.read.datafile import DataFile

_ROWS_AT_ONCE = 1 << 18
_PARQUET = b"PAR1"
_FEATHER = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"


def is_columnar(file: DataFile) -> bool:
    return first_bytes(file).startswith((_PARQUET, _FEATHER, _ARROW_STREAM))


class ColumnarReader:
    """Reads typed batches, without the index columns that pandas adds."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._group_rows: list[int] = []
        """For Parquet, the size of each row group."""
        self._groups: range | None = None
        """The row groups to read, if this reader is one piece of the file."""
        with self._opened() as (schema, _):
            names = schema.names
        self._places = [
            place for place, name in enumerate(names) if not name.startswith("__index_level_")
        ]
        self.columns = [names[place] for place in self._places]
        require_few_columns(file.name, len(self.columns))

    @property
    def rows(self) -> int | None:
        """The number of rows, or None if the file does not store it."""
        groups = self._groups or range(len(self._group_rows))
        return sum(self._group_rows[group] for group in groups) or None

    def pieces(self, count: int) -> list[Self]:
        """Return up to `count` readers, each for a range of consecutive row groups."""
        groups = len(self._group_rows)
        count = min(count, groups)
        pieces = [copy(self) for _ in range(count)]
        for number, piece in enumerate(pieces):
            piece._groups = range(groups * number // count, groups * (number + 1) // count)
        return pieces or [self]

    def chunks(self) -> Iterator[Chunk]:
        row = 1 + sum(self._group_rows[: self._groups.start if self._groups else 0])
        with self._opened() as (schema, batches):
            step = _batch_rows(schema)
            for batch in batches:
                for start in range(0, len(batch), step):
                    rows = batch.slice(start, step)
                    arrays = [typed_or_text(rows.column(place)) for place in self._places]
                    numbers = np.arange(row, row + len(rows))
                    yield Chunk(
                        pa.table(arrays, self.columns), self._file.name, numbers, unit="row"
                    )
                    row += len(rows)

    @contextmanager
    def _opened(self) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        magic = first_bytes(self._file)
        try:
            with self._file.open() as stream:
                if magic.startswith(_PARQUET):
                    yield self._parquet_batches(stream)
                else:
                    yield _arrow_batches(stream, is_feather=magic.startswith(_FEATHER))
        except (OSError, UnicodeError, pa.ArrowException):
            raise self._file.damaged() from None

    def _parquet_batches(self, stream: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        # In nanoseconds, Spark's INT96 times would wrap around after the year 2262.
        parquet = pq.ParquetFile(
            stream, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit="us"
        )
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        self._group_rows = [group.num_rows for group in groups]
        schema = parquet.schema_arrow
        batches = parquet.iter_batches(_batch_rows(schema), self._groups, use_threads=False)
        # INT96 times are in UTC, though the file does not say so.
        instants = {column.path for column in parquet.schema if column.physical_type == "INT96"}
        if instants:
            in_utc = pa.timestamp("us", "UTC")
            schema = pa.schema(
                [each.with_type(in_utc) if each.name in instants else each for each in schema]
            )
            batches = (batch.cast(schema) for batch in batches)
        return schema, batches


def _batch_rows(schema: pa.Schema) -> int:
    return min(_ROWS_AT_ONCE, rows_a_chunk(len(schema)))


def _arrow_batches(
    stream: BinaryIO, is_feather: bool
) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_feather:
        reader = pa.ipc.open_file(stream, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(stream, options=options)
    return reader.schema, map(_validated, batches)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate a batch. Arrow trusts an IPC file's offsets, and a bad one can crash the process."""
    batch.validate(full=True)
    return batch

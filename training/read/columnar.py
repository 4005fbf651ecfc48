"""Parquet, and Arrow's own files: Feather and the stream format."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from training.read.arrow_text import as_text
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk
from training.read.compression import first_bytes
from training.read.datafile import DataFile

_ROWS_AT_ONCE = 1 << 17
_PARQUET = b"PAR1"
_FEATHER = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"


def is_columnar(file: DataFile) -> bool:
    return first_bytes(file).startswith((_PARQUET, _FEATHER, _ARROW_STREAM))


class ColumnarReader:
    """Reads typed batches as text, without the index columns that pandas adds."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        with self._opened() as (schema, _):
            names = schema.names
        self._places = [
            place for place, name in enumerate(names) if not name.startswith("__index_level_")
        ]
        self.columns = [names[place] for place in self._places]
        require_few_columns(file.name, len(self.columns))

    def chunks(self) -> Iterator[Chunk]:
        row = 1
        with self._opened() as (schema, batches):
            step = _batch_rows(schema)
            for batch in batches:
                for start in range(0, len(batch), step):
                    rows = batch.slice(start, step)
                    texts = [as_text(rows.column(place)) for place in self._places]
                    numbers = np.arange(row, row + len(rows))
                    yield Chunk(pa.table(texts, self.columns), self._file.name, numbers, unit="row")
                    row += len(rows)

    @contextmanager
    def _opened(self) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        magic = first_bytes(self._file)
        try:
            with self._file.open() as stream:
                if magic.startswith(_PARQUET):
                    yield _parquet_batches(stream)
                else:
                    yield _arrow_batches(stream, is_feather=magic.startswith(_FEATHER))
        except (OSError, UnicodeError, pa.ArrowException):
            raise self._file.damaged() from None


def _batch_rows(schema: pa.Schema) -> int:
    return min(_ROWS_AT_ONCE, rows_a_chunk(len(schema)))


def _parquet_batches(stream: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
    schema = parquet.schema_arrow
    return schema, parquet.iter_batches(_batch_rows(schema), use_threads=False)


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
    """Arrow trusts these files' offsets, and a damaged one would crash the process."""
    batch.validate(full=True)
    return batch

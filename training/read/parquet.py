"""Parquet. Typed columns become the text that a CSV of them would hold."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.errors import InputError
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk
from training.read.datafile import DataFile

_ROWS_AT_ONCE = 1 << 17


def as_text(array: pa.Array) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return as_text(array.dictionary).take(array.indices)
    if pa.types.is_floating(kind):
        return _float_text(array)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _list_text(array)
    try:
        return array.cast(pa.string())
    except pa.ArrowException:
        return pa.array([_other_text(value) for value in array.to_pylist()], pa.string())


def _float_text(array: pa.Array) -> pa.Array:
    """Arrow would write a large whole number, which may be an id, with an exponent."""
    values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = (np.abs(values) < 2**63) & (values == np.floor(values))
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(pa.array(whole), integers, array.cast(pa.string()))
    return pc.if_else(pa.array(np.isnan(values)), None, text)


def _list_text(array: pa.Array) -> pa.Array:
    """JSON arrays, so that a member may hold any separator."""
    members = as_text(array.flatten())
    for mark in ("\\", '"'):
        members = pc.replace_substring(members, mark, f"\\{mark}")
    members = pc.binary_join_element_wise('"', members, '"', "").fill_null("null")
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    lists = pa.ListArray.from_arrays(pa.array([0, *lengths.cumsum()], pa.int32()), members)
    text = pc.binary_join_element_wise("[", pc.binary_join(lists, ","), "]", "")
    return pc.if_else(array.is_null(), None, text)


def _other_text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return None if value is None else str(value)


class ParquetReader:
    """Reads a Parquet file in batches, without the index columns that pandas adds."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        try:
            with file.open() as handle:
                names = pq.read_schema(handle).names
        except (OSError, pa.ArrowException):
            raise self._damaged() from None
        self.columns = [name for name in names if not name.startswith("__index_level_")]
        require_few_columns(file.name, len(self.columns))

    def chunks(self) -> Iterator[Chunk]:
        row = 1
        batch_rows = min(_ROWS_AT_ONCE, rows_a_chunk(len(self.columns)))
        try:
            with self._file.open() as handle:
                parquet = pq.ParquetFile(handle, pre_buffer=False, buffer_size=1 << 20)
                for batch in parquet.iter_batches(batch_rows, use_threads=False):
                    self._file.confirm(handle)
                    table = pa.table({name: as_text(batch[name]) for name in self.columns})
                    numbers = np.arange(row, row + len(batch))
                    yield Chunk(table, self._file.name, numbers, unit="row")
                    row += len(batch)
        except (OSError, pa.ArrowException):
            raise self._damaged() from None

    def _damaged(self) -> InputError:
        return InputError(f"Cannot read {self._file.name}: it is damaged or cut short.")

"""Converts typed Arrow columns to the text that their CSV export would hold."""

import json
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BINARY_TYPES = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
    pa.types.is_binary_view,
)
_CONTROL_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"


def typed_or_text(array: pa.Array) -> pa.Array:
    """Keep numbers and timestamps as they are, and write any other type as text."""
    kind = array.type
    is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
    return array if is_number or pa.types.is_timestamp(kind) else as_text(array)


def table_as_text(table: pa.Table) -> pa.Table:
    if all(kind == pa.string() for kind in table.schema.types):
        return table
    return pa.table(list(map(as_text, table.columns)), table.column_names)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column as one array. Arrow's `combine_chunks` would copy even a single chunk."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_text(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    array = one_array(array)
    kind = array.type
    if pa.types.is_dictionary(kind):
        return as_text(array.dictionary).take(array.indices)
    if pa.types.is_floating(kind):
        return _float_text(array)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _list_text(array)
    if pa.types.is_decimal(kind):
        return _decimal_text(array)
    if any(is_kind(kind) for is_kind in _BINARY_TYPES):
        return _binary_text(array)
    if kind != pa.uuid():  # a cast would give its sixteen bytes
        with suppress(pa.ArrowException):
            return array.cast(pa.string())
    return pa.array([_other_text(value) for value in array.to_pylist()], pa.string())


def _decimal_text(array: pa.Array) -> pa.Array:
    """Format decimals without an exponent. Arrow uses one for small values, and `0E-18` for 0."""
    text = array.cast(pa.string())
    has_exponent = pc.match_substring(text, "E").fill_null(False)
    plain = [
        format(value, "f") if value else "0" for value in array.filter(has_exponent).to_pylist()
    ]
    return pc.replace_with_mask(text, has_exponent, pa.array(plain, pa.string()))


def _binary_text(array: pa.Array) -> pa.Array:
    """Format each value as text if it is printable UTF-8 and as hex if not, independently."""
    with suppress(pa.ArrowException):
        text = array.cast(pa.string())
        if not pc.any(pc.match_substring_regex(text, _CONTROL_CHARACTER)).as_py():
            return text
    return pa.array([_bytes_text(value) for value in array.to_pylist()], pa.string())


def _bytes_text(value: bytes | None) -> str | None:
    if value is None:
        return None
    with suppress(UnicodeDecodeError):
        text = value.decode()
        if not re.search(_CONTROL_CHARACTER, text):
            return text
    return value.hex()


def _float_text(array: pa.Array) -> pa.Array:
    """Format floats. Whole numbers may be ids, so they get no exponent, unlike in Arrow."""
    values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = (np.abs(values) < 2**63) & (values == np.floor(values))
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(pa.array(whole), integers, array.cast(pa.string()))
    return pc.if_else(pa.array(np.isnan(values)), None, text)


def _list_text(array: pa.Array) -> pa.Array:
    """Format lists as JSON arrays, so that a member may contain any separator."""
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
        return _bytes_text(value)
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return None if value is None else str(value)

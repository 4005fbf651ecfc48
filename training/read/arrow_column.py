"""A file's column, whose plain ids, numbers and times Arrow parses without Python objects."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from embeddings.keys import MISSING_KEY, canonical_id
from recommender.data.frame import Column, Frame
from recommender.data.values import (
    EPOCH_MOMENTS,
    ISO_MOMENTS,
    TimeReader,
    parse_finite,
    parse_number,
)
from training.read.arrow_text import as_text, one_array

_EPOCH_FORMS = {
    "epoch": (1, 1000),
    EPOCH_MOMENTS: (1, 1000),
    "epoch_seconds": (1,),
    "epoch_milliseconds": (1000,),
}
_USUAL_SECONDS = (1e8, 1e11)  # epoch seconds; `parse_time` has no special case in this range


class ArrowColumn(Column):
    """A `Column` backed by Arrow. Results equal those for the text of the column's CSV export."""

    def __init__(self, array: pa.Array | pa.ChunkedArray) -> None:
        self.array = one_array(array)

    @staticmethod
    def in_frame(frame: Frame, name: str) -> "ArrowColumn":
        """Return a frame's column as an ArrowColumn, converting it if a side table supplied it."""
        column = frame.column(name)
        if not isinstance(column, ArrowColumn):
            positions = column.positions(frame.size)
            column = ArrowColumn(pa.array(column.values, pa.string()).take(positions))
            frame.set(name, column)
        return column

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.array.dictionary_encode(null_encoding="encode")

    @cached_property
    def texts(self) -> pa.Array:
        """The distinct values, as text."""
        return as_text(self._encoded.dictionary)

    @cached_property
    def values(self) -> list[str | None]:  # type: ignore[override]
        return list(self.texts.to_numpy(zero_copy_only=False).tolist())

    @cached_property
    def index(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self._encoded.indices)

    @cached_property
    def ids(self) -> pa.Array:
        """The `canonical_id` of each distinct value."""
        if pa.types.is_integer(self.array.type):
            return self.texts
        return canonical_ids(self.texts)

    def keys(self) -> np.ndarray:
        return self._keys

    @cached_property
    def _keys(self) -> np.ndarray:
        encoded = self.ids.fill_null("").cast(pa.binary()).to_numpy(zero_copy_only=False)
        keys = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded))
        return np.where(self.ids.is_null(), MISSING_KEY, keys.view(np.int64))

    def read_at_once(self, read: Callable[[Any], float]) -> np.ndarray | None:
        if isinstance(read, TimeReader):
            return self._times(read)
        numbers = self._numbers if read in (parse_number, parse_finite) else None
        if read is parse_finite and numbers is not None and not (np.abs(numbers) < 1e30).all():
            return None
        return numbers

    @cached_property
    def _numbers(self) -> np.ndarray | None:
        if pa.types.is_timestamp(self.array.type):
            return None
        return self._cast(pa.float64())

    def _times(self, read: TimeReader) -> np.ndarray | None:
        kind = self.array.type
        candidates = []
        if pa.types.is_timestamp(kind) and (kind.tz or read.zone is UTC):
            candidates = [_seconds(self._cast(pa.timestamp("us")))]
        elif pa.types.is_string(kind) and read.form == ISO_MOMENTS:
            moments = self._cast(pa.timestamp("us", "UTC"))
            if moments is None and read.zone is UTC:
                moments = self._cast(pa.timestamp("us"))
            candidates = [_seconds(moments)]
        elif read.form in _EPOCH_FORMS and self._numbers is not None:
            candidates = [self._numbers / units for units in _EPOCH_FORMS[read.form]]
        least, most = _USUAL_SECONDS
        for seconds in candidates:
            if seconds is not None and not ((seconds < least) | (seconds >= most)).any():
                return seconds
        return None

    def _cast(self, kind: pa.DataType) -> np.ndarray | None:
        """Return the column cast to `kind`, or None if a non-blank value cannot be cast."""
        array = self.array
        with suppress(pa.ArrowException):
            if pa.types.is_string(array.type):
                array = pc.if_else(pc.equal(array, ""), None, array)
                array[:100].cast(kind)  # a cast is slow to fail on many values
            return np.asarray(array.cast(kind, safe=False).to_numpy(zero_copy_only=False))
        return None


def _seconds(moments: np.ndarray | None) -> np.ndarray | None:
    if moments is None:
        return None
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "s"))


def canonical_ids(texts: pa.Array) -> pa.Array:
    """Return `canonical_id` of each text. ASCII without a space or a dot is already canonical."""
    is_plain = pc.match_substring_regex(texts, r"^[!-\-/-~]+$").fill_null(True)
    others = texts.filter(pc.invert(is_plain)).to_pylist()
    if not others:
        return texts
    ids = pa.array(map(canonical_id, others), pa.string())
    return pc.replace_with_mask(texts, pc.invert(is_plain), ids)


def frame_of(table: pa.Table) -> Frame:
    columns = zip(table.column_names, table.columns, strict=True)
    return Frame(len(table), {name: ArrowColumn(array) for name, array in columns})

"""Raw values by column. Files and requests are both converted to this form before encoding."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from embeddings.keys import MISSING_KEY, id_key, keys_of, to_nfc
from recommender.errors import quoted

if TYPE_CHECKING:
    import pyarrow as pa

Value = TypeVar("Value")


def fold(name: str) -> str:
    """Normalise a column name, so that names that differ only in case or spacing are equal."""
    return re.sub(r"\s+", "_", to_nfc(name).strip().casefold())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def distinct_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the distinct pairs in two index arrays, each [rows].

    Return their left index [pairs], their right index [pairs], and the pair of each row [rows].
    """
    width = int(right.max(initial=0)) + 1
    pairs, pair_of_row = np.unique(left.astype(np.int64) * width + right, return_inverse=True)
    return pairs // width, pairs % width, pair_of_row


class Column:
    """A dictionary-encoded column: row i is `values[index[i]]`, so work is done once per value.

    Without an index, the values are the rows. A column of one row applies to every row.
    """

    def __init__(self, values: Sequence[Any], index: np.ndarray | None = None) -> None:
        self.values = values
        self.index = index

    @staticmethod
    def of(array: pa.Array | pa.ChunkedArray) -> Column:
        if hasattr(array, "combine_chunks"):
            array = array.combine_chunks()
        encoded = array.dictionary_encode(null_encoding="encode")
        values = encoded.dictionary.to_numpy(zero_copy_only=False).tolist()
        return Column(values, encoded.indices.to_numpy())

    def __len__(self) -> int:
        return len(self.values if self.index is None else self.index)

    def keys(self) -> np.ndarray:
        """Return the id key of each of `values`."""
        return keys_of(self.values)

    def read_at_once(self, read: Callable[[Any], float]) -> np.ndarray | None:
        """Return `read` of every row if a vectorised path exists, and otherwise None."""
        return None

    def positions(self, size: int) -> np.ndarray:
        """Return the index into `values` of each row, [size]."""
        index = np.arange(len(self.values)) if self.index is None else self.index
        return index if len(index) == size else np.repeat(index, size)

    def spread(self, per_value: np.ndarray) -> np.ndarray:
        """Expand an array from [values, ...] to [rows, ...]. A one-row column is not broadcast."""
        return per_value if self.index is None else per_value.take(self.index, 0)

    def take(self, rows: np.ndarray | None) -> Column:
        """Return a column of these rows, or of all rows if `rows` is None."""
        if rows is None:
            return self
        return Column(self.values, rows if self.index is None else self.index[rows])

    def is_all_text(self) -> bool:
        """Return whether every value is non-blank text, without a Python call per value."""
        try:
            return all(map(str.strip, self.values))
        except TypeError:
            return False

    def or_else(self, other: Column, size: int) -> Column:
        """Return this column with its blanks filled from `other`, like SQL's COALESCE."""
        blank = self.spread(np.fromiter(map(is_blank, self.values), bool, len(self.values)))
        if not blank.any():
            return self
        if blank.all():
            return other
        index = np.where(blank, other.positions(size) + len(self.values), self.positions(size))
        return Column([*self.values, *other.values], index)


_ABSENT = Column([None])


@dataclass(slots=True)
class Frame:
    """A table of `size` rows. Unreadable values are noted in `problems` and count as missing."""

    size: int
    columns: dict[str, Column]
    problems: dict[int, tuple[str, str]] = field(default_factory=dict)  # row: column, reason
    _keys: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(table: pa.Table, names: Sequence[str] | None = None) -> Frame:
        present = [name for name in table.column_names if names is None or name in names]
        return Frame(table.num_rows, {name: Column.of(table[name]) for name in present})

    def column(self, name: str) -> Column:
        return self.columns.get(name, _ABSENT)

    def texts(self, name: str) -> list[Any]:
        """Return a column's value in each row."""
        column = self.column(name)
        return [column.values[place] for place in column.positions(self.size).tolist()]

    def set(self, name: str, column: Column) -> None:
        self.columns[name] = column
        self._keys.pop(name, None)

    def parse(self, name: str, read: Callable[[Any], Value], otherwise: Any) -> list[Value]:
        """Apply `read` to each distinct value of a column.

        Where it raises ValueError, the result is `otherwise` and the rows are noted in `problems`.
        """
        column = self.column(name)
        try:
            return list(map(read, column.values))
        except ValueError:
            pass
        results = []
        reasons = {}
        for place, value in enumerate(column.values):
            try:
                results.append(read(value))
            except ValueError as error:
                results.append(otherwise)
                subject = "the value" if value is None else quoted(value)
                reasons[place] = f"{subject} {error}"
        index = column.positions(self.size)
        for row in np.flatnonzero(np.isin(index, list(reasons))).tolist():
            self.problems.setdefault(row, (name, reasons[index[row]]))
        return results

    def numbers(self, name: str, read: Callable[[Any], float]) -> np.ndarray:
        """Return `read` of each row as float64 [size], with NaN for unreadable values."""
        column = self.column(name)
        values = column.read_at_once(read)
        if values is None:
            values = column.spread(np.array(self.parse(name, read, np.nan), np.float64))
        return values if len(values) == self.size else np.repeat(values, self.size)

    def value_keys(self, name: str) -> np.ndarray:
        """Return the id key of each distinct value. They are cached for joins and features."""
        if name not in self._keys:
            try:
                self._keys[name] = self.column(name).keys()
            except ValueError:
                self._keys[name] = np.array(self.parse(name, id_key, MISSING_KEY), np.int64)
        return self._keys[name]

    def id_counts(self, name: str, is_counted: np.ndarray) -> np.ndarray:
        """Count the `is_counted` rows for each distinct value, as int64. A missing id gets 0."""
        keys = self.value_keys(name)
        positions = self.column(name).positions(self.size)
        counts = np.bincount(positions[is_counted], minlength=len(keys))
        counts[keys == MISSING_KEY] = 0
        return counts

    def keys(self, name: str) -> np.ndarray:
        """Return the id key of each row of the column, int64 [rows]."""
        return self.column(name).spread(self.value_keys(name))

    def role_keys(self, name: str | None) -> np.ndarray:
        """Return the keys, int64 [size], for a role such as `user`. None gives `MISSING_KEY`."""
        return np.broadcast_to(self.keys(name) if name else np.int64(MISSING_KEY), self.size)

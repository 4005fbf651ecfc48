"""The live fields of items and users, and how they override a version's stored values."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from recommender.data.frame import Column, Frame, fold
from recommender.features.encoding import unreadable_values
from recommender.features.schema import Schema
from recommender.store.live_log import Fields, LiveRecord
from recommender.store.side_tables import SideJoiner, SideTable
from recommender.store.version_data import VersionData

# Marks a cleared value, so that side tables do not fill it in. No live value has a zero byte.
_CLEARED = "\x00"
_ENTRY_BYTES = 100  # the estimated size of a record's key and its dict entry


class LiveFields:
    """The live fields of either items or users, under the version's spelling of each column.

    Requests read it while the thread that follows the live log writes it. A record is replaced
    whole, so no request sees half an update.
    """

    def __init__(self, schema: Schema, id_column: str, columns: Collection[str]) -> None:
        """Start with no records. `columns` are the version's item columns or user columns."""
        self._schema = schema
        self.id_column = id_column
        self.known = frozenset(columns) - {id_column}
        self._spellings = {fold(name): name for name in [*columns, id_column]}
        self.columns = list(columns)
        """The version's columns, followed by the names that only live fields have."""
        self.by_key: dict[int, Fields] = {}
        self.bytes = 0

    def update(self, records: Sequence[LiveRecord]) -> None:
        """Store the records. A value that this version cannot parse is stored as missing.

        Such a value may have been valid for another version.
        """
        names = dict.fromkeys(name for record in records for name in record.fields)
        spellings = {name: self._spellings.setdefault(fold(name), name) for name in names}
        rows = [
            {spellings[name]: value for name, value in record.fields.items()} for record in records
        ]
        about_subject = [{name: row[name] for name in self.known & row.keys()} for row in rows]
        for number, name, _ in unreadable_values(self._schema, about_subject):
            rows[number][name] = None
        for record, row in zip(records, rows, strict=True):
            row.pop(self.id_column, None)
            self.bytes += _size(row) - _size(self.by_key.get(record.key))
            self.by_key[record.key] = row
        self.columns = list(dict.fromkeys([*self.columns, *spellings.values()]))

    def of_keys(self, keys: np.ndarray) -> list[Fields | None]:
        return list(map(self.by_key.get, keys.tolist()))


def _size(row: Fields | None) -> int:
    if row is None:
        return 0
    return _ENTRY_BYTES + sys.getsizeof(row) + sum(map(sys.getsizeof, row.values()))


def newer_than_tables(
    records: Sequence[LiveRecord], data: VersionData, id_column: str
) -> list[LiveRecord]:
    """Return the records without the fields that a newer row of a side table overrides."""
    keys = np.array([record.key for record in records], np.int64)
    updated: dict[str, np.ndarray] = {}
    for info, side in zip(data.schema.sides, data.sides, strict=True):
        if info.key == id_column:
            times = side.updated(keys)
            updated = dict.fromkeys(map(fold, info.columns), times) | updated
    names = {name for record in records for name in record.fields}
    by_name = {name: updated[fold(name)].tolist() for name in names if fold(name) in updated}
    newer = []
    for number, record in enumerate(records):
        fields = {
            name: value
            for name, value in record.fields.items()
            if name not in by_name or record.is_newer(by_name[name][number], name)
        }
        newer.append(
            record if len(fields) == len(record.fields) else replace(record, fields=fields)
        )
    return newer


class LiveJoiner(SideJoiner):
    """A joiner that prefers the frame's own value, then a live field, then a side table's value."""

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[SideTable],
        wanted: Collection[str],
        describes_items: bool,
        catalogue: SideTable | None,
        items: LiveFields,
        users: LiveFields,
    ) -> None:
        super().__init__(schema, tables, wanted, describes_items, catalogue)
        if describes_items:
            self._subjects = [(items, self.wanted)]
        else:
            shadowed = {name for side in schema.sides for name in side.shadowed}
            self._subjects = [
                (items, self.wanted & items.known - shadowed),
                (users, self.wanted & users.known),
            ]

    def __call__(self, frame: Frame) -> Frame:
        filled = set()
        for fields, names in self._subjects:
            if names and fields.by_key and fields.id_column in frame.columns:
                filled |= _fill(frame, fields, names)
        super().__call__(frame)
        for name in filled:
            column = frame.columns[name]
            values = [None if value is _CLEARED else value for value in column.values]
            frame.set(name, Column(values, column.index))
        return frame


def _fill(frame: Frame, fields: LiveFields, names: set[str]) -> set[str]:
    """Fill the frame's blanks from live fields, and return the columns that had any."""
    records = fields.of_keys(frame.value_keys(fields.id_column))
    present = names & set().union(*filter(None, records))
    for name in present:
        values = [
            record[name] or _CLEARED if record and name in record else None for record in records
        ]
        column = Column(values, frame.columns[fields.id_column].index)
        frame.set(name, frame.column(name).or_else(column, frame.size))
    return present

"""Merges the live fields of items and users into a job's side tables, where they are newer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.frame import fold
from recommender.features.conditions import plain_value
from recommender.features.schema import Schema, SideInfo
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LiveRecord, Subject
from recommender.store.side_tables import KEY_COLUMN, SideTable
from training.ingest.side_tables import ID_COLUMN


class LiveFieldMerger:
    """Writes newer live values into a job's tables. Serving applies the same rule to later ones."""

    def __init__(self, schema: Schema, records: Sequence[LiveRecord]) -> None:
        self.forgotten = ForgottenUsers.of(records)
        self._subjects: dict[str | None, Subject] = {schema.item: "item", schema.user: "user"}
        self._records = [
            replace(
                record,
                fields={fold(name): value for name, value in record.fields.items()},
                set_at={fold(name): serial for name, serial in record.set_at.items()},
            )
            for record in records
        ]
        self.superseded = 0
        """The number of live fields that were overridden by a different value in a newer file."""

    def merged(self, info: SideInfo, side: SideTable) -> SideTable:
        """Return the table with live values merged in, minus the rows of forgotten users.

        An id that has a live value but no row gets a new row.
        """
        table = side.table
        if self._subjects.get(info.key) == "user":
            table = self.forgotten.removed_from(table)
        having = [record for name in info.columns for record in self._having(info.key, fold(name))]
        records = list({record.key: record for record in having}.values())
        if not records:
            return side if len(table) == len(side) else SideTable(table)
        ids = pa.array([record.id for record in records], pa.string())
        is_new = SideTable(table).find(_keys(records)) < 0
        added = pa.table({KEY_COLUMN: _keys(records), ID_COLUMN: ids}).filter(is_new)
        grown = pa.concat_tables([table, added], promote_options="default")
        return SideTable(
            self.written_into(grown.select(table.column_names), info.key, info.columns)
        )

    def written_into(self, table: pa.Table, id_column: str, names: Sequence[str]) -> pa.Table:
        """Return the table with newer live values written into these columns. No row is added."""
        side = SideTable(table)
        for name in names:
            folded = fold(name)
            records = self._having(id_column, folded)
            keys = _keys(records)
            stored = zip(side.updated(keys), side.values(name, side.find(keys)), strict=True)
            newer = []
            for record, (updated, value) in zip(records, stored, strict=True):
                if record.is_newer(updated, folded):
                    newer.append(record)
                elif plain_value(value) != plain_value(record.fields[folded]):
                    self.superseded += 1
            if newer:
                places = pc.index_in(table[KEY_COLUMN], pa.array(_keys(newer)))
                values = pa.array([record.fields[folded] for record in newer], pa.string())
                column = pc.if_else(places.is_valid(), values.take(places), table[name])
                table = table.set_column(table.column_names.index(name), name, column)
        return table

    def items_written_since(self, seconds: float) -> np.ndarray:
        """Return the keys of the items with a live write at or after this epoch time."""
        items = [record for record in self._records if record.subject == "item"]
        return _keys([record for record in items if record.is_newer(seconds)])

    def _having(self, id_column: str, folded: str) -> list[LiveRecord]:
        subject = self._subjects.get(id_column)
        return [each for each in self._records if each.subject == subject and folded in each.fields]


def _keys(records: Sequence[LiveRecord]) -> np.ndarray:
    return np.array([record.key for record in records], np.int64)

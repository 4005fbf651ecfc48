"""Gives a job the live fields of items and users, unless its files have a newer word on them.

A file's value is newer when it differs from the one that the model's last job read. That job's
side tables hold live values too, so each version records the files' values that these replaced.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.frame import fold, is_blank
from recommender.features.conditions import plain_value
from recommender.features.schema import Schema, SideInfo
from recommender.store import layout
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LiveRecord, Subject
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.side_tables import KEY_COLUMN, SideTable, load_sides
from training.prepare.side_tables import ID_COLUMN


class LiveFieldMerger:
    """Show it each side table as the files give it, and then have it write the live values in."""

    def __init__(
        self, schema: Schema, records: Sequence[LiveRecord], earlier_versions: Sequence[Path]
    ) -> None:
        self.forgotten = ForgottenUsers.of(records)
        self._subjects: dict[str | None, Subject] = {schema.item: "item", schema.user: "user"}
        self._records = [
            replace(record, fields={fold(name): value for name, value in record.fields.items()})
            for record in records
            if record.fields
        ]
        self._last_job = _LastJob(earlier_versions)
        self._file_values: dict[str, str | None] = {}
        self.superseded: list[LiveRecord] = []
        """With only the fields that the files have changed, and their new values."""

    def compare(self, info: SideInfo, side: SideTable) -> None:
        """`side` is from today's files alone."""
        for name in info.columns:
            folded = fold(name)
            # The files' values of a forgotten user count for nothing.
            records = [each for each in self._having(info.key, folded) if not each.forgotten]
            if not records:
                continue
            rows = side.find(_keys(records))
            todays = side.values(name, rows)
            earlier = self._last_job.file_values(info.key, records, folded)
            for record, row, today, before in zip(records, rows, todays, earlier, strict=True):
                value = before if row < 0 else _trimmed(today)
                self._file_values[_cell(record, folded)] = value
                if plain_value(value) != plain_value(before) and self._last_job.exists:
                    record.fields[folded] = value
                    self.superseded.append(replace(record, fields={name: value}))

    def merged(self, info: SideInfo, side: SideTable) -> SideTable:
        """Without forgotten users, and with a row for each id that has a live value for it."""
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
        """The live values of these columns, in the rows that the table has."""
        for name in names:
            records = self._having(id_column, fold(name))
            if records:
                places = pc.index_in(table[KEY_COLUMN], pa.array(_keys(records)))
                values = pa.array([record.fields[fold(name)] for record in records], pa.string())
                column = pc.if_else(places.is_valid(), values.take(places), table[name])
                table = table.set_column(table.column_names.index(name), name, column)
        return table

    def save_file_values(self, version: Path) -> None:
        if self._file_values:
            (version / layout.SOURCE).mkdir(exist_ok=True)
            (version / layout.FILE_VALUES).write_text(json.dumps(self._file_values))

    def _having(self, id_column: str, folded: str) -> list[LiveRecord]:
        subject = self._subjects.get(id_column)
        return [each for each in self._records if each.subject == subject and folded in each.fields]


class _LastJob:
    """What the side tables' files held for the job that read the live log last."""

    def __init__(self, versions: Sequence[Path]) -> None:
        self._versions = versions

    @property
    def exists(self) -> bool:
        return self._newest is not None

    def file_values(
        self, id_column: str, records: list[LiveRecord], folded: str
    ) -> list[str | None]:
        stored: list[str | None] = [None] * len(records)
        for info, side in self._sides:
            for name in info.columns:
                if (fold(info.key), fold(name)) == (fold(id_column), folded):
                    stored = list(map(_trimmed, side.values(name, side.find(_keys(records)))))
        pairs = zip(records, stored, strict=True)
        return [self._replaced.get(_cell(record, folded), value) for record, value in pairs]

    @cached_property
    def _newest(self) -> tuple[Path, Manifest] | None:
        readable = []
        for folder in self._versions:
            try:
                readable.append((folder, Manifest.read(folder)))
            except DamagedError:
                continue
        # An export is as old as the version whose training it repeats, whatever its own number.
        trained: dict[str, tuple[Path, Manifest]] = {}
        for folder, manifest in sorted(readable, key=lambda pair: pair[1].result.version):
            trained.setdefault(manifest.result.training.model_dump_json(), (folder, manifest))
        return list(trained.values())[-1] if trained else None

    @cached_property
    def _sides(self) -> list[tuple[SideInfo, SideTable]]:
        if self._newest is None:
            return []
        folder, manifest = self._newest
        schema = manifest.data.load()
        return list(zip(schema.sides, load_sides(folder, schema), strict=True))

    @cached_property
    def _replaced(self) -> dict[str, Any]:
        if self._newest is None or layout.FILE_VALUES not in self._newest[1].files:
            return {}
        return dict(json.loads((self._newest[0] / layout.FILE_VALUES).read_bytes()))


def _cell(record: LiveRecord, folded: str) -> str:
    """A key of the stored file."""
    return f"{record.subject} {record.key} {folded}"


def _keys(records: Sequence[LiveRecord]) -> np.ndarray:
    return np.array([record.key for record in records], np.int64)


def _trimmed(value: str | None) -> str | None:
    return None if is_blank(value) else str(value).strip()

"""Presents the events of the live log as one more training file."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.config.job import JobSpec
from recommender.data.event_names import FAILED, SHOWN, UNDO, default_type, kind_of
from recommender.data.frame import Column
from recommender.data.values import parse_binary
from recommender.errors import counted
from recommender.store.live_log import context_columns, type_in_job
from training.read.chunk import Chunk
from training.read.source import FileSource

_ROWS_AT_ONCE = 1 << 17
# A recorded event's `order` value is this plus its time in milliseconds. That exceeds any
# file's positions or epoch microseconds, and float64 holds it exactly.
_AFTER_THE_FILES = 4 * 10**15
# Columns that only recorded events have. See `default_type` and `EventPage`.
DEFAULT_TYPE = "\x00type"
EVENT_ID = "\x00id"
STAMPED = "\x00stamped"


def has_default_types(spec: JobSpec) -> bool:
    """Return whether the job learns from recorded events, and has no column for their types."""
    return spec.data.events and not (spec.event or spec.label_conditions)


def has_event_types(spec: JobSpec) -> bool:
    return bool(spec.event) or has_default_types(spec)


def has_label_types(spec: JobSpec) -> bool:
    """Return whether the job keeps each row's value of its main label, for its counts."""
    return spec.has_counts and spec.main_task == "binary"


def _as_label(name: str | None) -> str | None:
    """Convert an event's type to a 0/1 label, as the server does. Undo and failure types stay."""
    with suppress(ValueError):
        return str(int(parse_binary(name)))
    kind = kind_of(name)
    return "0" if kind == SHOWN else name if kind in (UNDO, FAILED) else "1"


class RecordedEvents:
    """A log source that reads recorded events under the job's column names.

    An event's type becomes the value of the job's `event` column, or else of its main label column.
    `weight` is 1, unless its column is also the job's `value`. Columns without a role are read from
    the event's `context`.
    """

    name = "the recorded events"

    def __init__(self, spec: JobSpec, path: Path | None, needed: Collection[str]) -> None:
        """Read from `path`, a snapshot's events file if any. `needed` are the columns to supply."""
        self._spec = spec
        self.path = path if path and path.exists() else None
        self.size = self.path.stat().st_size if self.path else 0
        typed = spec.event or next(iter(spec.label_conditions.values()), None)
        self._weight = spec.weight.column if spec.weight else None
        is_valued = typed is not None and typed.column == spec.value_column and not spec.event
        self._label_source = "values" if is_valued else "types"
        by_role = {
            "weights": self._weight,
            "positions": spec.position_column
            if spec.keeps_positions or spec.position_column in needed
            else None,
            "values": spec.value_column if spec.value_column in needed else None,
            "users": spec.user,
            "items": spec.item,
            "times": spec.order_column,
            "types": typed.column if typed and not is_valued else None,
            "baskets": spec.basket,
        }
        self._roles = {column: role for role, column in by_role.items() if column}
        self._context = [name for name in needed if name not in self._roles]
        self.columns = [*self._roles, *self._context]
        self.estimated_rows = pq.read_metadata(self.path).num_rows if self.path else 0

    def never_sent(self) -> set[str]:
        """Return the columns that are read from `context`, and that no event has a value for."""
        if not (self.path and self.estimated_rows and self._context):
            return set()
        lacking = self._context
        for events in pq.ParquetFile(self.path).iter_batches(columns=["contexts"]):
            columns = context_columns(events["contexts"].unique(), lacking)
            lacking = [name for name, values in columns.items() if values.null_count == len(values)]
            if not lacking:
                break
        return set(lacking)

    def pieces(self, count: int) -> list[Self]:
        return [self]

    def chunks(self, typed: bool = False) -> Iterator[Chunk]:
        if self.path is None:
            return
        first_row = 1
        for events in pq.ParquetFile(self.path).iter_batches(_ROWS_AT_ONCE, use_threads=False):
            rows = first_row + np.arange(len(events))
            first_row += len(events)
            is_read = np.ones(len(events), bool)
            types = Column.of(events["types"])
            if self._spec.label_conditions:  # `in` would treat a missing label as a negative
                is_read &= (
                    self._texts(events, self._label_source)
                    .is_valid()
                    .to_numpy(zero_copy_only=False)
                )
            elif not self._spec.event:
                is_read &= types.spread(
                    np.array([kind_of(name) != FAILED for name in types.values])
                )
            if is_read.any():
                read = events.filter(is_read)
                columns = {name: self._texts(read, role) for name, role in self._roles.items()}
                table = pa.table(columns | context_columns(read["contexts"], self._context))
                if has_default_types(self._spec):
                    kinds = pa.array(map(default_type, types.values), pa.string())
                    table = table.append_column(
                        DEFAULT_TYPE, kinds.take(types.index).filter(is_read)
                    )
                if typed:
                    table = table.append_column(EVENT_ID, read["ids"])
                    table = table.append_column(STAMPED, read["is_stamped"])
                yield Chunk(table, self.name, rows[is_read], is_recorded=True)

    def note(self, used: int, repeated: int) -> str:
        """Return a sentence for the job's report."""
        recorded = self.estimated_rows
        note = f"The live log gave {counted(used, 'event')}."
        if repeated:
            note += f" {repeated:,} more repeated a row of the files, or another event."
        if recorded > used + repeated:
            note += f" {recorded - used - repeated:,} more lacked a usable type, or were filtered."
        return note

    def _texts(self, events: pa.RecordBatch, role: str) -> pa.Array:
        if role == "weights":
            return pa.repeat("1", len(events))
        if role in ("values", "positions"):
            texts = events[role].cast(pa.string())
            if (
                role == "values" and self._label_source == "values"
            ):  # a label may be sent as the type
                return pc.coalesce(texts, events["types"])
            return texts.fill_null("1") if self._roles.get(self._weight or "") == role else texts
        if role == "types" and self._spec.event:
            types = Column.of(events["types"])
            return pa.array(
                [type_in_job(self._spec, name) for name in types.values], pa.string()
            ).take(types.index)
        if role == "types" and self._spec.reads_types_as_labels:
            types = Column.of(events["types"])
            return pa.array(map(_as_label, types.values), pa.string()).take(types.index)
        if role != "times":
            return events[role]
        milliseconds = np.rint(events["times"].to_numpy() * 1000).astype(np.int64)
        if self._spec.order:
            return pa.array(_AFTER_THE_FILES + milliseconds).cast(pa.string())
        # An ISO time is read whatever `format` the job's files have.
        return pa.array(
            np.datetime_as_string(milliseconds.astype("datetime64[ms]"), timezone="UTC")
        )


LogSource = FileSource | RecordedEvents

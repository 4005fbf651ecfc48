"""The events of the live log, as one more training file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.config.job import JobSpec
from recommender.errors import counted
from training.read.chunk import Chunk
from training.read.source import FileSource

_ROWS_AT_ONCE = 1 << 17
# With `order`, a recorded event's is this plus its time in milliseconds. That comes after any
# file's positions or epoch microseconds, and float64 holds it exactly.
_AFTER_THE_FILES = 4 * 10**15


class RecordedEvents:
    """Its columns have the job's names for the user, the item, the time and the basket.

    The type is the value of the job's `event` column, or of its label's. A `weight` is 1.
    """

    name = "the recorded events"

    def __init__(self, spec: JobSpec, path: Path | None) -> None:
        """`path` is a snapshot's file of events. Without one there are no rows."""
        self._spec = spec
        self.path = path if path and path.exists() else None
        self.size = self.path.stat().st_size if self.path else 0
        typed = spec.event or spec.label
        by_role = {
            "weights": spec.weight.column if spec.weight else None,
            "users": spec.user,
            "items": spec.item,
            "times": spec.order_column,
            "types": typed.column if typed else None,
            "baskets": spec.basket,
        }
        self._roles = {column: role for role, column in by_role.items() if column}
        self.columns = list(self._roles)

    def chunks(self) -> Iterator[Chunk]:
        first_row = 1
        for events in self._batches():
            is_usable = self._is_usable(events)
            usable = events.filter(is_usable)
            if len(usable):
                columns = {name: self._texts(usable, role) for name, role in self._roles.items()}
                table = pa.table(columns)
                rows = first_row + np.flatnonzero(is_usable)
                yield Chunk(table, self.name, rows, unit="row", original=table, is_recorded=True)
            first_row += len(events)

    def note(self) -> str:
        """For the job's report."""
        flags = [self._is_usable(events) for events in self._batches()]
        usable = sum(int(batch.sum()) for batch in flags)
        left_out = sum(map(len, flags)) - usable
        note = f"The live log gave {counted(usable, 'event')}."
        if left_out:
            lacking = "a type in `event.weights`" if self._spec.event else "a type for the label"
            note += f" It has {left_out:,} more without {lacking}."
        return note

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if self.path:
            yield from pq.ParquetFile(self.path).iter_batches(_ROWS_AT_ONCE, use_threads=False)

    def _is_usable(self, events: pa.RecordBatch) -> np.ndarray:
        """bool [events]. Nobody can mend the log, so an event without a use is no bad row."""
        is_usable = pa.repeat(True, len(events))
        if self._spec.event:
            is_usable = pc.is_in(events["types"], pa.array(list(self._spec.event.weights)))
        elif self._spec.label:
            is_usable = events["types"].is_valid()
        return np.asarray(is_usable.to_numpy(zero_copy_only=False))

    def _texts(self, events: pa.RecordBatch, role: str) -> pa.Array:
        if role == "weights":
            return pa.repeat("1", len(events))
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

"""A copy of a model's live log as it stood when a job started.

A stopped job keeps its snapshot, so these files are a stored format:

snapshot.json     the log's serial number, its records and its sign-ins; written last
events.parquet    for a job with `data.events`
"""

import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from recommender.files import sync, write_atomically
from recommender.log.visitors import SignIn
from recommender.store.live_log import EventPage, LiveRecord

_EVENT_SCHEMA = pa.schema(
    {
        "users": pa.string(),
        "items": pa.string(),
        "times": pa.float64(),
        "types": pa.string(),
        "baskets": pa.string(),
        "ids": pa.int64(),
        "is_stamped": pa.bool_(),
        "values": pa.float64(),
        "positions": pa.int32(),
        "contexts": pa.string(),
    }
)


class _Summary(BaseModel):
    """The content of `snapshot.json`."""

    serial: int = 0
    records: list[LiveRecord] = []
    erased: list[LiveRecord] = []
    """The users who were erased from every model, perhaps before this one was made."""
    sign_ins: list[SignIn] = []
    scenario_columns: dict[str, str] = {}
    """For each item column that scenarios read, by folded name: one scenario that reads it."""


class LiveSnapshot:
    """The snapshot in one folder. A missing folder stands for an empty log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.events_file = path / "events.parquet"
        self.summary_file = path / "snapshot.json"

    def write(
        self,
        serial: int,
        records: list[LiveRecord],
        erased: list[LiveRecord],
        pages: Iterable[EventPage],
        sign_ins: list[SignIn],
        scenario_columns: dict[str, str],
    ) -> None:
        self._path.mkdir(parents=True)
        with pq.ParquetWriter(self.events_file, _EVENT_SCHEMA) as writer:
            for page in pages:
                columns = {name: getattr(page, name) for name in _EVENT_SCHEMA.names}
                writer.write_table(pa.table(columns, _EVENT_SCHEMA))
        sync(self.events_file)
        summary = _Summary(
            serial=serial,
            records=records,
            erased=erased,
            sign_ins=sign_ins,
            scenario_columns=scenario_columns,
        )
        write_atomically(self.summary_file, summary.model_dump_json())

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    @property
    def serial(self) -> int:
        return self._summary.serial

    @property
    def records(self) -> list[LiveRecord]:
        return self._summary.records

    @property
    def erased(self) -> list[LiveRecord]:
        return self._summary.erased

    @property
    def sign_ins(self) -> list[SignIn]:
        return self._summary.sign_ins

    @property
    def scenario_columns(self) -> dict[str, str]:
        return self._summary.scenario_columns

    @cached_property
    def _summary(self) -> _Summary:
        if not self.summary_file.exists():
            return _Summary()
        return _Summary.model_validate_json(self.summary_file.read_bytes())

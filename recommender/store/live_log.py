"""The changes in a model's live log, in the form that serving and jobs receive them.

Each change has a serial number, and a model's changes become visible in the order of their serials.
A serial is never less than the time at which it was assigned, in microseconds since 1970. So a
write to a new or restored database still comes after everything that any version was trained on.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from recommender.config.job import JobSpec
from recommender.data.event_names import SHOWN, kind_of
from recommender.data.frame import Column, fold
from recommender.log.live_events import SERIALS_A_SECOND

_WRITE_SECONDS = 2  # the longest expected delay from an event's arrival to its serial
Subject = Literal["item", "user"]
Fields = dict[str, str | None]


class LogMark(BaseModel):
    """How far into the live log a version has been trained. It is stored in the manifest."""

    events_until: int = 0
    """The events up to this serial are in the version's histories."""
    read_until: int = 0
    """The users who were forgotten up to this serial have been left out."""


@dataclass(frozen=True)
class EventPage:
    """A page of events, stored by column and sorted by serial. Ids are canonical."""

    serials: Sequence[int]
    users: Sequence[str]
    items: Sequence[str]
    times: Sequence[float]
    """Seconds since 1970, in whole milliseconds."""
    types: Sequence[str | None]
    baskets: Sequence[str | None]
    identities: Sequence[str | None]
    """A hex digest for an event that has an id, else None. The first 16 digits are the id's key."""

    values: Sequence[float | None]
    positions: Sequence[int | None]
    contexts: Sequence[str | None]
    """Each event's context, as a JSON object of `Fields`."""

    @property
    def ids(self) -> np.ndarray:
        """The key of each event's id, or `MISSING_KEY`."""
        digits = "".join((identity or "f" * 16)[:16] for identity in self.identities)
        return np.frombuffer(bytes.fromhex(digits), ">i8").astype(np.int64)

    @property
    def is_stamped(self) -> np.ndarray:
        """Whether each event's time is its arrival time, as when it was sent without one."""
        return np.asarray(np.divide(self.serials, SERIALS_A_SECOND) - self.times < _WRITE_SECONDS)


def context_columns(contexts: Sequence[str | None], names: Sequence[str]) -> dict[str, pa.Array]:
    """Return the named columns of `EventPage.contexts`, ignoring case and spacing in names."""
    if not names:
        return {}
    column = Column.of(pa.array(contexts, pa.string()))
    rows = [
        {fold(name): value for name, value in json.loads(text or "{}").items()}
        for text in column.values
    ]
    index = column.positions(len(contexts))
    return {
        name: pa.array([row.get(fold(name)) for row in rows], pa.string()).take(index)
        for name in names
    }


def type_in_job(spec: JobSpec, name: str | None) -> str | None:
    """Return an event's type for a job with `event`. An unlisted impression type gives `SHOWN`."""
    assert spec.event is not None
    return SHOWN if name not in spec.event.weights and kind_of(name) == SHOWN else name


@dataclass(frozen=True, slots=True)
class LiveRecord:
    """The accumulated live state of one item or user, rather than only the latest change."""

    subject: Subject
    key: int
    id: str | None
    """None for a forgotten user, of whom only the key is kept."""
    fields: Fields = field(default_factory=dict)
    """Values as text, as in a side table. None clears the version's stored value."""
    hidden: bool = False
    forgotten: int = 0
    """The serial at which the user was last forgotten, or 0."""
    serial: int = 0
    """The serial of the record's last change."""
    set_at: dict[str, int] = field(default_factory=dict)
    """The serial at which each field was set."""
    available_from: float | None = None
    available_until: float | None = None

    def is_newer(self, seconds: float, name: str | None = None) -> bool:
        """Return whether the field `name`, or else the record, was written at or after a time."""
        serial = self.serial if name is None else self.set_at.get(name, 0)
        return serial >= seconds * SERIALS_A_SECOND

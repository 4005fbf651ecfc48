"""The rows of the live log: a new event, and the record of an item or a user."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_hexdigest

from embeddings.keys import id_key
from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from recommender.store.live_log import Fields, LiveRecord, Subject

MAX_EVENT_VALUE = 1e15
MAX_POSITION = 1_000_000  # of an item in a shown list
MAX_FIELDS = 100  # non-blank fields per record
MAX_BLANKS = 1000  # older blanked fields are dropped, so the version's value shows again
# The approximate memory of a record and of a field in a serving process, excluding their text.
_RECORD_BYTES = 400
_FIELD_BYTES = 80


class NewEvent(NamedTuple):
    """An event as sent by a caller, before it is stored."""

    user_id: str
    item_id: str
    time: float
    type: str | None = None
    basket: str | None = None
    event_id: str | None = None
    list_id: str | None = None
    value: float | None = None
    position: int | None = None
    context: str | None = None
    earliest_time: float | None = None
    """The earliest reading of the given time if its zone is uncertain. None if none was given."""
    visitor_id: str | None = None
    """The visitor in user-id form (see `as_user`). If set, the event is also a sign-in."""

    @property
    def identity(self) -> str | None:
        """A hash of the event's id, user, item and type, which identifies retries.

        The first 16 hex digits are the key of the id alone, which a job uses to match the event
        with a row of its files. It is None for an event without an id.
        """
        if self.event_id is None:
            return None
        parts = (self.event_id, self.user_id, self.item_id, self.type or "")
        digest = xxh3_64_hexdigest("\x00".join(parts).encode())
        return f"{id_key(self.event_id) % (1 << 64):016x}{digest}"

    def as_row(self, model: str, serial: int) -> dict[str, Any]:
        return {
            "model": model,
            "serial": serial,
            "user_key": id_key(self.user_id),
            "item_id": self.item_id,
            "time": self.time,
            "type": self.type,
            "basket": self.basket,
            "event_id": self.identity,
            "list_id": self.list_id,
            "value": self.value,
            "position": self.position,
            "context": self.context,
        }


@dataclass(frozen=True)
class RecordChange:
    """The values to set for one item or user. Anything omitted stays unchanged."""

    id: str
    fields: Fields = field(default_factory=dict)
    hidden: bool | None = None
    period: dict[str, float | None] = field(default_factory=dict)
    """New values for `available_from`, `available_until` or both. None clears a limit."""


@dataclass
class StoredRecord:
    """A row of `tables.records`."""

    subject: Subject
    key: int
    id: str | None = None
    fields: dict[str, tuple[str | None, int]] = field(default_factory=dict)
    """The value of each field and the serial at which it was set, by field name."""
    hidden: bool = False
    forgotten: int = 0
    serial: int = 0
    available_from: float | None = None
    available_until: float | None = None

    @classmethod
    def of_row(cls, row: Mapping[Any, Any]) -> Self:
        fields = json.loads(row["fields"] or "{}")
        return cls(
            row["subject"],
            row["key"],
            row["id"],
            fields,
            row["hidden"],
            row["forgotten"],
            row["serial"],
            row["available_from"],
            row["available_until"],
        )

    def as_row(self, model: str, serial: int) -> dict[str, Any]:
        fields = json.dumps(self.fields, ensure_ascii=False)
        return vars(self) | {"model": model, "serial": serial, "fields": fields}

    def as_live(self) -> LiveRecord:
        values = {name: value for name, (value, _) in self.fields.items()}
        set_at = {name: serial for name, (_, serial) in self.fields.items()}
        return LiveRecord(
            self.subject,
            self.key,
            self.id,
            values,
            self.hidden,
            self.forgotten,
            self.serial,
            set_at,
            self.available_from,
            self.available_until,
        )

    @property
    def bytes(self) -> int:
        if self.id is None or (self.subject == "user" and not self.fields):
            return 0
        texts = sum(len(value or "") for value, _ in self.fields.values())
        return _RECORD_BYTES + _FIELD_BYTES * len(self.fields) + texts

    def apply(self, change: RecordChange, serial: int) -> None:
        """Apply a change in place. A field keeps the spelling that it was first given."""
        spellings = {fold(name): name for name in self.fields}
        for given, value in change.fields.items():
            self.fields[spellings.get(fold(given), given)] = (value, serial)
        blanks = sorted((at, name) for name, (value, at) in self.fields.items() if value is None)
        for _, name in blanks[:-MAX_BLANKS]:
            del self.fields[name]
        if len(self.fields) - min(len(blanks), MAX_BLANKS) > MAX_FIELDS:
            message = f"{quoted(change.id)} would have more than {MAX_FIELDS} live fields."
            raise InputError(message, f"{self.subject}s")
        self.id = change.id
        if change.hidden is not None:
            self.hidden = change.hidden
        self.available_from = change.period.get("available_from", self.available_from)
        self.available_until = change.period.get("available_until", self.available_until)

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
MAX_POSITION = 1_000_000  # in a list
MAX_FIELDS = 100  # that have a value
MAX_BLANKS = 1000  # past it, the oldest no longer hide a version's value
# Roughly what each takes of a serving process's memory, beside its text.
_RECORD_BYTES = 400
_FIELD_BYTES = 80


class NewEvent(NamedTuple):
    """An event as a caller gives it."""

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
    """The earliest that the given time can mean, or None for an event that happens now."""
    visitor_id: str | None = None
    """As a user's id. An event that has this beside an account is a sign-in too."""

    @property
    def identity(self) -> str | None:
        """A hash, equal for a retry. An id that is used again for another event gives another.

        It starts with the key of the id alone, by which a job finds the event in its files.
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
    """What is to be set for one item or user. Whatever it leaves out stays as it is."""

    id: str
    fields: Fields = field(default_factory=dict)
    hidden: bool | None = None
    period: dict[str, float | None] = field(default_factory=dict)
    """Any of `available_from` and `available_until`."""


@dataclass
class StoredRecord:
    """A row of `tables.records`."""

    subject: Subject
    key: int
    id: str | None = None
    fields: dict[str, tuple[str | None, int]] = field(default_factory=dict)
    """By name: the value, and the serial at which it was set."""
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
        """A field keeps the spelling that it was first given."""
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

"""Changes the row of an item or a user."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from recommender.store.live_log import Fields, LiveRecord, Subject

MAX_FIELDS = 100
# Roughly what each takes of a serving process's memory, beside its text.
_RECORD_BYTES = 400
_FIELD_BYTES = 80


@dataclass(frozen=True)
class RecordChange:
    """What is to be set for one item or user. Whatever it leaves out stays as it is."""

    id: str
    fields: Fields = field(default_factory=dict)
    hidden: bool | None = None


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

    @classmethod
    def of_row(cls, row: Mapping[Any, Any]) -> Self:
        fields = json.loads(row["fields"])
        return cls(row["subject"], row["key"], row["id"], fields, row["hidden"], row["forgotten"])

    def as_row(self, model: str, serial: int) -> dict[str, object]:
        fields = json.dumps(self.fields, ensure_ascii=False)
        return vars(self) | {"model": model, "serial": serial, "fields": fields}

    def as_live(self) -> LiveRecord:
        values = {name: value for name, (value, _) in self.fields.items()}
        return LiveRecord(self.subject, self.key, self.id, values, self.hidden, self.forgotten)

    @property
    def bytes(self) -> int:
        if self.id is None:
            return 0
        texts = sum(len(value or "") for value, _ in self.fields.values())
        return _RECORD_BYTES + _FIELD_BYTES * len(self.fields) + texts

    def apply(self, change: RecordChange, serial: int, unless_set_after: int | None) -> None:
        """A field keeps the spelling that it was first given."""
        spellings = {fold(name): name for name in self.fields}
        for given, value in change.fields.items():
            name = spellings.get(fold(given), given)
            _, set_at = self.fields.get(name, (None, serial))
            if unless_set_after is None or set_at <= unless_set_after:
                self.fields[name] = (value, serial)
        if len(self.fields) > MAX_FIELDS:
            message = f"{quoted(change.id)} would have more than {MAX_FIELDS} live fields."
            raise InputError(message, f"{self.subject}s")
        if unless_set_after is None:  # a job's late word must not name a forgotten user again
            self.id = change.id
        if change.hidden is not None:
            self.hidden = change.hidden

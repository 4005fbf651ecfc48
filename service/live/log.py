"""Reads and writes the live log. `recommender/store/live_log.py` says what a serial is."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from embeddings.keys import id_key, keys_of
from recommender.errors import ConflictError
from recommender.store.live_log import SERIALS_A_SECOND, EventPage, LiveRecord, Subject
from service.live.database import LiveDatabase
from service.live.list_ids import read_list_id
from service.live.records import RecordChange, StoredRecord
from service.live.tables import credits, events, heads, lists, records, today

MAX_RECORD_BYTES = 1 << 30
_PAGE_EVENTS = 50_000
_KEYS_AT_ONCE = 10_000
_PAGE_COLUMNS = events.c["serial", "user_id", "item_id", "time", "type", "basket"]


class NewEvent(NamedTuple):
    """The columns of `tables.events` that a caller gives."""

    user_id: str
    item_id: str
    time: float
    type: str | None = None
    basket: str | None = None
    event_id: str | None = None
    list_id: str | None = None


class LiveLog:
    """The logs of all models. Any thread of any process may call, and each write is atomic."""

    def __init__(self, database: LiveDatabase) -> None:
        self.database = database
        now = sa.bindparam("now", type_=sa.BigInteger)
        count = sa.bindparam("count", type_=sa.BigInteger)
        later = sa.case((heads.c.serial > now, heads.c.serial), else_=now)
        self._advance_head = (
            database.insert(heads)
            .values(model=sa.bindparam("name"), serial=now + count, record_bytes=0)
            .on_conflict_do_update(index_elements=[heads.c.model], set_={"serial": later + count})
            .returning(heads.c.serial, heads.c.record_bytes)
        )

    # Writing.

    def add_events(self, model: str, new: Sequence[NewEvent]) -> int:
        """Returns how many were added. The others have an id that the log has already."""
        credited = _credits(model, new)
        with self.database.writing() as connection:
            last, _ = self._take_serials(connection, model, len(new))
            rows = [
                dict(event._asdict(), model=model, serial=serial)
                for serial, event in enumerate(new, last - len(new) + 1)
            ]
            if credited:
                self.database.insert_new(connection, credits, credited)
            return self.database.insert_new(connection, events, rows)

    def change(
        self,
        model: str,
        subject: Subject,
        changes: Sequence[RecordChange],
        unless_set_after: int | None = None,
    ) -> None:
        """With `unless_set_after`, only fields that were set up to that serial are changed."""
        keys = keys_of([change.id for change in changes]).tolist()
        with self.database.writing() as connection:
            serial, old_bytes = self._take_serials(connection, model, 1)
            stored = _stored_records(connection, model, subject, keys)
            new_bytes = old_bytes - sum(record.bytes for record in stored.values())
            for key, change in zip(keys, changes, strict=True):
                record = stored.setdefault(key, StoredRecord(subject, key))
                record.apply(change, serial, unless_set_after)
            new_bytes += sum(record.bytes for record in stored.values())
            sets_fields = unless_set_after is None and any(change.fields for change in changes)
            if sets_fields and new_bytes > max(old_bytes, MAX_RECORD_BYTES):
                raise ConflictError(
                    f"The live fields of {model} would pass {MAX_RECORD_BYTES >> 20:,} MiB. Keep "
                    "long texts in a side table. Items can still be hidden."
                )
            self._store(connection, model, list(stored.values()), serial, new_bytes)

    def forget(self, model: str, user: str) -> None:
        """Erases the user's events, fields and lists. Only their key stays, and when this was."""
        key = id_key(user)
        with self.database.writing() as connection:
            serial, record_bytes = self._take_serials(connection, model, 1)
            connection.execute(sa.delete(events).filter_by(model=model, user_id=user))
            for table in (lists, credits):
                connection.execute(sa.delete(table).filter_by(model=model, user_key=key))
            for old in _stored_records(connection, model, "user", [key]).values():
                record_bytes -= old.bytes
            tombstone = StoredRecord("user", key, forgotten=serial)
            self._store(connection, model, [tombstone], serial, record_bytes)
        self.database.overwrite_deleted()

    def _take_serials(self, connection: sa.Connection, model: str, count: int) -> tuple[int, int]:
        """The last of `count` new serials, and the size of the model's records."""
        values = {"name": model, "now": int(time.time() * SERIALS_A_SECOND), "count": count}
        last, record_bytes = connection.execute(self._advance_head, values).one()
        return last, record_bytes

    def _store(
        self,
        connection: sa.Connection,
        model: str,
        changed: list[StoredRecord],
        serial: int,
        record_bytes: int,
    ) -> None:
        rows = [record.as_row(model, serial) for record in changed]
        connection.execute(self.database.upsert(records), rows)
        connection.execute(sa.update(heads).filter_by(model=model), {"record_bytes": record_bytes})

    # Reading. Take a head first: every change up to it is then there to be read.

    def heads(self) -> dict[str, int]:
        """By model, the serial of its last change."""
        if not self.database.exists():
            return {}
        return {row.model: row.serial for row in self._rows(sa.select(heads))}

    def event_pages(self, model: str, after: int, until: int) -> Iterator[EventPage]:
        while after < until:
            query = _events_between(model, after, until).order_by(events.c.serial)
            rows = self._rows(query.limit(_PAGE_EVENTS))
            if rows:
                yield EventPage(*zip(*rows, strict=True))
            after = rows[-1].serial if len(rows) == _PAGE_EVENTS else until

    def before_last_events(self, model: str, after: int, until: int, count: int) -> int:
        """The serial to read on from, to get only the last `count` of these events."""
        query = _events_between(model, after, until).with_only_columns(events.c.serial)
        rows = self._rows(query.order_by(events.c.serial.desc()).offset(count).limit(1))
        return int(rows[0].serial) if rows else after

    def records_after(self, model: str, after: int) -> list[LiveRecord]:
        """It has no upper bound, or a record that is changed again meanwhile would be missed."""
        rows = self._rows(sa.select(records).filter_by(model=model).where(records.c.serial > after))
        return [StoredRecord.of_row(row._mapping).as_live() for row in rows]

    def events_of(self, model: str, user: str, after: int, count: int) -> list[NewEvent]:
        """The last `count` to have been recorded, in that order."""
        if not self.database.exists():
            return []
        query = sa.select(*events.c[NewEvent._fields]).filter_by(model=model, user_id=user)
        # Without the sum, SQLite would read all of the model's events, by their serials.
        serial = events.c.serial + 0
        rows = self._rows(query.where(serial > after).order_by(serial.desc()).limit(count))
        return [NewEvent(*row) for row in reversed(rows)]

    def users_after(self, model: str, after: int) -> list[str]:
        """Those who have later events."""
        if not self.database.exists():
            return []
        return [row.user_id for row in self._rows(_users_after(model, after))]

    def users_containing(self, model: str, after: int, text: str, limit: int) -> list[str]:
        """Some of those who have later events, and this text in their id, in any case."""
        if not self.database.exists():
            return []
        query = _users_after(model, after).where(events.c.user_id.icontains(text, autoescape=True))
        return [row.user_id for row in self._rows(query.limit(limit))]

    def _rows(self, query: sa.Executable) -> Sequence[sa.Row]:
        with self.database.reading() as connection:
            return connection.execute(query).all()


def _credits(model: str, new: Sequence[NewEvent]) -> list[dict[str, object]]:
    """Rows of `tables.credits`. A list that has its row already keeps that one."""
    pairs = {(event.list_id, event.type or "") for event in new if event.list_id}
    rows: list[dict[str, object]] = []
    for list_id, kind in pairs:
        read = read_list_id(model, list_id)
        if read:
            audience, serial = read
            row = {"model": model, "type": kind, "list_serial": serial, "day": today()}
            rows.append(audience._asdict() | row)
    return rows


def _users_after(model: str, after: int) -> sa.Select:
    query = sa.select(events.c.user_id).filter_by(model=model)
    return query.where(events.c.serial > after).distinct()


def _events_between(model: str, after: int, until: int) -> sa.Select:
    query = sa.select(*_PAGE_COLUMNS).filter_by(model=model)
    return query.where(events.c.serial > after, events.c.serial <= until)


def _stored_records(
    connection: sa.Connection, model: str, subject: Subject, keys: list[int]
) -> dict[int, StoredRecord]:
    stored = {}
    query = sa.select(records).filter_by(model=model, subject=subject)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        is_wanted = records.c.key.in_(keys[start : start + _KEYS_AT_ONCE])
        for row in connection.execute(query.where(is_wanted)).mappings():
            stored[row["key"]] = StoredRecord.of_row(row)
    return stored

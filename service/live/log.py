"""Reads and writes the live log. `recommender/store/live_log.py` says what a serial is."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import sqlalchemy as sa

from embeddings.keys import id_key, keys_of
from recommender.errors import ConflictError
from recommender.log.live_events import SERIALS_A_SECOND
from recommender.log.visitors import SignIn, is_visitor
from recommender.store.live_log import EventPage, Fields, LiveRecord, Subject
from service.database.connections import Database
from service.live import people, sign_ins, tables
from service.live.credits import credit_lists
from service.live.records import NewEvent, RecordChange, StoredRecord
from service.live.settings import EVERY_MODEL
from service.live.tables import credits, erased_events, events, heads, lists, of_user, records

MAX_RECORD_BYTES = 1 << 30
_PAGE_EVENTS = 50_000
_DROPPED_AT_ONCE = 5000
_USER_ID = people.column_of("id", events.c.model, events.c.user_key)
_PAGE_COLUMNS = (
    events.c.serial,
    _USER_ID,
    *events.c["item_id", "time", "type", "basket", "event_id", "value", "position", "context"],
)


def _record_column(name: str) -> sa.ColumnElement:
    of_user = people.column_of(name, records.c.model, records.c.key)
    return sa.case((records.c.subject == "user", of_user), else_=records.c[name]).label(name)


_RECORDS = sa.select(
    *records.c[
        "subject", "key", "hidden", "forgotten", "serial", "available_from", "available_until"
    ],
    *map(_record_column, ["id", "fields"]),
)


class LiveLog:
    """The live logs of all models. It is safe across threads and processes; writes are atomic."""

    def __init__(self, database: Database) -> None:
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

    def add_events(self, model: str, new: Sequence[NewEvent]) -> tuple[int, int]:
        """Append events. Return the number added and the number dropped as predating an erasure.

        Any remaining events were retries of events already in the log.
        """
        with self.database.writing() as connection:
            count = len(new) + sum(event.visitor_id is not None for event in new)
            before = self.take_serials(connection, model, count)[0] - count
            kept = _after_erasures(connection, model, new)
            if not kept:
                return 0, len(new)
            rows = [event.as_row(model, before + n) for n, event in enumerate(kept, 1)]
            ids = {row["user_key"]: event.user_id for row, event in zip(rows, kept, strict=True)}
            people.store(connection, model, ids, {})
            anonymous = [row for row in rows if is_visitor(ids[row["user_key"]])]
            sign_ins.assign_late(connection, model, anonymous)
            credit_lists(self.database, connection, model, kept)
            added = self.database.insert_new(connection, events, rows)
            signed = [
                sign_ins.NewSignIn(event.visitor_id, event.time, event.user_id)
                for event in kept
                if event.visitor_id
            ]
            sign_ins.record(connection, model, signed, before + len(kept))
            return added, len(new) - len(kept)

    def sign_in(self, model: str, new: Sequence[sign_ins.NewSignIn]) -> None:
        """Record sign-ins. One dated before its user's erasure is a retry, and is dropped."""
        with self.database.writing() as connection:
            before = self.take_serials(connection, model, len(new))[0] - len(new)
            erased_at = _erasures(connection, model, [id_key(each.user_id) for each in new])
            kept = [
                each
                for each in new
                if each.time * SERIALS_A_SECOND > erased_at.get(id_key(each.user_id), 0)
            ]
            sign_ins.record(connection, model, kept, before)

    def change(self, model: str, subject: Subject, changes: Sequence[RecordChange]) -> None:
        keys = keys_of([change.id for change in changes]).tolist()
        with self.database.writing() as connection:
            serial, old_bytes = self.take_serials(connection, model, 1)
            stored = _stored_records(connection, model, subject, keys)
            new_bytes = old_bytes - sum(record.bytes for record in stored.values())
            for key, change in zip(keys, changes, strict=True):
                record = stored.setdefault(key, StoredRecord(subject, key))
                record.apply(change, serial)
            new_bytes += sum(record.bytes for record in stored.values())
            sets_fields = any(change.fields for change in changes)
            if sets_fields and new_bytes > max(old_bytes, MAX_RECORD_BYTES):
                raise ConflictError(
                    f"The live fields of {model} would pass {MAX_RECORD_BYTES >> 20:,} MiB. Keep "
                    "long texts in a side table. Items can still be hidden."
                )
            self._store(connection, model, list(stored.values()), serial, new_bytes)

    def forget(self, model: str, user: str, visitors: Collection[int] = ()) -> None:
        """Erase the events, fields, lists and sign-ins of a user and of the given visitor keys.

        Only hashes and the time of the erasure remain. Call `database.overwrite_deleted` afterwards
        to remove the copies in SQLite's write-ahead log.
        """
        with self.database.writing() as connection:
            visitors = {*visitors, *([id_key(user)] if is_visitor(user) else ())}
            serial, record_bytes = self.take_serials(connection, model, 1 + len(visitors))
            sign_ins.erase(connection, model, id_key(user), visitors, serial)
            for keys in people.in_batches(list({id_key(user), *visitors})):
                for old in _stored_records(connection, model, "user", keys).values():
                    record_bytes -= old.bytes
                identities = sa.select(events.c.model, events.c.event_id)
                identities = identities.where(
                    of_user(events, model, keys), events.c.event_id.is_not(None)
                )
                erased = self.database.insert(erased_events)
                erased = erased.from_select(["model", "event_id"], identities)
                connection.execute(erased.on_conflict_do_nothing())
                for table in (events, lists, credits, tables.values):
                    connection.execute(sa.delete(table).where(of_user(table, model, keys)))
                people.erase(connection, model, keys)
                tombstones = [StoredRecord("user", key, forgotten=serial) for key in keys]
                self._store(connection, model, tombstones, serial, record_bytes)

    def drop_events(self, model: str, before: float) -> None:
        """Drop events that arrived before a time, and the ids of users with no other data.

        Fields, hidden items, sign-ins and erasures stay. Events are deleted in batches, so that
        other writers can run in between.
        """
        old = sa.select(events.c.serial, events.c.user_key).filter_by(model=model)
        old = old.where(events.c.serial < int(before * SERIALS_A_SECOND)).order_by(events.c.serial)
        while rows := self._rows(old.limit(_DROPPED_AT_ONCE)):
            keys = list({row.user_key for row in rows})
            person = tables.people.c
            # Select only `serial`: otherwise SQLite scans all of the model's events for each user.
            theirs = sa.select(events.c.serial).filter_by(model=model, user_key=person.key)
            has_fields = sa.exists().where(
                records.c.model == model,
                records.c.subject == "user",
                records.c.key == person.key,
                records.c.serial != records.c.forgotten,  # equal for a bare erasure marker
            )
            signed_in = sa.select(tables.sign_ins.c.serial).filter_by(
                model=model, user_key=person.key
            )
            unused = sa.select(person.key).where(
                person.model == model,
                person.key.in_(keys),
                ~theirs.exists(),
                ~has_fields,
                ~signed_in.exists(),
            )
            with self.database.writing() as connection:
                self.take_serials(connection, model, 0)  # only to lock the model
                dropped = (events.c.model == model, events.c.serial <= rows[-1].serial)
                connection.execute(sa.delete(events).where(*dropped))
                people.erase(connection, model, connection.scalars(unused).all())

    def inherit_erasures(self, model: str) -> None:
        """Copy to a model's log the home-wide erasures made before the model existed.

        This is for a version copied from another home. A job reads those erasures itself.
        """
        if EVERY_MODEL not in self.heads():
            return
        erased = {each.key: each.forgotten for each in self.records_after(EVERY_MODEL, 0)}
        with self.database.writing() as connection:
            serial, record_bytes = self.take_serials(connection, model, 1)
            stored = _stored_records(connection, model, "user", list(erased))
            known = [stored.get(key) or StoredRecord("user", key) for key in erased]
            changed = [
                replace(each, forgotten=erased[each.key])
                for each in known
                if each.forgotten < erased[each.key]
            ]
            if changed:
                self._store(connection, model, changed, serial, record_bytes)

    def take_serials(self, connection: sa.Connection, model: str, count: int) -> tuple[int, int]:
        """Lock the model and reserve `count` serials. Return the last, and its records' bytes."""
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
        users = [row for row in rows if row["subject"] == "user" and row["id"] is not None]
        ids = {row["key"]: row["id"] for row in users}
        people.store(connection, model, ids, {row["key"]: row["fields"] for row in users})
        for row in users:
            row.update(id=None, fields="{}")
        connection.execute(self.database.upsert(records), rows)
        connection.execute(sa.update(heads).filter_by(model=model), {"record_bytes": record_bytes})

    # Reading. Call `heads` first: every change up to a head is committed and can be read.

    def heads(self) -> dict[str, int]:
        """Return the serial of each model's latest change, by model name."""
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
        """Return the serial after which only the last `count` events in (after, until] lie."""
        query = _events_between(model, after, until).with_only_columns(events.c.serial)
        rows = self._rows(query.order_by(events.c.serial.desc()).offset(count).limit(1))
        return int(rows[0].serial) if rows else after

    def records_after(self, model: str, after: int) -> list[LiveRecord]:
        """Return the item and user records changed after a serial.

        There is no upper bound, because it would miss a record that has changed again since the
        caller read the head.
        """
        rows = self._rows(_RECORDS.where(records.c.model == model, records.c.serial > after))
        return [StoredRecord.of_row(row._mapping).as_live() for row in rows]

    def sign_ins_between(self, model: str, after: int, until: int) -> list[SignIn]:
        table = tables.sign_ins.c
        id = people.column_of("id", table.model, table.user_key)
        query = sa.select(*table["serial", "visitor_key", "user_key", "time"], id)
        query = query.where(table.model == model, table.serial > after, table.serial <= until)
        return [SignIn(*row) for row in self._rows(query.order_by(table.serial))]

    def scenarios_of(self, model: str) -> dict[str, str]:
        """Return a model's scenarios as JSON by name. A server uses `SiteSettings` instead."""
        if not self.database.exists():
            return {}
        query = sa.select(tables.scenarios).filter_by(model=model)
        return {row.name: row.request for row in self._rows(query)}

    def visitors_of(self, model: str, user: str) -> set[int]:
        """Return the keys of the visitors that a user has signed in from."""
        if not self.database.exists():
            return set()
        table = tables.sign_ins
        query = sa.select(table.c.visitor_key).where(of_user(table, model, [id_key(user)]))
        return {row.visitor_key for row in self._rows(query)}

    def events_of(self, model: str, user: str, after: int, count: int) -> list[NewEvent]:
        """Return a user's last `count` events after a serial, in the order of their arrival."""
        if not self.database.exists():
            return []
        later = sa.select(events.c.serial).filter_by(model=model, user_key=id_key(user))
        later = later.where(events.c.serial > after).order_by(events.c.serial.desc()).limit(count)
        query = sa.select(*events.c["item_id", "time", "type", "basket"]).filter_by(model=model)
        query = query.where(events.c.serial.in_(later.correlate(None))).order_by(events.c.serial)
        return [NewEvent(user, *row) for row in self._rows(query)]

    def fields_of(self, model: str, user: str) -> Fields:
        if not self.database.exists():
            return {}
        with self.database.reading() as connection:
            stored = _stored_records(connection, model, "user", [id_key(user)])
        return next((record.as_live().fields for record in stored.values()), {})

    def ids_of(self, model: str, keys: Sequence[int]) -> dict[int, str]:
        """Return {key: id} for those of the given users that have live data."""
        if not (keys and self.database.exists()):
            return {}
        with self.database.reading() as connection:
            return {key: row.id for key, row in people.rows_of(connection, model, keys).items()}

    def users_after(self, model: str, after: int) -> list[str]:
        """Return the ids of the users that have events after a serial."""
        if not self.database.exists():
            return []
        return [row.id for row in self._rows(_users_after(model, after))]

    def users_containing(self, model: str, after: int, text: str, limit: int) -> list[str]:
        """Return up to `limit` of `users_after` whose id contains `text`, ignoring case."""
        if not self.database.exists():
            return []
        query = _users_after(model, after).where(
            tables.people.c.id.icontains(text, autoescape=True)
        )
        return [row.id for row in self._rows(query.limit(limit))]

    def _rows(self, query: sa.Executable) -> Sequence[sa.Row]:
        with self.database.reading() as connection:
            return connection.execute(query).all()


def _erasures(connection: sa.Connection, model: str, keys: list[int]) -> dict[int, int]:
    """Return {key: serial of the latest erasure} for those of the users that were erased."""
    erased_at: dict[int, int] = {}
    is_erased = (
        records.c.model.in_([model, EVERY_MODEL]),
        records.c.subject == "user",
        records.c.forgotten > 0,
    )
    for some in people.in_batches(list(set(keys))):
        query = sa.select(records.c.key, records.c.forgotten).where(
            *is_erased, records.c.key.in_(some)
        )
        for key, serial in connection.execute(query):
            erased_at[key] = max(serial, erased_at.get(key, 0))
    return erased_at


def _after_erasures(
    connection: sa.Connection, model: str, new: Sequence[NewEvent]
) -> list[NewEvent]:
    """Drop the events that predate their user's erasure or are retries of erased events."""
    keys = keys_of([event.user_id for event in new]).tolist()
    erased_at = _erasures(connection, model, keys)
    if not erased_at:
        return list(new)

    pairs = list(zip(new, keys, strict=True))
    identities = [event.identity for event, key in pairs if key in erased_at and event.event_id]
    query = sa.select(erased_events.c.event_id).filter_by(model=model)
    resent = set(connection.scalars(query.where(erased_events.c.event_id.in_(identities))))

    def is_older(event: NewEvent, serial: int) -> bool:
        is_dated = (
            event.earliest_time is not None and event.earliest_time * SERIALS_A_SECOND < serial
        )
        return is_dated or event.identity in resent

    return [
        event for event, key in pairs if not (key in erased_at and is_older(event, erased_at[key]))
    ]


def _users_after(model: str, after: int) -> sa.Select:
    users = tables.people.c
    is_later = (events.c.model == model, events.c.user_key == users.key, events.c.serial > after)
    return sa.select(users.id).where(
        users.model == model, people.IS_CURRENT, sa.exists().where(*is_later)
    )


def _events_between(model: str, after: int, until: int) -> sa.Select:
    query = sa.select(*_PAGE_COLUMNS).where(events.c.model == model)
    return query.where(events.c.serial > after, events.c.serial <= until)


def _stored_records(
    connection: sa.Connection, model: str, subject: Subject, keys: Sequence[int]
) -> dict[int, StoredRecord]:
    stored = {}
    query = _RECORDS.where(records.c.model == model, records.c.subject == subject)
    for some in people.in_batches(keys):
        for row in connection.execute(query.where(records.c.key.in_(some))).mappings():
            stored[row["key"]] = StoredRecord.of_row(row)
    return stored

"""Validates incoming live data and converts it for the log. One bad value rejects its batch."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import compress
from typing import Any

import numpy as np

from embeddings.keys import canonical_id, id_key, is_among, keys_of
from recommender.config.job import JobSpec
from recommender.data.dominance import NO_PERSON
from recommender.data.event_names import FAILED, SHOWN, UNDO, kind_of
from recommender.data.frame import Column, Frame, fold
from recommender.data.values import parse_time, time_zone
from recommender.errors import ForbiddenError, InputError, quoted, suggest
from recommender.features.conditions import main_labels
from recommender.features.encoding import unreadable_values
from recommender.features.from_job import clock_timezone, earliest_timezone
from recommender.features.schema import Schema
from recommender.log.visitors import as_user, is_visitor
from recommender.store.item_times import read_item_time
from recommender.store.live_log import Fields, Subject, type_in_job
from service.live.list_ids import read_list_id
from service.live.log import LiveLog
from service.live.records import NewEvent, RecordChange
from service.live.sign_ins import NewSignIn
from service.registry.loaded import LoadedModel

MAX_ID_LENGTH = 512
MAX_NAME_LENGTH = 200
MAX_VALUE_LENGTH = 100_000
MAX_CONTEXT_LENGTH = 4000  # as JSON
_LAST_TIME = 2.5e11  # in the year 9892, so that "9999-12-31" stays a date in every zone
_REPORTED = 100  # the most names in each list of a reply
Given = Mapping[str, Any]


@dataclass(frozen=True)
class EventsTaken:
    """The reply to a batch of events."""

    accepted: int
    duplicates: int
    erased: int
    unknown_items: list[str]
    unknown_types: list[str]
    unknown_lists: list[str]


@dataclass(frozen=True)
class ChangesTaken:
    """The reply to a batch of item or user changes."""

    accepted: int
    new_fields: list[str]
    new_items: list[str]


def read_events(
    given: Sequence[Given], job: JobSpec | None, placeholders: Collection[str] = NO_PERSON
) -> list[NewEvent]:
    """Validate and convert the events of a request.

    `job` is the model's job, if known. `placeholders` are the ids that stand for no user.
    """
    now = round(time.time(), 3)
    zone = time_zone((job and clock_timezone(job)) or "UTC")
    earliest_zone = time_zone(earliest_timezone(job))
    types = job.event.weights if job and job.event else None
    events = []
    for number, event in enumerate(given):
        try:
            moment = event.get("time")
            user, visitor = _person(event, placeholders)
            read = NewEvent(
                user,
                required_id(event["item"], "item"),
                now if moment is None else min(_time(moment, zone), now),
                optional_id(event.get("type"), "type"),
                optional_id(event.get("basket"), "basket"),
                optional_id(event.get("id"), "id"),
                optional_id(event.get("list"), "list"),
                event.get("value"),
                event.get("position"),
                _context(event.get("context")),
                None if moment is None else _earliest(moment, earliest_zone),
                visitor,
            )
            if types and read.type is None:
                raise InputError(f"is required by this model. {suggest('', types)}", "type")
        except InputError as error:
            raise InputError(error.message, f"events[{number}].{error.field}") from None
        events.append(read)
    return events


def _person(given: Given, placeholders: Collection[str]) -> tuple[str, str | None]:
    """Return the user id of an event, and its visitor id if the event is also a sign-in."""
    user = optional_id(given.get("user"), "user")
    visitor = as_user(optional_id(given.get("visitor"), "visitor"))
    if user and not (user.casefold() in placeholders or is_visitor(user)):
        return user, visitor
    if id := visitor or user:
        return id, None
    is_given = "user" in given or "visitor" in given
    raise InputError("is blank." if is_given else "is required, unless `visitor` is given.", "user")


def read_sign_in(given: Given, placeholders: Collection[str]) -> NewSignIn | None:
    """Return the sign-in in a message, or None unless it has both an account and a visitor."""
    user, visitor = _person(given, placeholders)
    now, moment = round(time.time(), 3), given.get("time")
    return (
        NewSignIn(visitor, now if moment is None else min(_time(moment, UTC), now), user)
        if visitor
        else None
    )


def from_browser(
    events: Sequence[NewEvent], name: str, model: LoadedModel
) -> tuple[list[NewEvent], list[str]]:
    """Return the events that a browser token may send, and the ids of the unknown items.

    Anyone can get a token, so its events are restricted. Events for unknown items are dropped,
    because they would add items to other people's lists. `context` may name only the job's context
    features. A list id is ignored unless that list was served to the same person.
    """
    schema, catalogue = model.schema, model.served.data.catalogue
    assert catalogue is not None
    of_occasion = set(map(fold, schema.occasion_columns))
    is_known = catalogue.find(keys_of([event.item_id for event in events])) >= 0
    kept = []
    for number, event in enumerate(events):
        if not of_occasion.issuperset(map(fold, json.loads(event.context or "{}"))):
            message = "a token may send only the job's context features."
            raise ForbiddenError(message, f"events[{number}].context")
        read = read_list_id(name, event.list_id or "")
        own = {
            model.split_unit(each, None)[0] for each in (event.user_id, event.visitor_id) if each
        }
        if read and read[0].user_key not in (*own, id_key(event.user_id)):
            event = event._replace(list_id=None)
        kept.append(event)
    _check_contexts(schema, kept)  # before filtering, so that errors give the right index
    unknown = dict.fromkeys(event.item_id for event in compress(events, ~is_known))
    return list(compress(kept, is_known)), list(unknown)


def record_events(
    log: LiveLog, name: str, events: Sequence[NewEvent], model: LoadedModel | None
) -> EventsTaken:
    """Append events to the log. Return the counts, and any unknown items, types and list ids."""
    if model:
        _check_contexts(model.schema, events)
    accepted, erased = log.add_events(name, events) if events else (0, 0)
    items: list[str] = []
    types: list[str] = []
    if model:
        catalogue = model.served.data.catalogue
        assert catalogue is not None
        ids = list(dict.fromkeys(event.item_id for event in events))
        items = [ids[place] for place in (catalogue.find(keys_of(ids)) < 0).nonzero()[0]]
    if model and model.spec.event:
        given = sorted({str(type_in_job(model.spec, event.type)) for event in events})
        types = [name for name in given if name not in (SHOWN, *model.spec.event.weights)]
    elif model and model.schema.task == "binary":
        given = sorted({each.type for each in events if each.type and kind_of(each.type) != SHOWN})
        if model.spec.reads_types_as_labels:
            given = [name for name in given if kind_of(name) in (UNDO, FAILED)]
        types = [
            given[place] for place in np.flatnonzero(np.isnan(main_labels(model.schema, given)))
        ]
    list_ids = dict.fromkeys(event.list_id for event in events if event.list_id)
    lists = [id for id in list_ids if read_list_id(name, id) is None]
    unknown = [names[:_REPORTED] for names in (items, types, lists)]
    return EventsTaken(accepted, len(events) - accepted - erased, erased, *unknown)


def _context(given: Given | None) -> str | None:
    if not given:
        return None
    text = json.dumps(_fields(given, "context"), ensure_ascii=False)
    return _storable(text, MAX_CONTEXT_LENGTH, "context")


def _check_contexts(schema: Schema, events: Sequence[NewEvent]) -> None:
    """Raise InputError if a feature cannot parse its value. Other names stay for later jobs."""
    numbers = {
        event.context: number
        for number, event in reversed(list(enumerate(events)))
        if event.context
    }
    rows = [
        {schema.spellings.get(fold(name), name): value for name, value in json.loads(text).items()}
        for text in numbers
    ]
    for row, name, reason in unreadable_values(schema, rows):
        raise InputError(f"{reason}.", f"events[{list(numbers.values())[row]}].context.{name}")


def record_changes(
    log: LiveLog, name: str, subject: Subject, given: Sequence[Given], model: LoadedModel | None
) -> ChangesTaken:
    changes = []
    zone = time_zone((model and model.schema.events.timezone) or "UTC")
    for number, entry in enumerate(given):
        try:
            id = required_id(entry["id"], "id")
            fields = _fields(entry.get("fields") or {}, "fields")
            changes.append(RecordChange(id, fields, entry.get("hidden"), _period(entry, zone)))
        except InputError as error:
            raise InputError(error.message, f"{subject}s[{number}].{error.field}") from None
    new_names = _check_against(model, subject, changes) if model else []
    new_items = []
    if model and subject == "item":
        new_items = _new_items(model, list(dict.fromkeys(change.id for change in changes)))
    if changes:
        log.change(name, subject, changes)
    return ChangesTaken(len(changes), new_names[:_REPORTED], new_items[:_REPORTED])


def _period(item: Given, zone: tzinfo) -> dict[str, float | None]:
    """Return the availability times that an item sets. An end date includes that whole day."""
    period: dict[str, float | None] = {}
    for name in ("available_from", "available_until"):
        moment = item.get(name)
        if moment is not None:
            seconds = min(_time(moment, zone, name), _LAST_TIME)
            if name == "available_until" and _is_iso(moment) and len(moment) == len("2030-01-31"):
                seconds = (datetime.fromtimestamp(seconds, zone) + timedelta(days=1)).timestamp()
            period[name] = seconds
        elif name in item:
            period[name] = None
    return period


def _new_items(model: LoadedModel, ids: list[str]) -> list[str]:
    """Return the ids that the live version lacks or does not list, which a write will add."""
    data = model.served.data
    assert data.catalogue is not None
    positions = data.catalogue.find(keys_of(ids))
    return list(compress(ids, (positions < 0) | is_among(positions, data.item_changes.unlisted)))


def _check_against(model: LoadedModel, subject: Subject, changes: list[RecordChange]) -> list[str]:
    schema = model.schema
    id_column = str(schema.item if subject == "item" else schema.user)
    columns = (
        model.stored.data.stored_item_columns if subject == "item" else schema.user_column_names
    )
    by_fold = {fold(column): column for column in [*columns, id_column]}
    given_names = dict.fromkeys(name for change in changes for name in change.fields)
    spellings = {name: by_fold.get(fold(name)) for name in given_names}
    rows = [
        {spellings[name] or "": value for name, value in change.fields.items()}
        for change in changes
    ]
    for number, row in enumerate(rows):
        if id_column in row and canonical_id(row[id_column]) != changes[number].id:
            field = f"{subject}s[{number}].fields.{id_column}"
            raise InputError(f"is the {subject}'s id, and differs from `id`.", field)
    unreadable = next(unreadable_values(schema, rows), None)
    if unreadable:
        number, name, reason = unreadable
        raise InputError(f"{reason}.", f"{subject}s[{number}].fields.{name}")
    if schema.item_time and subject == "item":
        frame = Frame(
            len(rows), {schema.item_time: Column([row.get(schema.item_time) for row in rows])}
        )
        read_item_time(schema, frame)
        for number, (name, reason) in frame.problems.items():
            raise InputError(f"{reason}.", f"items[{number}].fields.{name}")
    return [name for name, spelling in spellings.items() if spelling is None]


def required_id(value: object, field: str) -> str:
    text = optional_id(value, field)
    if text is None:
        raise InputError("is blank.", field)
    return text


def optional_id(value: object, field: str) -> str | None:
    text = None if value is None else canonical_id(value)
    return text and _storable(text, MAX_ID_LENGTH, field)


def _storable(text: str, limit: int, field: str) -> str:
    if len(text) > limit:
        raise InputError(f"has more than {limit:,} characters.", field)
    if "\x00" in text:  # PostgreSQL cannot store it in text
        raise InputError("holds a zero byte.", field)
    return text


def _is_iso(value: object) -> bool:
    return isinstance(value, str) and value[4:5] == "-"


def _time(value: str | float, zone: tzinfo, field: str = "time") -> float:
    """Parse an ISO 8601 or epoch time into epoch seconds. Reject ambiguous forms.

    The result is rounded to milliseconds, a precision that is preserved when a job reads the event.
    """
    seconds = -1.0
    with suppress(ValueError, OverflowError):
        if _is_iso(value):
            moment = datetime.fromisoformat(str(value))
            seconds = (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
        elif float(value) >= 1e8:  # smaller may be 20240131 or a spreadsheet's day count
            seconds = parse_time(value, "epoch")
    if not seconds >= 0:
        reason = "should be an ISO 8601 time from 1970 on, or epoch seconds or milliseconds"
        raise InputError(f"{reason}, not {quoted(value)}.", field)
    return round(seconds, 3)


def _earliest(value: str | float, zone: tzinfo) -> float:
    with suppress(InputError):  # in that zone, early 1 January 1970 is before the epoch
        return _time(value, zone)
    return 0.0


def _fields(given: Given, key: str) -> Fields:
    fields: Fields = {}
    for name, value in given.items():
        field = f"{key}.{name}"
        if not _storable(name, MAX_NAME_LENGTH, field).strip():
            raise InputError("has a blank name.", key)
        text = _as_text(value, field)
        fields[name] = text and _storable(text, MAX_VALUE_LENGTH, field)
    if len(set(map(fold, fields))) < len(fields):
        raise InputError("names one field twice, in different case or spacing.", key)
    return fields


def _as_text(value: object, field: str) -> str | None:
    """Return a field's value as the text that a side table would hold, or None if it is blank."""
    if isinstance(value, str):
        return value if value.strip() else None
    members = value if isinstance(value, list) else [value]
    if any(isinstance(member, list | dict) for member in members):
        raise InputError("should be text, a number, true, false, null or a list of them.", field)
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return canonical_id(value)

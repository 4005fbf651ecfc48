"""Looks up a model's users, in both its version and its live log."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.keys import id_key, keys_of
from recommender.data.event_names import DEFAULT_WEIGHTS, default_type
from recommender.data.frame import Column, Frame
from recommender.errors import NotFoundError
from recommender.inference.audience import likeliest_users
from recommender.inference.lists.selection import IdFinder
from recommender.inference.live.data import LiveData
from recommender.log.histories import Histories
from recommender.log.live_events import LONGEST_HISTORY
from recommender.log.visitors import is_visitor
from recommender.store import layout
from recommender.store.live_log import Fields
from recommender.store.manifest import DamagedError
from recommender.store.side_tables import KEY_COLUMN
from service.live.log import LiveLog
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry

_MATCHES_A_COLUMN = 2000  # twice the largest `limit`, as some matches may have no history


class _Entry(NamedTuple):
    item: str | None
    time: float | None
    type: str | None
    label: float | None = None


@dataclass(frozen=True)
class UserProfile:
    """A user's history and fields, as the API returns them."""

    id: str
    history: list[dict[str, object]]
    fields: Fields


@dataclass(frozen=True)
class FoundUser:
    """One result of a user search, as the API returns it."""

    id: str
    fields: Fields


@dataclass(frozen=True)
class FoundAudience:
    """The users likeliest to want some items, and the item ids that the model does not know."""

    users: list[dict[str, object]]
    unknown: list[str]


def audience(
    log: LiveLog, model: LoadedModel, items: Sequence[object], count: int
) -> FoundAudience:
    """Return the accounts that are likeliest to want any of the items.

    Anonymous visitors are left out, because they cannot be contacted.
    """
    recommender = model.recommender
    served = recommender.served
    served.data.require_positives("items")
    finder = IdFinder(served.data)
    positions = finder.rising(items)
    if not len(positions):
        raise NotFoundError(f"{model.name} knows none of these items.", "items")
    positions = products = recommender.whole_products(positions)
    if served.schema.variant_of:
        products = recommender.columns.product_keys()[positions]
    keys, scores = likeliest_users(served, positions, np.unique(products, return_inverse=True)[1])
    found: list[dict[str, object]] = []
    start, size = 0, 2 * count
    while len(found) < count and start < len(keys):
        some = keys[start : start + size]
        ids = _stored_ids(model, some)
        ids |= log.ids_of(model.name, [key for key in some.tolist() if key not in ids])
        ranked = zip(
            map(ids.get, some.tolist()), scores[start : start + size].tolist(), strict=True
        )
        found += [{"id": id, "score": score} for id, score in ranked if id and not is_visitor(id)]
        start, size = start + size, 8 * size
    return FoundAudience(found[:count], finder.unknown)


def _stored_ids(model: LoadedModel, keys: np.ndarray) -> dict[int, str]:
    ids: dict[int, str] = {}
    for batch in pq.ParquetFile(model.folder / layout.USERS).iter_batches():
        has_keys = KEY_COLUMN in batch.column_names  # format 7 added them
        theirs = np.asarray(batch[KEY_COLUMN]) if has_keys else keys_of(batch.column(0).to_pylist())
        is_wanted = np.isin(theirs, keys)
        ids.update(
            zip(
                theirs[is_wanted].tolist(),
                batch.column(0).filter(is_wanted).to_pylist(),
                strict=True,
            )
        )
    return ids


def search(log: LiveLog, model: LoadedModel, text: str, limit: int) -> list[FoundUser]:
    """Return the user with exactly this id, and then those whose id contains `text`."""
    ids: list[str] = []
    if text:
        with suppress(NotFoundError):
            ids.append(profile(log, model, text).id)
    ids += _stored_users_containing(model, text, limit)
    if len(ids) <= limit:
        ids += log.users_containing(model.name, model.manifest.live.events_until, text, limit)
    return [FoundUser(id, _fields(model, id)) for id in list(dict.fromkeys(ids))[:limit]]


def search_fields(log: LiveLog, model: LoadedModel, text: str, limit: int) -> list[FoundUser]:
    """Return the users who have the text in a side-table column or a live field, such as a name."""
    data, wanted = model.served.data, text.lower()

    def has_text(fields: Fields) -> bool:
        return any(wanted in value.lower() for value in fields.values() if value)

    keys: list[int] = []
    for side, table in zip(model.schema.sides, data.sides, strict=True):
        for name in table.columns if side.key == model.schema.user else ():
            is_match = pc.match_substring(table.table[name], text, ignore_case=True)
            keys += table.keys[np.asarray(is_match.fill_null(False))][:_MATCHES_A_COLUMN].tolist()
    if isinstance(data, LiveData):
        by_key = data.user_fields.by_key.copy()  # the follower's thread may add to it
        live = (key for key, fields in by_key.items() if has_text(fields))
        keys += islice(live, limit)
    if not keys:
        return []
    keys = list(dict.fromkeys(keys))
    ids = _stored_ids(model, np.array(keys, np.int64))
    ids |= log.ids_of(model.name, [key for key in keys if key not in ids])
    # A live change or an erasure may have replaced the value that matched.
    current = (FoundUser(ids[key], _fields(model, ids[key])) for key in keys if key in ids)
    return list(islice((user for user in current if has_text(user.fields)), limit))


def _stored_users_containing(model: LoadedModel, text: str, limit: int) -> list[str]:
    found: list[str] = []
    for batch in pq.ParquetFile(model.folder / layout.USERS).iter_batches():
        ids = batch.column(0)
        matches = ids.filter(pc.match_substring(ids, text, ignore_case=True)).to_pylist()
        is_forgotten = model.served.data.is_forgotten(keys_of(matches))
        found += np.array(matches, object)[~is_forgotten].tolist()
        if len(found) >= limit:
            break
    return found[:limit]


def profile(log: LiveLog, model: LoadedModel, user: str) -> UserProfile:
    """Return a user's stored and live history, and their fields.

    The history includes recorded events that this version does not use.
    """
    recorded = log.events_of(model.name, user, model.manifest.live.events_until, LONGEST_HISTORY)
    recorded.sort(key=lambda event: event.time)
    entries = _stored_entries(model, user)
    # Without `event`, a version stores an event's type only if its weight differs from that of a
    # row in the training files.
    stored = {(entry.item, entry.time, entry.type) for entry in entries}
    seen = set()
    for event in recorded:
        is_binary = model.schema.task == "binary"
        kind = event.type if model.spec.event else None if is_binary else default_type(event.type)
        as_stored = (event.item_id, event.time, kind)
        identity = (*as_stored, event.type if is_binary else None)
        if as_stored not in stored and identity not in seen:
            seen.add(identity)
            entries.append(_Entry(event.item_id, event.time, event.type))
    if model.schema.events.has_clock:
        entries.sort(key=lambda entry: entry.time or 0.0)

    fields = _fields(model, user)
    if not (entries or fields):
        raise NotFoundError(f"{model.name} knows nothing of this user.")
    return UserProfile(user, _shown(entries[-LONGEST_HISTORY:]), fields)


def _shown(entries: list[_Entry]) -> list[dict[str, object]]:
    return [entry._asdict() | {"time": _iso(entry.time)} for entry in entries]


def visitors_of(log: LiveLog, registry: Registry, name: str, user: str) -> set[int] | None:
    """Return the keys of a user's visitors, live and stored, or None for an unknown user."""
    key, visitors = id_key(user), log.visitors_of(name, user)
    is_known = bool(log.ids_of(name, [key]))
    for folder in registry.live_then_newest(name)[:2]:
        # A damaged version must not stop an erasure.
        with suppress(DamagedError, OSError, ValueError):
            _hold = registry.fetch(folder)
            if (folder / layout.VISITORS).exists():
                pairs = pq.read_table(folder / layout.VISITORS, filters=[("user", "=", key)])
                visitors.update(pairs["visitor"].to_pylist())
            is_known |= Histories(folder / layout.HISTORIES).find(np.array([key]))[0] >= 0
    return visitors if visitors or is_known else None


def recorded_profile(log: LiveLog, name: str, user: str) -> UserProfile:
    """Return a user's profile from the live log alone, for a model that has no version yet."""
    events = sorted(log.events_of(name, user, 0, LONGEST_HISTORY), key=lambda event: event.time)
    history = _shown([_Entry(each.item_id, each.time, each.type) for each in events])
    fields = {field: value for field, value in log.fields_of(name, user).items() if value}
    if not (history or fields):
        raise NotFoundError(f"{name} knows nothing of this user.")
    return UserProfile(user, history, dict(fields))


def _stored_entries(model: LoadedModel, user: str) -> list[_Entry]:
    data = model.served.data
    histories = data.histories
    if histories is None or data.catalogue is None:
        return []
    keys = [] if data.is_forgotten(keys_of([user]))[0] else [id_key(user)]
    keys += data.accounts.adopted(id_key(user)) if isinstance(data, LiveData) else []
    entries = histories.entries(histories.find(np.array(keys, np.int64))).ids[-LONGEST_HISTORY:]
    items = data.catalogue.ids(histories.items[entries])
    times: list[float | None] = [None] * len(entries)
    if model.schema.events.has_clock and histories.times is not None:
        times = [round(time, 3) for time in histories.times[entries].tolist()]
    types: list[str | None] = [None] * len(entries)
    if histories.types is not None:
        names = {id_key(name): name for name in model.schema.events.weights or DEFAULT_WEIGHTS}
        types = [names.get(key) for key in histories.types[entries].tolist()]
    labels: list[float | None] = [None] * len(entries)
    if histories.labels is not None:
        # Convert through text, so that the float32 3.7 is not shown as 3.700000047.
        labels = [
            None if np.isnan(each) else float(str(each)) for each in histories.labels[entries]
        ]
    elif model.schema.task == "binary" and histories.weights is not None:
        labels = histories.is_positive(entries).astype(float).tolist()
    return list(map(_Entry, items, times, types, labels))


def _fields(model: LoadedModel, user: str) -> Fields:
    data = model.served.data
    names = model.schema.user_column_names
    frame = data.joiner(names)(Frame(1, {str(model.schema.user): Column([user])}))
    fields = {name: frame.texts(name)[0] for name in names}
    if isinstance(data, LiveData):
        fields |= data.user_fields.by_key.get(id_key(user), {})
    return {name: value for name, value in fields.items() if value}


def _iso(time: float | None) -> str | None:
    if time is None:
        return None
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")


def all_users(log: LiveLog, model: LoadedModel, at_once: int) -> Iterator[list[str]]:
    """Yield account ids in batches: the version's, except erased ones, and then new live users."""
    data = model.served.data
    assert data.histories is not None
    for batch in pq.ParquetFile(model.folder / layout.USERS).iter_batches(at_once):
        users = np.array(batch.column(0).to_pylist(), object)
        remembered = users[~data.is_forgotten(keys_of(users.tolist()))].tolist()
        remembered = list(filterfalse(is_visitor, remembered))
        if remembered:
            yield remembered
    recorded = log.users_after(model.name, model.manifest.live.events_until)
    recorded = list(filterfalse(is_visitor, recorded))
    keys = keys_of(recorded)
    is_new = (data.histories.find(keys) < 0) | data.is_forgotten(keys)
    newcomers = sorted(np.array(recorded, object)[is_new].tolist())
    for start in range(0, len(newcomers), at_once):
        yield newcomers[start : start + at_once]

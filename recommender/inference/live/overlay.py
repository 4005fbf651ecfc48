"""Applies a model's live log to one of its versions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.keys import distinct, is_among
from recommender.inference.live.catalogue import LiveCatalogue
from recommender.inference.live.data import LiveData
from recommender.inference.live.fields import LiveFields, newer_than_tables
from recommender.inference.live.reading import Arrivals
from recommender.inference.live.sign_ins import (
    Accounts,
    adopted_events,
    adopting,
    stored_as_live,
    take_claimed,
)
from recommender.inference.live.sums import LiveSums
from recommender.inference.served import ServedModel
from recommender.log.clock import LiveCounts
from recommender.log.counts import RunningCounts
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.links import Links
from recommender.log.live_events import SERIALS_A_SECOND, EventArrays, LiveEvents
from recommender.log.visitors import SignIn
from recommender.log.votes import with_withdrawals
from recommender.models.protocols import LiveUpdate
from recommender.store.forgotten import ForgottenUsers
from recommender.store.item_times import ItemTimes
from recommender.store.live_log import LiveRecord, LogMark
from recommender.store.manifest import Manifest
from recommender.store.side_tables import SideTable

MAX_ITEMS_FROM_EVENTS = 250_000  # further new items are added only by the next job
_KEPT_SHARE = 0.9  # on overflow, keep this share of `max_events`, so that trimming is rare
_NO_KEYS = np.empty(0, np.int64)


@dataclass(frozen=True)
class OverlaySize:
    """The size of the data that an overlay holds."""

    events: int = 0
    items: int = 0
    users: int = 0
    bytes: int = 0
    """The memory used by the events, their links and the fields."""
    full: bool = False
    """Whether old events have been dropped to stay within the limit."""


class Overlay:
    """Applies live changes on one thread, and returns a new `ServedModel` after each batch.

    A returned model is not modified, so a request needs no lock, and sees one catalogue from start
    to end. Only fields and counts can change during a request. If `apply` raises an error that does
    not come from iterating over `pages`, discard the overlay and create a new one.
    """

    def __init__(self, stored: ServedModel, mark: LogMark, max_events: int) -> None:
        data = stored.data
        schema = data.schema
        assert data.catalogue is not None and data.histories is not None
        self._stored = self._served = stored
        self._mark = mark
        self._max_events = max_events
        half_lives = stored.half_lives
        self._counts = LiveCounts(
            data.histories, data.last_part, schema.events.has_clock, half_lives.counts
        )
        self._sums = LiveSums(half_lives, self._counts.newest)
        self._takes_new_items = all(family.takes_new_items for family in stored.families.values())
        self._room_for_items = MAX_ITEMS_FROM_EVENTS if self._takes_new_items else 0
        self._is_full = False
        item_fields = LiveFields(schema, str(schema.item), data.item_column_names)
        self._catalogue = LiveCatalogue(data.catalogue, item_fields)
        self._data = LiveData(
            schema,
            data.sides,
            self._catalogue,
            data.histories,
            item_fields=item_fields,
            user_fields=LiveFields(schema, str(schema.user), schema.user_column_names),
            changes=data.item_changes,
            times=data.item_times,
            events=LiveEvents(),
            clock=None,
            forgotten=_NO_KEYS,
            accounts=Accounts(),
            withdrawn=data.window_counts,
            count_revision=0,
            last_part=data.last_part,
        )

    @property
    def size(self) -> OverlaySize:
        data = self._data
        held = (data.events, self._sums.links, data.item_fields, data.user_fields)
        return OverlaySize(
            events=len(data.events),
            items=len(data.item_fields.by_key),
            users=len(data.user_fields.by_key),
            bytes=sum(each.bytes for each in held),
            full=self._is_full,
        )

    def apply(
        self,
        pages: Iterable[Arrivals],
        records: Sequence[LiveRecord] = (),
        sign_ins: Sequence[SignIn] = (),
    ) -> ServedModel:
        """Apply a batch of changes, and return the model's new state.

        Pages and sign-ins must follow those of the previous call. A record may be given repeatedly.
        """
        arrivals = list(pages)
        users = [record for record in records if record.subject == "user"]
        forgotten = ForgottenUsers.of(users)
        # Subtract these users' old sums first, while their old events and fields can still be read.
        signing = [key for each in sign_ins for key in (each.visitor, each.user)]
        rewritten = np.unique(np.array([*(record.key for record in users), *signing], np.int64))
        self._sums.change(rewritten, before=self._served.data, after=None)

        item_count = len(self._catalogue)
        items = [record for record in records if record.subject == "item"]
        groups = self._count_groups(items)
        changed = self._change_items(items)
        self._note_regrouped(items, groups)
        self._add_items({key: id for each in arrivals for key, id in each.new_items.items()})
        self._change_users(users, forgotten.since(self._mark.read_until).keys)
        arrived = EventArrays.concat([each.events for each in arrivals])
        self._add_events(arrived, forgotten, sign_ins, self._catalogue.keys[item_count:], rewritten)
        return self._next_state(np.union1d(changed, np.arange(item_count, len(self._catalogue))))

    def _count_groups(self, items: list[LiveRecord]) -> np.ndarray:
        """Return [columns, items]: the keys of the item values that `count` features group by."""
        data, keys = self._data, np.array([record.key for record in items], np.int64)
        names = {name for count in data.schema.counts for name in count.sources}
        names = {name for name in names if data.schema.by_name[name].of_item} - {data.schema.item}
        groups = [data.item_values(name, keys) for name in sorted(names) if items]
        return np.array(groups, np.int64).reshape(len(groups), len(keys))

    def _note_regrouped(self, items: list[LiveRecord], before: np.ndarray) -> None:
        """Invalidate the window counts if an item that has live events has changed its group.

        Its live events then count under its current values, as they would after a restart.
        """
        moved = np.flatnonzero((self._count_groups(items) != before).any(axis=0)).tolist()
        keys = np.array([items[number].key for number in moved], np.int64)
        if moved and len(self._data.events.of_items(keys)):
            self._data = replace(self._data, count_revision=self._data.count_revision + 1)

    def _add_items(self, ids: dict[int, str]) -> None:
        """Add the items that events have named and the catalogue lacks, up to the limit."""
        keys = np.array(list(ids), np.int64)
        keys = keys[self._catalogue.find(keys) < 0][: self._room_for_items]
        if len(keys):
            self._room_for_items -= len(keys)
            self._catalogue = self._catalogue.with_items(keys, [ids[key] for key in keys.tolist()])
            no_flags = np.zeros(len(keys), bool)
            self._revise(
                self._catalogue.find(keys), no_flags, no_flags, np.full((len(keys), 2), np.nan)
            )

    def _revise(
        self,
        positions: np.ndarray,
        is_hidden: np.ndarray,
        is_unlisted: np.ndarray,
        periods: np.ndarray,
    ) -> None:
        """Record a new revision of these items' flags and times.

        `periods` is [positions, 2]: the start and the end of each item's availability.
        """
        data, item_count = replace(self._data, catalogue=self._catalogue), len(self._catalogue)
        times = ItemTimes(data.appearance_times(positions), *periods.T)
        self._counts.touched.append(positions)
        self._data = replace(
            data,
            changes=data.changes.after(positions, is_hidden, is_unlisted, item_count),
            times=data.times.with_items(item_count, positions, times),
        )

    def _change_items(self, records: list[LiveRecord]) -> np.ndarray:
        """Apply item records, and return the positions of the items whose features changed."""
        if not records:
            return _NO_KEYS
        keys = np.array([record.key for record in records], np.int64)
        new = np.flatnonzero(self._catalogue.find(keys) < 0)
        if len(new) and self._takes_new_items:
            ids = [str(records[number].id) for number in new.tolist()]
            self._catalogue = self._catalogue.with_items(keys[new], ids)
            added_at = (
                np.array([records[number].serial for number in new.tolist()]) / SERIALS_A_SECOND
            )
            self._sums.note_added(len(self._catalogue), self._catalogue.find(keys[new]), added_at)
        positions = self._catalogue.find(keys)
        is_hidden = np.array([record.hidden for record in records])[positions >= 0]
        is_unlisted = self._are_unlisted(records, positions)[positions >= 0]
        periods = np.array([(each.available_from, each.available_until) for each in records], float)
        periods, positions = periods[positions >= 0], positions[positions >= 0]

        before = self._feature_values(positions)
        self._data.item_fields.update(
            newer_than_tables(records, self._data, str(self._data.schema.item))
        )
        differs = [
            old != new for old, new in zip(before, self._feature_values(positions), strict=True)
        ]
        self._revise(positions, is_hidden, is_unlisted, periods)
        return np.asarray(positions[np.array(differs, bool)])

    def _are_unlisted(self, records: list[LiveRecord], positions: np.ndarray) -> np.ndarray:
        """Return bool [records]: whether each item is unlisted.

        An item that the item table lacks is listed only if its last live write is newer than the
        table.
        """
        listed_at = self._data.schema.listed_at
        if listed_at is None:
            return np.zeros(len(records), bool)
        stored = self._catalogue.stored
        is_lacking = (positions >= len(stored)) | is_among(positions, stored.unlisted)
        return np.asarray(is_lacking & [not record.is_newer(listed_at) for record in records])

    def _feature_values(self, positions: np.ndarray) -> list[tuple[object, ...]]:
        frame = self._data.join(self._catalogue.frame(positions))
        features = self._data.schema.item_features
        columns = [frame.texts(name) for feature in features for name in feature.columns]
        return list(zip(*columns, strict=True))

    def _change_users(self, records: list[LiveRecord], forgotten_keys: np.ndarray) -> None:
        """Apply user records. Clear a forgotten user's stored fields, unless set again since."""
        if not records:
            return
        fields = self._data.user_fields
        forgotten = set(forgotten_keys.tolist())
        blanks = dict.fromkeys(fields.known)
        fields.update(
            [
                replace(each, fields=blanks | each.fields) if each.key in forgotten else each
                for each in newer_than_tables(records, self._data, fields.id_column)
            ]
        )
        self._hide_stored(forgotten_keys)

    def _hide_stored(self, user_keys: np.ndarray) -> None:
        """Stop reading these users' stored events, and take them out of the counts."""
        data = self._data
        withdrawn = data.withdrawn
        if data.schema.counts:
            new = np.setdiff1d(user_keys, data.forgotten)
            events = stored_as_live(self._stored.data.log, new, new, np.zeros_like(new))
            log = replace(withdrawn.log, live=withdrawn.log.live.with_events(events))
            withdrawn = replace(withdrawn, log=log)
        forgotten = np.union1d(data.forgotten, user_keys)
        self._data = replace(data, forgotten=forgotten, withdrawn=withdrawn)

    def _add_events(
        self,
        arrived: EventArrays,
        forgotten: ForgottenUsers,
        sign_ins: Sequence[SignIn],
        new_items: np.ndarray,
        rewritten: np.ndarray,
    ) -> None:
        """Apply new events, erasures and sign-ins to the events, the counts and the sums.

        The users in `rewritten` have already been subtracted from the sums.
        """
        counts = self._counts
        held = self._data.events

        def count(events: EventArrays, sign: int = 1) -> None:
            counts.add(len(self._catalogue), self._catalogue.find(events.items), events, sign)

        waiting = held.of_items(new_items) if len(new_items) else EventArrays.concat([])
        count(waiting)

        def is_erased(events: EventArrays) -> np.ndarray:
            return forgotten.had_rows(events.users, events.serials / SERIALS_A_SECOND)

        erased = held.remove(forgotten.keys, is_erased)
        claimed, accounts = take_claimed(held, sign_ins)
        if len(claimed):
            counts.advance(claimed, -1)
            count(claimed, -1)
        adopted = self._sign_in(sign_ins, forgotten)
        arrived = EventArrays.concat([claimed.with_users(accounts), arrived])
        # Some events may have been read just before their user was erased.
        arrived = with_withdrawals(held.unseen(arrived.take(~is_erased(arrived))), self._data.log)
        arrived = EventArrays.concat([adopted.take(~is_erased(adopted)), arrived])
        changed_users, before = np.append(arrived.users, waiting.users), self._served.data
        events = held.with_events(arrived)

        is_over = len(events) > self._max_events
        if is_over:
            events = events.last(max(1, int(_KEPT_SHARE * self._max_events)))
            self._is_full = True
        if is_over or counts.is_newest_among(erased):
            counts.reset()
            self._sums.forget_events()
            arrived = EventArrays.concat(events.parts)
            with_fields = np.array(list(self._data.user_fields.by_key), np.int64)
            changed_users, before = np.append(arrived.users, with_fields), self._stored.data
            rewritten = _NO_KEYS
        elif len(erased):
            counts.advance(erased, -1)
            count(erased, -1)
        counts.advance(arrived)
        count(arrived)
        self._data = replace(self._data, events=events, clock=counts.clock)
        self._sums.advance(counts.newest)
        self._sums.change(np.setdiff1d(changed_users, rewritten), before, self._data)
        self._sums.change(rewritten, before=None, after=self._data)

    def _sign_in(self, sign_ins: Sequence[SignIn], forgotten: ForgottenUsers) -> EventArrays:
        """Hide the stored histories of visitors who signed in, and return them as live events."""
        firsts = (
            adopting(self._served.data.log, sign_ins, self._mark.read_until) if sign_ins else []
        )
        self._data.accounts.add(sign_ins, firsts)
        self._data.accounts.forget(forgotten)
        if firsts:
            self._hide_stored(np.array([each.visitor for each in firsts], np.int64))
        return adopted_events(self._stored.data.log, firsts)

    def _next_state(self, described: np.ndarray) -> ServedModel:
        counts, sums = self._counts.counts, self._sums
        data = replace(self._data, catalogue=self._catalogue.with_live_counts(counts.row(0)))
        data.window_counts.prepare()
        elapsed = data.clock.elapsed if data.clock else 0.0
        exposure = sums.exposure(len(self._catalogue))
        touched = distinct(np.concatenate([described, *self._counts.touched]))
        self._counts.touched.clear()
        update = LiveUpdate(
            data, described, data.forgotten, touched, counts, sums.links, exposure, elapsed
        )
        self._served = self._served.following(update, self._stored)
        return self._served


def without_erased(
    stored: ServedModel, manifest: Manifest, records: Sequence[LiveRecord]
) -> ServedModel:
    """Return the model without its erased users. It is for a model with `user` but no `item`."""
    schema = stored.schema
    forgotten = ForgottenUsers.of(records).since(manifest.live.read_until)
    sides = [
        SideTable(forgotten.removed_from(side.table)) if info.key == schema.user else side
        for info, side in zip(schema.sides, stored.data.sides, strict=True)
    ]
    data = replace(stored.data, sides=sides)
    no_events = (_NO_KEYS, RunningCounts.zeros([]), Links.none(HalfLives()), Exposure.none(), 0.0)
    return stored.following(LiveUpdate(data, _NO_KEYS, forgotten.keys, *no_events), stored)

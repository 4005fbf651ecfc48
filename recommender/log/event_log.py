"""A version's stored and live events, and the histories and counts that are derived from them."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, is_among
from recommender.data.rows import EncodedRows
from recommender.features.schema import EventSettings
from recommender.log.clock import LogClock
from recommender.log.coded_array import Column
from recommender.log.counts import DecayedCounts
from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.histories import (
    SEEN_ONLY,
    Events,
    Histories,
    SplitPart,
    UserHistories,
    last_of_each,
    last_votes,
)
from recommender.log.identity import EventKeys, find_events
from recommender.log.live_events import EventArrays, LiveEvents
from recommender.log.recent_events import (
    HistoryRows,
    RecentEvents,
    bisect_each,
    newest_places,
    recent_entries,
    stored_events,
)
from recommender.tasks import HERE, MOST_TASKS, Tasks, in_shares

_USERS_AT_ONCE = 4096
_REPLAYED_DELAY = 30 * 86400
Total = TypeVar("Total")


class Items(Protocol):
    """The part of the catalogue that the log needs: each item's key, and its position by key."""

    keys: np.ndarray

    def find(self, keys: np.ndarray) -> np.ndarray: ...


class _Entries(NamedTuple):
    """The columns of some users' histories, each [entries]."""

    owners: np.ndarray
    items: np.ndarray
    strengths: np.ndarray
    times: np.ndarray
    types: np.ndarray
    baskets: np.ndarray
    contexts: np.ndarray


@dataclass(frozen=True)
class EventLog:
    """An immutable view of the log as of its newest event. New live events make a new view.

    Training, evaluation and serving all read it through the same methods, so that what is measured
    is what is served. In a log without timestamps, every live event comes after the stored ones.
    """

    settings: EventSettings
    stored: Histories
    items: Items
    live: LiveEvents = field(default_factory=LiveEvents)
    clock: LogClock | None = None
    """Set only if the log has timestamps and may receive live events."""
    forgotten: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The sorted keys of the users whose stored events must not be read."""
    last: int = SplitPart.TEST
    """The last `SplitPart` to read. Stored events of later parts are left out."""
    tasks: Tasks = HERE
    """Runs the tasks of a pass over all events."""

    def up_to(self, last: int) -> EventLog:
        """Return the log without the stored parts after `last`.

        The view is cached, so that its counts are computed only once.
        """
        if last == self.last:
            return self
        return self._views.setdefault(last, replace(self, last=last))

    @cached_property
    def _views(self) -> dict[int, EventLog]:
        return {}

    # Time. These methods need a log with timestamps.

    @property
    def now(self) -> float:
        """The timestamp of the newest event, which is treated as the current time."""
        return self.clock.newest if self.clock else self.stored.newest(self.last)

    @property
    def wall_time(self) -> float:
        """The server's time, minus the arrival delay if live events arrive over 30 days late.

        Such a delay means that an old log is being replayed as live events.
        """
        delay = self.clock.delay if self.clock else 0.0
        return time.time() - (delay if delay > _REPLAYED_DELAY else 0)

    def ages(self, times: np.ndarray) -> np.ndarray:
        return self.clock.ages(times) if self.clock else self.stored.ages(times, self.last)

    @property
    def liveness(self) -> float:
        """See `LogClock.liveness`."""
        return self.clock.liveness if self.clock else 0.0

    @cached_property
    def half_lives(self) -> HalfLives:
        """The half-lives that suit the stored events. A blend keeps those it was fitted with."""
        stored = self.stored
        if not self.settings.has_clock or stored.times is None:
            return HalfLives()
        entries = stored.sample_of_entries(self.last)
        entries = entries[stored.votes(self.last)[entries]]
        return HalfLives.choose(
            stored.items[entries], stored.ages(stored.times[entries], self.last)
        )

    # Histories.

    def stored_users(self, keys: np.ndarray) -> np.ndarray:
        """Return each user's index in `stored`, or -1 if the user is unknown or forgotten."""
        users = self.stored.find(keys)
        return np.where(is_among(keys, self.forgotten), -1, users) if len(self.forgotten) else users

    def histories(self, user_keys: np.ndarray) -> UserHistories:
        stored, settings = self.stored, self.settings
        found = stored.entries(self.stored_users(user_keys), last=self.last)
        entries = stored.items_of(found)

        def column(values: Column | None, absent: float, *width: int) -> np.ndarray:
            return (
                np.full((len(found.ids), *width), absent) if values is None else values[found.ids]
            )

        table = _Entries(
            entries.owners,
            entries.ids,
            stored.entry_strengths(found.ids),
            column(stored.times if settings.has_clock else None, -np.inf),
            column(stored.types, MISSING_KEY),
            column(stored.baskets, MISSING_KEY),
            column(stored.context_keys, MISSING_KEY, len(settings.context_columns)),
        )
        live_owners, live = self.live.of_users(user_keys)
        if len(live):
            table = self._merged(table, live_owners, live)
            entries = Bags(
                table.items, offsets_of(np.bincount(table.owners, minlength=len(user_keys)))
            )

        is_positive = table.strengths != SEEN_ONLY
        is_unweighted = stored.weights is None and (table.strengths[is_positive] == 1).all()
        events = Events(
            Bags(entries.ids, entries.offsets, None if is_unweighted else table.strengths),
            self.ages(table.times) if settings.has_clock else None,
            table.types,
        )
        is_impression = ~is_positive
        if is_impression.any():
            events = events.where(is_positive)
            is_impression = settings.are_impressions(table.types, is_positive)
        return UserHistories(
            entries,
            events,
            is_positive,
            is_impression,
            table.times,
            table.types,
            table.baskets,
            table.contexts,
        )

    def _merged(self, stored: _Entries, live_owners: np.ndarray, live: EventArrays) -> _Entries:
        """Merge stored and live entries, sorted by user and time. Ties keep the log's order."""
        added = _Entries(
            live_owners,
            self.items.find(live.items),
            live.strengths,
            live.times,
            live.types,
            live.baskets,
            live.contexts,
        )
        both = _Entries._make(map(np.concatenate, zip(stored, added, strict=True)))
        order = np.lexsort((both.times, both.owners))
        order = order[both.items[order] >= 0]
        if not self.settings.keeps_repeats:
            # For each user and item, keep the strongest event, the last event if it is negative
            # (such as a refund), and all impressions.
            strengths = both.strengths[order]
            is_kept = self.settings.are_impressions(both.types[order], strengths != SEEN_ONLY)
            others = np.flatnonzero(~is_kept)
            pairs = (both.owners << 32 | both.items)[order[others]]
            ranks = np.argsort(-strengths[others], kind="stable")
            lasts = others[last_of_each(pairs)]
            is_kept[others[ranks[np.unique(pairs[ranks], return_index=True)[1]]]] = True
            is_kept[lasts[strengths[lasts] == SEEN_ONLY]] = True
            order = order[is_kept]
        return _Entries._make(column[order] for column in both)

    def ignored(self, histories: UserHistories) -> Events | None:
        """Return `UserHistories.ignored` with their ages, or None if there are no impressions."""
        if not histories.is_impression.any():
            return None
        items, times = histories.ignored()
        return Events(items, self.ages(times) if self.settings.has_clock else None)

    def followed_by(self, events: Events, just_had: Bags) -> Events:
        """Return `events` with the items of a request's history, `just_had`, appended at age 0."""
        if len(just_had.ids) and not self.settings.keeps_repeats:
            pairs = just_had.owners << 32 | just_had.ids
            is_first = np.isin(np.arange(len(pairs)), np.unique(pairs, return_index=True)[1])
            just_had = just_had.where(
                is_first & ~np.isin(pairs, events.items.owners << 32 | events.items.ids)
            )
        if not len(just_had.ids):
            return events

        def joined(ours: np.ndarray, value: float) -> np.ndarray:
            added = just_had.with_ids(np.full(len(just_had.ids), value, ours.dtype))
            return events.items.with_ids(ours).joined(added).ids

        items = events.items.joined(just_had)
        ages = None if events.ages is None else joined(events.ages, 0)
        types = None if events.types is None else joined(events.types, MISSING_KEY)
        weights = joined(events.items.weights_or_ones, 1)
        return Events(Bags(items.ids, items.offsets, weights), ages, types)

    def user_blocks(self) -> list[np.ndarray]:
        """Return the keys of all users, in blocks with a bounded number of stored events."""
        blocks = [
            self.stored.users[users[0] : users[-1] + 1] for users in self.stored.user_blocks()
        ]
        live_users = np.unique(EventArrays.concat(self.live.parts).users)
        newcomers = live_users[self.stored.find(live_users) < 0]
        return [*blocks, newcomers] if len(newcomers) else blocks

    def all_events(self) -> Iterator[Events]:
        """Yield the positive events of all users, one block of `user_blocks` at a time."""
        return (self.histories(keys).events for keys in self.user_blocks())

    def contains(self, events: EventKeys, is_stamped: np.ndarray | bool = False) -> np.ndarray:
        """Return whether each event is stored already. See `find_events`."""
        stored = self.stored
        is_stored = np.zeros(len(events.users), bool)
        is_stamped = np.broadcast_to(is_stamped, len(is_stored))
        by_user = np.argsort(events.users)
        distinct, starts = np.unique(events.users[by_user], return_index=True)
        for block, rows in enumerate(np.split(by_user, starts[_USERS_AT_ONCE::_USERS_AT_ONCE])):
            keys = distinct[block * _USERS_AT_ONCE :][:_USERS_AT_ONCE]
            entries = stored.entries(stored.find(keys), last=self.last)
            details = (stored.times, stored.types, stored.event_ids)
            known = EventKeys(
                keys[entries.owners],
                self.items.keys[stored.items[entries.ids]],
                *(None if each is None else each[entries.ids] for each in details),
            )
            found = find_events(events.take(rows), known, self.settings.timezone, is_stamped[rows])
            is_stored[rows] = found >= 0
        return is_stored

    # Histories as input to a ranking model.

    def with_events_before(
        self,
        rows: EncodedRows,
        user_keys: np.ndarray,
        times: np.ndarray,
        length: int,
        just_had: np.ndarray | None = None,
        as_live: bool = False,
    ) -> HistoryRows:
        """Return the rows, each with its user's last `length` events before the row's time.

        A time of NaN means now, after all known events. `just_had` holds the item keys of a
        request's history, oldest first, which are added as the newest events of every row. With
        `as_live`, stored entries are treated as live events, which evaluation needs.
        """
        if (user_keys == user_keys[0]).all() and len(np.unique(times)) == 1:
            user_keys = user_keys[:1]
            times = times[:1]
        is_now = np.isnan(times)
        events = self._recent(user_keys, np.where(is_now, np.inf, times), length, as_live)
        if just_had is not None and len(just_had):
            newest = np.tile(just_had[::-1][:length], (len(times), 1))
            signs = np.ones(newest.shape, np.int8)
            added = RecentEvents(newest, signs, np.full(newest.shape, np.inf), signs == 0)
            events = added.after(events, by_time=False)
        ages = None
        if self.settings.has_clock:
            ages = np.nan_to_num(times)[:, None] - events.times
            from_now = is_now[:, None] & np.isfinite(events.times)
            ages[from_now] = self.ages(events.times[from_now])
        elif self.settings.marks_stored_events:
            ages = events.nominal_ages
        # A history is up to date if it has a live event, or if the row is within the stored log.
        is_current = as_live | ((events.signs != 0) & ~events.is_stored).any(axis=1)
        if self.settings.has_clock:
            is_current |= (times <= self.stored.newest()) & (self.last == SplitPart.TEST)
        flags = np.broadcast_to(is_current[:, None, None], (*events.signs.shape, 1))
        return HistoryRows.of(rows, events.items, np.append(events.signals(ages), flags, axis=2))

    def _recent(
        self, user_keys: np.ndarray, before: np.ndarray, length: int, as_live: bool
    ) -> RecentEvents:
        entries = recent_entries(
            self.stored, self.stored_users(user_keys), before, length, self.last
        )
        stored = stored_events(self.stored, self.items.keys, entries, as_live)
        if not self.live.runs:
            return stored
        users, user_of_row = np.unique(user_keys, return_inverse=True)
        owners, live = self.live.of_users(users)
        if not len(live):
            return stored
        # As in training, an impression and its click with the same timestamp are one event, unless
        # the histories store event types.
        moments = EventKeys(live.users, live.items, live.times).hashes()
        is_positive = live.strengths != SEEN_ONLY
        order = np.lexsort((live.times, owners))
        is_read = is_positive | ~np.isin(moments, moments[is_positive])
        is_read |= self.stored.types is not None
        if self.stored.weights is None:  # a regression model was trained without impressions
            is_read &= ~self.settings.are_impressions(live.types, is_positive)
        order = order[is_read[order]]
        live = live.take(order)
        offsets = offsets_of(np.bincount(owners[order], minlength=len(users)))
        starts = offsets[user_of_row]
        stops = offsets[user_of_row + 1]
        if self.settings.has_clock:
            stops = bisect_each(starts, stops, live.times.take, before)
        places = newest_places(starts, stops, length)
        shown = live.take(places[places >= 0])
        events = RecentEvents.gathered(
            places >= 0, shown.items, shown.strengths != SEEN_ONLY, shown.times
        )
        return events.after(stored, by_time=self.settings.has_clock)

    # Counts.

    def total(
        self,
        stage: str,
        of_users: Callable[[np.ndarray], Total],
        add: Callable[[Total, Total], Total] = operator.add,
    ) -> Total:
        """Apply `of_users` to each block of user keys, and combine the results with `add`.

        The work runs in tasks, so both functions must be picklable.
        """
        shares = in_shares(self.user_blocks() or [np.empty(0, np.int64)], MOST_TASKS)
        return reduce(add, self.tasks.stream(stage, partial(_reduced, of_users, add), shares))

    @property
    def counts(self) -> DecayedCounts:
        """The result of `counted` for the log's own `half_lives`."""
        return self.counted(self.half_lives)

    def counted(self, half_lives: HalfLives) -> DecayedCounts:
        """Return each item's undecayed event count, and its decayed votes for each half-life.

        `Histories.votes` defines a vote. The first call makes a pass over the log. A server then
        adds each batch of live events to that result.
        """
        lives = tuple(half_lives.counts)
        if lives not in self._counted:
            counts = self.total("decayed counts", partial(self._count, half_lives))
            self._counted[lives] = replace(counts, rows=counts.rows.astype(np.float32))
        return self._counted[lives]

    @cached_property
    def _counted(self) -> dict[tuple[float, ...], DecayedCounts]:
        return {}

    def _count(self, half_lives: HalfLives, user_keys: np.ndarray) -> DecayedCounts:
        counts = DecayedCounts.zeros(half_lives.counts, len(self.items.keys))
        events = self.histories(user_keys).events
        items, ages = events.items, events.ages
        weights = np.zeros((len(counts.rows), len(items.ids)))
        weights[0] = items.weights_or_ones
        if ages is not None and events.types is not None:
            votes = last_votes(items, events.types)
            weights[1:, votes] = weights[0, votes]
        return counts.with_events(items.ids, np.zeros(1) if ages is None else ages, weights)

    @cached_property
    def exposure(self) -> Exposure:
        """The exposure of each item. The first access makes a pass over the log."""
        return self.total("exposure", self._exposure)

    def _exposure(self, user_keys: np.ndarray) -> Exposure:
        return Exposure.of(self.histories(user_keys), len(self.items.keys))

    def live_votes_after(self, start: float) -> np.ndarray:
        """Return [items]: the net votes that live events after time `start` add to each item."""
        counts = np.zeros(len(self.items.keys))
        for run in self.live.runs:
            keys, sums = run.sums_after(start)
            positions = self.items.find(keys)
            counts[positions[positions >= 0]] += sums[positions >= 0]
        return counts


def _reduced(
    of_users: Callable[[np.ndarray], Total],
    add: Callable[[Total, Total], Total],
    blocks: Sequence[np.ndarray],
) -> Total:
    return reduce(add, map(of_users, blocks))

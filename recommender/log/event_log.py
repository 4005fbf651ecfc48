"""A version's events, stored and live, and all that models and reports read of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import is_among
from recommender.data.rows import EncodedRows
from recommender.features.schema import EventSettings
from recommender.log.clock import LogClock
from recommender.log.counts import DecayedCounts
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

# A half-life is the time that the newest of these shares of the log took. So it suits a news site
# and a furniture shop alike, and a stray date in 1970 does not move it.
_RECENT_SHARES = (0.003, 0.015, 0.06, 0.25)
_TREND = 2  # the half-life, among those, of what a cold-start user is offered
_USERS_AT_ONCE = 4096


class Items(Protocol):
    """The catalogue, whose positions name the items."""

    keys: np.ndarray

    def find(self, keys: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class EventLog:
    """It never changes. `up_to` and `as_of` return the log as it was earlier.

    Training, evaluation and serving all read it through the same methods, so that what is measured
    is what is served. Without a clock, every live event comes after the stored ones.
    """

    settings: EventSettings
    stored: Histories
    items: Items
    live: LiveEvents = field(default_factory=LiveEvents)
    clock: LogClock | None = None
    """Set where there may be live events, if the log has a clock."""
    forgotten: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The sorted keys of the users whose stored events must not be read."""
    last: int = SplitPart.TEST
    """Stored events of later parts are left out."""
    before: float = np.inf
    """So are all events from this time on."""
    tasks: Tasks = HERE
    """Where a pass over all events runs."""

    def up_to(self, last: int) -> EventLog:
        """Return the log without the stored parts after `last`. Its counts are made only once."""
        if last == self.last:
            return self
        return self._views.setdefault(last, replace(self, last=last))

    @cached_property
    def _views(self) -> dict[int, EventLog]:
        return {}

    def as_of(self, time: float) -> EventLog:
        """Return the log as it was just before a time, which then stands for now."""
        assert self.settings.has_clock
        return replace(self, before=min(time, self.before))

    # Time. These need a clock.

    @property
    def now(self) -> float:
        """The newest event stands for now, unless the log is read as of a time."""
        if np.isfinite(self.before):
            return self.before
        return self.clock.newest if self.clock else self.stored.newest(self.last)

    def ages(self, times: np.ndarray) -> np.ndarray:
        if np.isfinite(self.before):
            return np.asarray(self.before - times)
        return self.clock.ages(times) if self.clock else self.stored.ages(times, self.last)

    @cached_property
    def half_lives(self) -> list[float]:
        """The time scales of the stored events, in seconds and rising. Empty without a clock."""
        stored = self.stored
        if not self.settings.has_clock or stored.times is None:
            return []
        entries = stored.sample_of_entries(self.last)
        entries = entries[stored.times[entries] < self.before]
        ages = self.ages(stored.times[entries])
        if not ages.any():
            return [1.0] * len(_RECENT_SHARES)
        lives = np.quantile(ages, _RECENT_SHARES)
        # One visitor's burst of hits on an item must not make all that came before it old.
        vote_ages = ages[stored.votes(self.last)[entries]]
        if len(vote_ages):
            lives = np.maximum(lives, np.quantile(vote_ages, _RECENT_SHARES))
        # Where the clock has only days, the newest share may have taken no time.
        return list(np.maximum(lives, ages[ages > 0].min()).tolist())

    # Histories.

    def stored_users(self, keys: np.ndarray) -> np.ndarray:
        """Return each user's number in `stored`, or -1."""
        users = self.stored.find(keys)
        return np.where(is_among(keys, self.forgotten), -1, users) if len(self.forgotten) else users

    def histories(self, user_keys: np.ndarray) -> UserHistories:
        stored = self.stored
        entries = stored.entries(self.stored_users(user_keys), last=self.last)
        times = np.full(len(entries.ids), -np.inf)
        if self.settings.has_clock and stored.times is not None:
            times = stored.times[entries.ids]
        seen = stored.items_of(entries)
        strengths, types = stored.entry_strengths(entries.ids), stored.types_of(entries.ids)
        live_owners, live = self.live.of_users(user_keys)
        if len(live) or np.isfinite(self.before):
            columns = (entries.owners, seen.ids, strengths, times, types)
            owners, items, strengths, times, types = self._merged(columns, live_owners, live)
            seen = Bags(items, offsets_of(np.bincount(owners, minlength=len(user_keys))))

        is_positive = strengths != SEEN_ONLY
        is_unweighted = stored.weights is None and (strengths[is_positive] == 1).all()
        liked = Bags(seen.ids, seen.offsets, None if is_unweighted else strengths)
        if not is_positive.all():
            liked = liked.where(is_positive)
        ages = self.ages(times[is_positive]) if self.settings.has_clock else None
        return UserHistories(seen, Events(liked, ages), types, is_positive)

    def _merged(
        self, stored: tuple[np.ndarray, ...], live_owners: np.ndarray, live: EventArrays
    ) -> list[np.ndarray]:
        """Return the columns of both, by owner and time. Ties keep the log's order."""
        added = (live_owners, self.items.find(live.items), live.strengths, live.times, live.types)
        columns = [np.concatenate(pair) for pair in zip(stored, added, strict=True)]
        owners, items, strengths, times, _ = columns
        order = np.lexsort((times, owners))
        order = order[(items[order] >= 0) & (times[order] < self.before)]
        if not self.settings.keeps_repeats:
            # One entry for each item: its strongest event. A refund after that stays too.
            pairs = (owners << 32 | items)[order]
            ranks = np.argsort(-strengths[order], kind="stable")
            _, firsts = np.unique(pairs[ranks], return_index=True)
            lasts = last_of_each(pairs)
            order = order[np.union1d(ranks[firsts], lasts[strengths[order[lasts]] == SEEN_ONLY])]
        return [column[order] for column in columns]

    def followed_by(self, events: Events, just_had: Bags) -> Events:
        """Return some users' events, and after them the positions that a request brings now."""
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
        return Events(Bags(items.ids, items.offsets, joined(events.items.weights_or_ones, 1)), ages)

    def user_blocks(self) -> list[np.ndarray]:
        """Return the keys of all users, in blocks that have a bounded number of stored events."""
        blocks = [
            self.stored.users[users[0] : users[-1] + 1] for users in self.stored.user_blocks()
        ]
        live_users = np.unique(EventArrays.concat(self.live.parts).users)
        newcomers = live_users[self.stored.find(live_users) < 0]
        return [*blocks, newcomers] if len(newcomers) else blocks

    def all_events(self) -> Iterator[Events]:
        """Yield the positive events of each of `user_blocks`."""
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

    # A ranking model's view of a history.

    def with_events_before(
        self,
        rows: EncodedRows,
        user_keys: np.ndarray,
        times: np.ndarray,
        length: int,
        just_had: np.ndarray | None = None,
        as_live: bool = False,
    ) -> HistoryRows:
        """Give each row its user's events before its time. NaN is now, after all that is known.

        `just_had` has item keys, oldest first, which every row's user has had since. With
        `as_live`, stored entries stand in for live events, as an evaluation needs.
        """
        if (user_keys == user_keys[0]).all() and len(np.unique(times)) == 1:
            user_keys = user_keys[:1]
            times = times[:1]
        is_now = np.isnan(times)
        events = self._recent(user_keys, np.fmin(times, self.before), length, as_live)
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
        # As in training, a view and its click at the same moment are one positive event.
        moments = EventKeys(live.users, live.items, live.times).hashes()
        is_positive = live.strengths != SEEN_ONLY
        order = np.lexsort((live.times, owners))
        order = order[(is_positive | ~np.isin(moments, moments[is_positive]))[order]]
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

    @cached_property
    def counts(self) -> DecayedCounts:
        """All events, and under each of `half_lives` the votes: see `Histories.votes`.

        It takes a pass over the log. A server adds each batch of live events to that result.
        """
        counts = DecayedCounts.zeros(self.half_lives, len(self.items.keys))
        shares = in_shares(self.user_blocks(), MOST_TASKS)
        counts = sum(self.tasks.stream("decayed counts", self._count, shares), counts)
        return replace(counts, rows=counts.rows.astype(np.float32))

    def _count(self, blocks: Sequence[np.ndarray]) -> DecayedCounts:
        counts = DecayedCounts.zeros(self.half_lives, len(self.items.keys))
        for keys in blocks:
            histories = self.histories(keys)
            items, ages = histories.events.items, histories.events.ages
            weights = np.zeros((len(counts.rows), len(items.ids)))
            weights[0] = items.weights_or_ones
            if ages is not None:
                votes = last_votes(items, histories.types[histories.is_positive])
                weights[1:, votes] = weights[0, votes]
            counts = counts.with_events(items.ids, np.zeros(1) if ages is None else ages, weights)
        return counts

    @property
    def trend(self) -> DecayedCounts:
        """`counts` under the one half-life by which cold-start users are offered items."""
        return self.counts.under([self.half_lives[_TREND]])

    def live_votes_after(self, time: float) -> np.ndarray:
        """Return [items]: what live events add to the votes after a time."""
        counts = np.zeros(len(self.items.keys))
        for run in self.live.runs:
            keys, sums = run.sums_after(time)
            positions = self.items.find(keys)
            counts[positions[positions >= 0]] += sums[positions >= 0]
        return counts

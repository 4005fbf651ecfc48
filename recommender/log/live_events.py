"""The live events that a process holds in memory, indexed by user.

They form a log-structured merge tree: immutable runs that are sorted by user, each at least four
times the size of the next. Adding a batch costs O(log n) per event, and readers need no lock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from recommender.log.identity import EventKeys

SERIALS_A_SECOND = 1_000_000
LONGEST_HISTORY = 10_000  # only this many of a user's last recorded live events are read
_SIZE_RATIO = 4


@dataclass(frozen=True)
class EventArrays:
    """A batch of live events, stored by column. Every array has one row per event."""

    serials: np.ndarray
    users: np.ndarray
    items: np.ndarray
    """`users` and `items` hold keys, since an item may get its catalogue position only later."""
    times: np.ndarray
    strengths: np.ndarray
    """float32: weights on the scale of `Events`, or `SEEN_ONLY`."""
    identities: np.ndarray
    types: np.ndarray
    """The keys of the event types, as the version's histories store them."""
    baskets: np.ndarray
    contexts: np.ndarray
    """[events, `EventSettings.context_columns`]. This and `baskets` hold keys."""
    withdrawn_times: np.ndarray
    withdrawn_strengths: np.ndarray
    """The time and strength of the earlier vote that each event replaces: see `votes.py`."""

    @staticmethod
    def concat(parts: Sequence[EventArrays]) -> EventArrays:
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else _NO_EVENTS
        columns = [[getattr(part, each.name) for part in parts] for each in fields(EventArrays)]
        return EventArrays(*map(np.concatenate, columns))

    @staticmethod
    def of(
        serials: np.ndarray,
        keys: EventKeys,
        strengths: np.ndarray,
        baskets: np.ndarray,
        contexts: np.ndarray,
    ) -> EventArrays:
        """Return newly arrived events, which do not replace any earlier votes yet."""
        users, items, times, types, _ = keys
        assert times is not None and types is not None
        # An impression and its click may share a timestamp and a type, but must stay distinct.
        identities = EventKeys(users, items, times, np.where(strengths > 0, types, ~types)).hashes()
        strengths = strengths.astype(np.float32)
        no_votes = np.zeros_like(strengths)
        return EventArrays(
            serials,
            users,
            items,
            times,
            strengths,
            identities,
            types,
            baskets,
            contexts,
            times,
            no_votes,
        )

    def with_users(self, users: np.ndarray) -> EventArrays:
        """Return these events reassigned to other users, as if they had just arrived."""
        keys = EventKeys(users, self.items, self.times, self.types)
        return EventArrays.of(self.serials, keys, self.strengths, self.baskets, self.contexts)

    def __len__(self) -> int:
        return len(self.serials)

    def take(self, index: np.ndarray) -> EventArrays:
        return EventArrays(*(column[index] for column in vars(self).values()))


Derive = Callable[[EventArrays], np.ndarray]

_IDS = np.empty(0, np.int64)
_NO_EVENTS = EventArrays.of(
    _IDS, EventKeys(_IDS, _IDS, np.empty(0), _IDS), np.empty(0), _IDS, np.empty((0, 0), np.int64)
)


class _Run:
    """One run of the merge tree: events sorted by user, and then by serial."""

    def __init__(self, events: EventArrays) -> None:
        self.events = events.take(np.argsort(events.users, kind="stable"))
        self.identities = np.sort(events.identities)
        # Removal only clears this mask in place, so an erasure touches only its user's events.
        self.is_kept = np.ones(len(events), bool)
        self.size = len(events)
        self._derived: dict[object, tuple[int, np.ndarray]] = {}
        self._of_removed: dict[object, tuple[tuple[int, int], np.ndarray]] = {}

    @property
    def bytes(self) -> int:
        """The memory used by the events that have not been removed."""
        arrays = [
            *vars(self.events).values(),
            self.identities,
            *(each for _, each in self._derived.values()),
        ]
        return self.size * sum(array[:1].nbytes for array in arrays)

    @property
    def kept(self) -> EventArrays:
        return self.events if self.size == len(self.events) else self.events.take(self.is_kept)

    def derived(
        self, name: object, revision: int, derive: Derive
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `derive` applied to all events, and to the removed ones (None if there are none).

        The two are cached separately, so that a removal does not force the whole run to be
        recomputed. Only a higher `revision` does that.
        """
        if name not in self._derived or self._derived[name][0] < revision:
            self._derived[name] = revision, derive(self.events)
        state = (revision, len(self.events) - self.size)
        if self.size == len(self.events):
            return self._derived[name][1], None
        if name not in self._of_removed or self._of_removed[name][0] < state:
            self._of_removed[name] = state, derive(self.events.take(~self.is_kept))
        return self._derived[name][1], self._of_removed[name][1]

    def sums_after(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct item keys, and the net votes that events after `time` add to each."""
        keys, key_of_event = self._items
        events = self.events
        later = np.flatnonzero((events.times > time) & self.is_kept)
        withdrawn = events.withdrawn_strengths[later] * (events.withdrawn_times[later] > time)
        votes = events.strengths[later].clip(0) - withdrawn
        return keys, np.bincount(key_of_event[later], votes, len(keys))

    @cached_property
    def _items(self) -> tuple[np.ndarray, np.ndarray]:
        keys, key_of_event = np.unique(self.events.items, return_inverse=True)
        return keys, key_of_event.astype(np.int32)


@dataclass(frozen=True)
class LiveEvents:
    """The merge tree of live events. Adding returns a new tree that shares the unchanged runs."""

    runs: tuple[_Run, ...] = ()
    """The runs, oldest first."""

    def __len__(self) -> int:
        return sum(run.size for run in self.runs)

    @property
    def bytes(self) -> int:
        return sum(run.bytes for run in self.runs)

    def derived(
        self, name: object, revision: int, derive: Derive
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """Return `_Run.derived` for each run. The results are cached under `name`."""
        return [run.derived(name, revision, derive) for run in self.runs]

    @property
    def parts(self) -> list[EventArrays]:
        return [run.kept for run in self.runs]

    def unseen(self, events: EventArrays) -> EventArrays:
        """Return the events without duplicates, and without those that the tree already holds."""
        _, firsts = np.unique(events.identities, return_index=True)
        for run in self.runs:
            firsts = firsts[~is_among(events.identities[firsts], run.identities)]
        return events.take(np.sort(firsts))

    def with_events(self, events: EventArrays) -> LiveEvents:
        if not len(events):
            return self
        runs = list(self.runs)
        merged = [events]
        while runs and len(runs[-1].events) < _SIZE_RATIO * sum(map(len, merged)):
            merged.insert(0, runs.pop().kept)
        return LiveEvents((*runs, _Run(EventArrays.concat(merged))))

    def remove(
        self, keys: np.ndarray, is_removed: Callable[[EventArrays], np.ndarray]
    ) -> EventArrays:
        """Remove and return the events that `is_removed` marks, of the distinct users `keys`."""
        removed = []
        for run in self.runs if len(keys) else ():
            events = run.events
            starts = events.users.searchsorted(keys)
            rows = Bags.ranges(starts, events.users.searchsorted(keys, "right") - starts).ids
            rows = rows[run.is_kept[rows] & is_removed(events.take(rows))]
            run.is_kept[rows] = False
            run.size -= len(rows)
            removed.append(events.take(rows))
        return EventArrays.concat(removed)

    def last(self, count: int) -> LiveEvents:
        """Return a tree with only the `count` events that have the highest serials."""
        events = EventArrays.concat(self.parts)
        least = np.partition(events.serials, -count)[-count]
        return LiveEvents((_Run(events.take(events.serials >= least)),))

    def of_items(self, keys: np.ndarray) -> EventArrays:
        rising = np.sort(keys)
        return EventArrays.concat([part.take(is_among(part.items, rising)) for part in self.parts])

    def of_users(self, keys: np.ndarray) -> tuple[np.ndarray, EventArrays]:
        """Return (owners, events) for these users, where `owners` holds indices into `keys`.

        Each user's events are in ascending order of serial.
        """
        if not self.runs:
            return _IDS, _NO_EVENTS
        owners = [_IDS]
        parts: list[EventArrays] = []
        room = np.full(len(keys), LONGEST_HISTORY)
        for run in reversed(self.runs):
            part = run.events
            stops = part.users.searchsorted(keys, "right")
            lengths = np.minimum(stops - part.users.searchsorted(keys), room)
            if lengths.any():
                rows = Bags.ranges(stops - lengths, lengths)
                if run.size < len(part):
                    rows = rows.where(run.is_kept[rows.ids])
                owners.insert(0, rows.owners)
                parts.insert(0, part.take(rows.ids))
                room -= lengths
        return np.concatenate(owners), EventArrays.concat(parts)

"""The live events that a process holds, found by user.

It is a log-structured merge tree in memory: immutable runs that are sorted by user, each at least
four times the size of the next. Adding a batch costs O(log n) an event, and readers need no lock.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among

LONGEST_HISTORY = 10_000  # of a user's live events, only so many of the last recorded are read
_SIZE_RATIO = 4


@dataclass(frozen=True)
class EventArrays:
    """Every array is [events]."""

    serials: np.ndarray
    users: np.ndarray
    items: np.ndarray
    """These two are keys. An item may get its catalogue position only later."""
    times: np.ndarray
    strengths: np.ndarray
    """float32: as the weights of `Events`, or `SEEN_ONLY`."""
    identities: np.ndarray

    @staticmethod
    def concat(parts: Sequence[EventArrays]) -> EventArrays:
        if len(parts) < 2:
            return parts[0] if parts else _NO_EVENTS
        columns = [[getattr(part, each.name) for part in parts] for each in fields(EventArrays)]
        return EventArrays(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.serials)

    def take(self, index: np.ndarray) -> EventArrays:
        return EventArrays(*(column[index] for column in vars(self).values()))


_NO_EVENTS = EventArrays(
    *(np.empty(0, kind) for kind in (np.int64, np.int64, np.int64, float, np.float32, np.uint64))
)


class _Run:
    """Events by user, and for each user by serial."""

    def __init__(self, events: EventArrays) -> None:
        self.events = events.take(np.argsort(events.users, kind="stable"))
        self.identities = np.sort(events.identities)

    def sums_after(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """The distinct item keys, and for each the strengths of its later positive events."""
        keys, key_of_event = self._items
        later = np.flatnonzero(self.events.times > time)
        strengths = self.events.strengths[later].clip(0)
        return keys, np.bincount(key_of_event[later], strengths, len(keys))

    @cached_property
    def _items(self) -> tuple[np.ndarray, np.ndarray]:
        keys, key_of_event = np.unique(self.events.items, return_inverse=True)
        return keys, key_of_event.astype(np.int32)


@dataclass(frozen=True)
class LiveEvents:
    """Every change returns a new object, which shares the runs that it leaves as they are."""

    runs: tuple[_Run, ...] = ()
    """The oldest first."""

    def __len__(self) -> int:
        return sum(len(run.events) for run in self.runs)

    @property
    def bytes(self) -> int:
        arrays = [*vars(_NO_EVENTS).values(), _NO_EVENTS.identities]
        return len(self) * sum(array.itemsize for array in arrays)

    @property
    def parts(self) -> list[EventArrays]:
        return [run.events for run in self.runs]

    def unseen(self, events: EventArrays) -> EventArrays:
        """The first of each identity, unless it is held already."""
        _, firsts = np.unique(events.identities, return_index=True)
        for run in self.runs:
            firsts = firsts[~is_among(events.identities[firsts], run.identities)]
        return events.take(np.sort(firsts))

    def with_events(self, events: EventArrays) -> LiveEvents:
        """Their serials must follow all that are held."""
        if not len(events):
            return self
        runs = list(self.runs)
        merged = [events]
        while runs and len(runs[-1].events) < _SIZE_RATIO * sum(map(len, merged)):
            merged.insert(0, runs.pop().events)
        return LiveEvents((*runs, _Run(EventArrays.concat(merged))))

    def without_users(self, keys: np.ndarray, before: np.ndarray) -> LiveEvents:
        """Drops each user's events from before a serial. `keys` must be rising."""
        runs = []
        for run in self.runs:
            events = run.events
            starts = events.users.searchsorted(keys)
            theirs = Bags.ranges(starts, events.users.searchsorted(keys, "right") - starts)
            dropped = theirs.ids[events.serials[theirs.ids] < before[theirs.owners]]
            if len(dropped):
                run = _Run(events.take(np.delete(np.arange(len(events)), dropped)))
            runs.append(run)
        return self if tuple(runs) == self.runs else LiveEvents(tuple(runs))

    def last(self, count: int) -> LiveEvents:
        """The `count` events with the highest serials."""
        events = EventArrays.concat(self.parts)
        least = np.partition(events.serials, -count)[-count]
        return LiveEvents((_Run(events.take(events.serials >= least)),))

    def of_items(self, keys: np.ndarray) -> EventArrays:
        rising = np.sort(keys)
        return EventArrays.concat([part.take(is_among(part.items, rising)) for part in self.parts])

    def of_users(self, keys: np.ndarray) -> tuple[np.ndarray, EventArrays]:
        """Their events, and for each its user's place in `keys`. A user's rise by serial."""
        owners = [np.empty(0, np.int64)]
        parts: list[EventArrays] = []
        room = np.full(len(keys), LONGEST_HISTORY)
        for part in reversed(self.parts):
            stops = part.users.searchsorted(keys, "right")
            lengths = np.minimum(stops - part.users.searchsorted(keys), room)
            if lengths.any():
                rows = Bags.ranges(stops - lengths, lengths)
                owners.insert(0, rows.owners)
                parts.insert(0, part.take(rows.ids))
                room -= lengths
        return np.concatenate(owners), EventArrays.concat(parts)

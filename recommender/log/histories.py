"""User histories: a sparse users-by-items matrix in CSR form, memory-mapped from disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, is_among
from embeddings.tensorfile import TensorFile
from recommender.data.rows import EncodedRows
from recommender.features.schema import EventSettings
from recommender.log.coded_array import read_column
from recommender.log.gaps import Gaps
from recommender.log.identity import EventKeys


class SplitPart(IntEnum):
    """The part of the split that a row is in. A part is scored using the earlier ones as history.

    So `last=SplitPart.PAST` selects everything that a model may learn from.
    """

    TRAIN = 0
    PAST = 1  # inherited from the parent version of a warm start
    VALID = 2
    TEST = 3


HELD_OUT = {"valid": SplitPart.VALID, "test": SplitPart.TEST}
_SAMPLED_ENTRIES = 1 << 20
_ENTRIES_AT_ONCE = 1 << 19
SEEN_ONLY = -1.0  # the weight of an entry that is not positive, such as an impression


@dataclass(frozen=True, slots=True)
class Events:
    """The positive events of some users, as models read them."""

    items: Bags
    """Catalogue positions, oldest first. In a log without order, each item occurs once per user.

    If there are weights, each is log2(1 + weight / median weight), so a typical event has 1.
    """
    ages: np.ndarray | None = None
    """[items.ids]: each event's age in seconds. None if the log has no timestamps."""
    types: np.ndarray | None = None
    """[items.ids]: the key of each event's type, or `MISSING_KEY`."""

    def _with(self, items: Bags, index: np.ndarray | slice) -> "Events":
        return Events(
            items, *(None if each is None else each[index] for each in (self.ages, self.types))
        )

    def take(self, users: np.ndarray) -> "Events":
        index = self.items.places(users).ids
        return self._with(self.items.take(users), index)

    def where(self, is_kept: np.ndarray) -> "Events":
        return self._with(self.items.where(is_kept), is_kept)

    def with_positions(self, position_of: np.ndarray) -> "Events":
        """Return the events with items mapped by `position_of`, dropping those mapped to -1."""
        items = self.items.with_ids(position_of[self.items.ids])
        return Events(items, self.ages, self.types).where(items.ids >= 0)

    def last(self, count: int) -> "Events":
        """Return each user's latest `count` events."""
        if self.items.lengths.max(initial=0) <= count:
            return self
        return self.where(self.items.steps_back < count)


@dataclass(frozen=True, slots=True)
class UserHistories:
    """The full histories of some users at serving time. Every array is [entries.ids]."""

    entries: Bags
    """Catalogue positions, oldest first, of both the positive `events` and all other entries."""
    events: Events
    is_positive: np.ndarray
    is_impression: np.ndarray
    times: np.ndarray
    """In a log without timestamps, the time of a stored entry is minus infinity."""
    types: np.ndarray
    baskets: np.ndarray
    contexts: np.ndarray
    """[entries.ids, context columns]. This, `types` and `baskets` hold keys, or `MISSING_KEY`."""

    @property
    def seen(self) -> Bags:
        """The items that each user has interacted with. An impression does not count."""
        return self.entries.where(~self.is_impression) if self.is_impression.any() else self.entries

    def excluded(self, settings: EventSettings, excludes_seen: bool) -> Bags:
        """Return the items to exclude from each user's list.

        Even without `excludes_seen`, an item that the user has returned or disliked is excluded
        until they choose it again.
        """
        entries = self.entries
        if excludes_seen:
            return self.seen
        if self.is_positive.all():
            return Bags.empty(len(entries))
        undoes = is_among(self.types, settings.undoing_types)
        chooses = self.is_positive & ~is_among(self.types, settings.viewing_types)
        decisive = np.flatnonzero(undoes | chooses)
        is_last = np.zeros(len(entries.ids), bool)
        is_last[decisive[last_of_each((entries.owners << 32 | entries.ids)[decisive])]] = True
        return entries.where(is_last & undoes)

    def ignored(self) -> tuple[Bags, np.ndarray]:
        """Return each user's impressions since they last chose the item, and their times."""
        entries, is_ignored = self.entries, self.is_impression.copy()
        if not is_ignored.any():
            return Bags.empty(len(entries)), np.empty(0)
        pairs = np.unique(entries.owners << 32 | entries.ids, return_inverse=True)[1]
        chosen_at = np.full(len(pairs), -np.inf)
        np.maximum.at(chosen_at, pairs[self.is_positive], self.times[self.is_positive])
        is_ignored &= self.times > chosen_at[pairs]
        return entries.where(is_ignored), self.times[is_ignored]

    def filled_contexts(self) -> np.ndarray:
        """Return `contexts`, with missing values forward-filled within each user's history."""
        rows = np.arange(len(self.contexts))[:, None]
        is_first = starts_run(self.entries.owners)[:, None]
        latest = np.maximum.accumulate(rows * (is_first | (self.contexts != MISSING_KEY)))
        return np.take_along_axis(self.contexts, latest, axis=0)


def starts_run(values: np.ndarray) -> np.ndarray:
    """Return bool [values]: whether each value starts a run of equal values."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def last_of_each(values: np.ndarray) -> np.ndarray:
    """Return the index at which each distinct value last occurs."""
    order = np.argsort(values)  # a stable sort would take five times as long
    return np.asarray(np.maximum.reduceat(order, np.flatnonzero(starts_run(values[order]))))


def last_votes(items: Bags, types: np.ndarray) -> np.ndarray:
    """Return the index of the last event for each combination of user, item and event type."""
    return last_of_each(EventKeys(items.owners, items.ids, types=types).hashes())


class Histories:
    """Stored user histories. An entry is one event, or in a log without order one distinct item.

    users       int64 [users]       keys, sorted
    offsets     int64 [users + 1]   user u has the entries from offsets[u] up to offsets[u + 1]
    items       int32 [entries]     catalogue positions
    parts       uint8 [entries]     each entry's `SplitPart`, ascending within a user

    Each of these is None unless the job file sets the option that it comes from:

    times       float64 [entries]   seconds since 1970, or the values of `order`
    weights     float32 [entries]   `weight` times the event type's weight, or `SEEN_ONLY`;
                                    for the binary task, the count of positive rows, or `SEEN_ONLY`
    types       int64 [entries]     the key of the `event`, or of a recorded event's `default_type`;
                                    for a binary model with counts, its `label_type_keys`
    baskets     int64 [entries]     the key of the `basket`
    event_ids   int64 [entries]     the key of the `event_id`
    positions   float32 [entries]   the `position`, or NaN
    labels      float32 [entries]   a regression's main label, or NaN; for display only
    context_keys  int64 [entries, columns]    the values of `EventSettings.context_columns`
    points/*    see `window_counts.py`

    Any of these, and `items`, may be a `CodedArray`. If the entries are not stored in time order,
    the file also has a `chronology`: see `in_time_order`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        file = self.file = TensorFile(path)
        self.users = file["users"]
        self.offsets = file["offsets"]
        self.parts = file["parts"]
        items = read_column(file, "items")
        assert items is not None
        self.items = items
        self.times = read_column(file, "times")
        self.weights = read_column(file, "weights")
        self.types = read_column(file, "types")
        self.baskets = read_column(file, "baskets")
        self.event_ids = read_column(file, "event_ids")
        self.positions = read_column(file, "positions")
        self.labels = read_column(file, "labels")
        self.context_keys = read_column(file, "context_keys")
        self._chronology = file.get("chronology")
        self._notes = file.notes
        self.has_recorded_events = bool(self._notes and self._notes.get("recorded"))
        """Whether the version, or its warm start's parent, was trained on live log events.

        It applies only to a log with timestamps.
        """
        self._gaps: dict[int, Gaps] = {}
        self._votes: dict[int, np.ndarray] = {}

    @cached_property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the path, so that each task memory-maps the file itself."""
        return Histories, (self._path,)

    def newest(self, last: int = SplitPart.TEST) -> float:
        """Return the newest timestamp in the parts up to `last`. The log must have timestamps."""
        return float(max(time for time in self._notes["newest"][: last + 1] if time is not None))

    def ages(self, times: np.ndarray, last: int = SplitPart.TEST) -> np.ndarray:
        """Return the seconds from these times to `newest`, minus any `Gaps` before live events."""
        newest = np.array([self.newest(last)])
        if self.has_recorded_events:
            if last not in self._gaps:
                assert self.times is not None
                self._gaps[last] = Gaps(np.append(self.times[self.sample_of_entries(last)], newest))
            newest = self._gaps[last].closed(newest)
            times = self._gaps[last].closed(times)
        return np.asarray(np.maximum(newest - times, 0))

    def is_positive(self, entries: np.ndarray) -> np.ndarray:
        if self.weights is None:
            return np.ones(len(entries), bool)
        return self.weights[entries] != SEEN_ONLY

    def types_of(self, entries: np.ndarray) -> np.ndarray:
        return np.full(len(entries), MISSING_KEY) if self.types is None else self.types[entries]

    def votes(self, last: int = SplitPart.TEST) -> np.ndarray:
        """Return bool [entries]: whether each is a vote, and so counts towards popularity.

        A vote is a user's latest positive event of one type on one item, in the parts up to `last`.
        A thousand hits by one visitor therefore count as one.
        """
        if last not in self._votes:
            is_vote = np.zeros(len(self.items), bool)
            for users in self.user_blocks():
                entries = self.positives(self.entries(users, last=last))
                votes = last_votes(self.items_of(entries), self.types_of(entries.ids))
                is_vote[entries.ids[votes]] = True
            self._votes[last] = is_vote
        return self._votes[last]

    def user_blocks(self) -> Iterator[np.ndarray]:
        """Yield the indices of all users, in blocks with a bounded number of entries."""
        cuts = self.offsets.searchsorted(np.arange(0, len(self.items), _ENTRIES_AT_ONCE))
        for start, stop in pairwise(np.unique([*cuts, len(self.users)]).tolist()):
            yield np.arange(start, stop)

    def positives(self, entries: Bags) -> Bags:
        return entries if self.weights is None else entries.where(self.is_positive(entries.ids))

    def had(self, entries: Bags, settings: EventSettings) -> Bags:
        """Return the catalogue positions of these entries' items, leaving out impressions."""
        if self.weights is not None:
            is_shown = settings.are_impressions(
                self.types_of(entries.ids), self.is_positive(entries.ids)
            )
            entries = entries.where(~is_shown)
        return self.items_of(entries)

    def strengths(self, weights: np.ndarray) -> np.ndarray:
        """Return log2(1 + weight / median weight): positive weights on the scale of `Events`."""
        return np.asarray(np.log2(1 + weights / self._usual_weight))

    def entry_strengths(self, entries: np.ndarray) -> np.ndarray:
        """Return the `strengths` of stored entries. A `SEEN_ONLY` weight is left unchanged."""
        if self.weights is None:
            return np.ones(len(entries), np.float32)
        weights = self.weights[entries]
        return np.where(weights == SEEN_ONLY, weights, self.strengths(np.maximum(weights, 0)))

    def sample_of_entries(self, last: int) -> np.ndarray:
        """Return an evenly spaced sample of the positive entries in the parts up to `last`."""
        entries = np.arange(0, len(self.items), 1 + len(self.items) // _SAMPLED_ENTRIES)
        return entries[(self.parts[entries] <= last) & self.is_positive(entries)]

    @cached_property
    def _usual_weight(self) -> np.float32:
        if self.weights is None:
            return np.float32(1)
        weights = self.weights[self.sample_of_entries(SplitPart.PAST)]
        return np.float32(np.median(weights[weights > 0]) if weights.any() else 1)

    def items_of(self, entries: Bags) -> Bags:
        return entries.with_ids(self.items[entries.ids].astype(np.int64))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the index in `users` of each key, or -1."""
        if not len(self.users):
            return np.full(len(keys), -1)
        nearest = np.minimum(self.users.searchsorted(keys), len(self.users) - 1)
        return np.where(self.users[nearest] == keys, nearest, -1)

    def in_time_order(self, places: np.ndarray) -> np.ndarray:
        """Return the entries that would be at these indices if each history were in time order."""
        return places if self._chronology is None else self._chronology[places].astype(np.int64)

    def entries(
        self, users: np.ndarray, first: int = SplitPart.TRAIN, last: int = SplitPart.TEST
    ) -> Bags:
        """Return each user's entries in parts `first` to `last`, oldest first. User -1 has none."""
        starts = self.offsets[np.maximum(users, 0)]
        entries = Bags.ranges(starts, self.offsets[users + 1] - starts)
        entries = entries.with_ids(self.in_time_order(entries.ids))
        if (first, last) == (SplitPart.TRAIN, SplitPart.TEST):
            return entries
        parts = self.parts[entries.ids]
        return entries.where((parts >= first) & (parts <= last))

    def of(
        self, users: np.ndarray, first: int = SplitPart.TRAIN, last: int = SplitPart.TEST
    ) -> Bags:
        """Return the same bags as `entries`, but with the catalogue positions of the items."""
        return self.items_of(self.entries(users, first, last))


@dataclass(frozen=True)
class HistoryBlock(EncodedRows):
    """The whole histories of a partition's users, with the context features of each entry.

    The entries are in the stored order: by user, part, context and time. The arrays are as in
    `Histories`, but users and items are keys. Within each user's range, `chronology` holds the
    indices of that user's entries, oldest first, counted from the start of this block.
    """

    users: np.ndarray
    items: np.ndarray
    parts: np.ndarray
    weights: np.ndarray
    times: np.ndarray
    types: np.ndarray
    contexts: np.ndarray
    """A hash of the context features: equal for entries whose rows differ only in the item."""
    chronology: np.ndarray | None = None
    baskets: np.ndarray | None = None
    event_ids: np.ndarray | None = None
    positions: np.ndarray | None = None
    labels: np.ndarray | None = None
    context_keys: np.ndarray | None = None

    def context(self, entries: np.ndarray) -> EncodedRows:
        return EncodedRows(self.size, self.bags, self.numbers).take(entries)

"""A user's latest events before a given time, which a ranking model takes as input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.data.rows import EncodedRows
from recommender.log.histories import Histories

_OLDEST_SECONDS = 3e7  # about a year: any older event counts as this old
_STORED_SECONDS = 86400.0  # without timestamps, a stored event has this age, and a live one 0
_AGE_UNIT = 10  # divides log(1 + seconds), to bring ages to the scale of other inputs


@dataclass(frozen=True)
class RecentEvents:
    """Each row's latest events. Arrays are [rows, length], newest first, padded at the end."""

    items: np.ndarray
    """int64 keys."""
    signs: np.ndarray
    """int8: 1 for a positive event, -1 for any other (`SEEN_ONLY`), and 0 for padding."""
    times: np.ndarray
    is_stored: np.ndarray
    """Whether an event is from the version's histories, rather than the live log or a request."""

    @staticmethod
    def gathered(
        is_event: np.ndarray, items: np.ndarray, is_positive: np.ndarray, times: np.ndarray
    ) -> RecentEvents:
        """Build the padded arrays from flat ones.

        `is_event` is bool [rows, length]. The other arguments have one value per true cell of it.
        """
        events = RecentEvents(
            np.full(is_event.shape, MISSING_KEY),
            np.zeros(is_event.shape, np.int8),
            np.full(is_event.shape, -np.inf),
            np.zeros(is_event.shape, bool),
        )
        events.items[is_event] = items
        events.signs[is_event] = np.where(is_positive, 1, -1)
        events.times[is_event] = times
        return events

    def after(self, earlier: RecentEvents, by_time: bool) -> RecentEvents:
        """Merge these events with `earlier`, and keep as many of the newest as `earlier` holds.

        These events come first if timestamps are equal, or if `by_time` is false.
        """
        pairs = zip(vars(self).values(), vars(earlier).values(), strict=True)
        both = RecentEvents(*(np.concatenate(pair, axis=1) for pair in pairs))
        order = np.argsort(-both.times if by_time else both.signs == 0, axis=1, kind="stable")
        order = order[:, : earlier.items.shape[1]]
        return RecentEvents(*(np.take_along_axis(each, order, 1) for each in vars(both).values()))

    @property
    def nominal_ages(self) -> np.ndarray:
        """The ages to use without timestamps: one day for a stored event, and 0 for a live one."""
        return self.is_stored * _STORED_SECONDS

    def signals(self, ages: np.ndarray | None) -> np.ndarray:
        """Return float32 [rows, length, 2]: each event's sign, and log(1 + age) / 10.

        `ages` are in seconds. If they are None, as without timestamps, the second value is 0.
        """
        signals = np.zeros((*self.signs.shape, 2), np.float32)
        signals[:, :, 0] = self.signs
        if ages is not None:
            seconds = ages.clip(0, _OLDEST_SECONDS).astype(np.float32)
            signals[:, :, 1] = np.log1p(seconds) / _AGE_UNIT
        return signals


@dataclass(frozen=True)
class HistoryRows(EncodedRows):
    """Rows with their users' `RecentEvents`."""

    history_items: np.ndarray
    """int64 [size, length]: item keys."""
    history_signals: np.ndarray
    """float32 [size, length, 3]: `RecentEvents.signals`, and 1 if the history is up to date."""

    @staticmethod
    def of(rows: EncodedRows, items: np.ndarray, signals: np.ndarray) -> HistoryRows:
        """Attach histories to the rows. A single history is broadcast to all rows."""
        return HistoryRows(
            rows.size,
            rows.bags,
            rows.numbers,
            np.broadcast_to(items, (rows.size, *items.shape[1:])),
            np.broadcast_to(signals, (rows.size, *signals.shape[1:])),
            bag_of_row=rows.bag_of_row,
        )


def recent_entries(
    histories: Histories,
    users: np.ndarray,
    before: np.ndarray,
    length: int,
    last: int,
    skipped: np.ndarray | int = 0,
) -> np.ndarray:
    """Return int64 [rows, length]: each row's latest entries, newest first, padded with -1.

    `users` are indices into `histories.users`, or -1. Parts after `last` are left out. Only entries
    strictly `before` a row's time count, which excludes the row itself and any other with the same
    timestamp. The newest `skipped` of those are skipped.
    """
    times = histories.times
    assert times is not None
    starts = histories.offsets[np.maximum(users, 0)]
    stops = np.where(users < 0, starts, histories.offsets[users + 1])
    stops = bisect_each(
        starts, stops, lambda places: times[histories.in_time_order(places)], before
    )
    stops -= skipped
    entries = np.full((len(users), length), -1)
    found = np.zeros(len(users), np.int64)
    rows = np.flatnonzero(stops > starts)
    while len(rows):  # runs once, unless a user's newest entries include later parts
        places = newest_places(starts[rows], stops[rows], length)
        window = histories.in_time_order(places)
        is_shown = (places >= 0) & (histories.parts[window] <= last)
        columns = found[rows, None] + is_shown.cumsum(axis=1) - 1
        is_shown &= columns < length
        counts = is_shown.sum(axis=1)
        entries[rows.repeat(counts), columns[is_shown]] = window[is_shown]
        found[rows] += counts
        stops[rows] -= length
        rows = rows[(found[rows] < length) & (stops[rows] > starts[rows])]
    return entries


def stored_events(
    histories: Histories,
    item_keys: np.ndarray,
    entries: np.ndarray,
    as_live: bool = False,
) -> RecentEvents:
    """Return the events for the result of `recent_entries`. `item_keys` are the catalogue's."""
    assert histories.times is not None
    is_event = entries >= 0
    entries = entries[is_event]
    items = item_keys[histories.items[entries]]
    events = RecentEvents.gathered(
        is_event, items, histories.is_positive(entries), histories.times[entries]
    )
    events.is_stored[is_event] = not as_live
    return events


def bisect_each(
    starts: np.ndarray,
    stops: np.ndarray,
    time_at: Callable[[np.ndarray], np.ndarray],
    limits: np.ndarray,
) -> np.ndarray:
    """Return, for each range, the first index whose time is at or after the range's limit.

    This is a binary search in all ranges at once. All arrays are [ranges], and times must be sorted
    within a range.
    """
    low = np.where(limits == np.inf, stops, starts)
    high = stops.copy()
    searching = np.flatnonzero(low < high)
    while len(searching):
        middle = (low[searching] + high[searching]) // 2
        is_before = time_at(middle) < limits[searching]
        low[searching[is_before]] = middle[is_before] + 1
        high[searching[~is_before]] = middle[~is_before]
        searching = searching[low[searching] < high[searching]]
    return low


def newest_places(starts: np.ndarray, stops: np.ndarray, length: int) -> np.ndarray:
    """Return [ranges, length]: the last indices of each range, descending, padded with -1."""
    places = stops[:, None] - 1 - np.arange(length)
    return np.where(places >= starts[:, None], places, -1)

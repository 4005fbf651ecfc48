"""Decides when two records, from files, the live log or stored histories, are the same event.

They must have the same user, item and type, and also either the same id or the same time. Two times
are the same if the known record's time is the other as an export might write it: truncated or
rounded to a second, or truncated to a minute or a day.
"""

from datetime import datetime, time
from typing import NamedTuple

import numpy as np

from embeddings.keys import MISSING_KEY, KeyIndex, mix
from recommender.data.values import time_zone

_MILLISECOND = 0.001
_DAY = 86400
_STAMP_DELAY = 60  # an event sent without a time may arrive this many seconds after its row
LONGEST_DELAY = _DAY
"""An event this many seconds newer than all known ones cannot match any of them by time."""


class EventKeys(NamedTuple):
    """The columns that identify events, each [events]. `times` are seconds, and the rest keys."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray | None = None
    types: np.ndarray | None = None
    ids: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "EventKeys":
        return EventKeys._make(None if column is None else column[index] for column in self)

    def hashes(self) -> np.ndarray:
        """Return uint64 [events]: a hash of all given columns, with times to the millisecond."""
        hashes = mix(mix(self.users) + self.items.view(np.uint64))
        # Adding 0.0 turns -0.0 into 0.0. Times stay floats, because an `order` value may be huge.
        moments = None if self.times is None else np.rint(self.times / _MILLISECOND) + 0.0
        for column in (moments, self.types, self.ids):
            if column is not None:
                hashes = mix(hashes + column.view(np.uint64))
        return hashes


def find_events(
    events: EventKeys, known: EventKeys, timezone: str | None, is_stamped: np.ndarray | bool = False
) -> np.ndarray:
    """Return, for each event, the index of the first known record of the same event, or -1.

    A column that either side lacks is not compared. `is_stamped` marks the events whose time is
    their arrival time. Without a `timezone`, times are `order` values and must be exactly equal.
    """
    shared = [
        (None, None) if a is None or b is None else (a, b)
        for a, b in zip(events, known, strict=True)
    ]
    events, known = map(EventKeys._make, zip(*shared, strict=True))
    found = _first_equal(events._replace(ids=None), known._replace(ids=None))
    if events.ids is not None:
        by_id = _first_equal(events._replace(times=None), known._replace(times=None))
        found = np.where((by_id >= 0) & (events.ids != MISSING_KEY), by_id, found)
    if not timezone or events.times is None or known.times is None or not len(known.times):
        return found

    rest = np.flatnonzero(found < 0)
    times = events.times[rest]
    nearest = latest_until(events.take(rest), known, np.maximum(times, np.rint(times)))
    written = known.times[nearest]
    delay = np.broadcast_to(is_stamped, len(found))[rest] * float(_STAMP_DELAY)
    for precision in (1, 60):
        delay = np.maximum(delay, precision * (written % precision == 0))
    zone = time_zone(timezone)
    moments = np.unique(written[(written % 900 == 0) & (abs(written) < 1e10)]).tolist()
    dates = [each for each in moments if datetime.fromtimestamp(each, zone).time() == time.min]
    delay[np.isin(written, dates)] = _DAY
    found[rest] = np.where(times - written < delay, nearest, -1)
    return found


def latest_until(events: EventKeys, known: EventKeys, limits: np.ndarray) -> np.ndarray:
    """Return the index of each event's latest known record at or before its limit, or -1.

    The record must have the same user, item and type as the event.
    """
    assert known.times is not None
    ours, theirs = (each._replace(times=None, ids=None).hashes() for each in (events, known))
    candidates = np.flatnonzero(np.isin(theirs, ours))
    # Complex numbers sort by their real part and then their imaginary one. 53 bits of hash fit.
    pairs = (theirs[candidates] >> np.uint64(11)) + 1j * known.times[candidates]
    order = np.argsort(pairs, kind="stable")
    places = pairs[order].searchsorted((ours >> np.uint64(11)) + 1j * limits, "right") - 1
    latest = np.append(candidates[order], -1)[places]
    return np.where(np.append(theirs, np.uint64(0))[latest] == ours, latest, -1)


def _first_equal(events: EventKeys, known: EventKeys) -> np.ndarray:
    distinct, firsts = np.unique(known.hashes(), return_index=True)
    return KeyIndex.of_rising(distinct, firsts).find(events.hashes())

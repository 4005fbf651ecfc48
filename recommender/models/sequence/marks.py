"""Encodes an event's time gap and type as one integer, its mark, for the sequence network.

The gap since the previous event and the type each select a row of a small table, which is added to
the event's token. Row 0 is for an unknown value, as for the items of a request's `history`.
"""

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from recommender.log.histories import Events, Histories, starts_run

_GAP_EDGES = np.append(0, 3.0 ** np.arange(1, 16))  # in seconds, up to 166 days
GAP_ROWS = len(_GAP_EDGES) + 2
# Types are hashed, so that a warm start may list other ones.
TYPE_ROWS = 128


def marks_of(items: Bags, times: np.ndarray | None, types: np.ndarray | None) -> np.ndarray:
    """Return the marks, int64 [events]: gap row * `TYPE_ROWS` + type row."""
    marks = np.zeros(len(items.ids), np.int64)
    if times is not None and len(times):
        gaps = np.diff(times, prepend=np.nan)
        is_known = ~starts_run(items.owners) & ~np.isnan(gaps)
        marks += TYPE_ROWS * is_known * (1 + _GAP_EDGES.searchsorted(gaps.round(3)))
    if types is not None:
        marks += (types != MISSING_KEY) * (1 + types % (TYPE_ROWS - 1))
    return marks


def marks_of_entries(histories: Histories, entries: Bags) -> np.ndarray:
    times = None if histories.times is None else histories.times[entries.ids]
    return marks_of(entries, times, histories.types_of(entries.ids))


def marks_of_events(events: Events) -> np.ndarray:
    times = None
    if events.ages is not None:
        # A request's items all have the age 0, which does not mean that they came at one moment.
        is_now = events.ages == 0
        times = np.where(
            is_now & np.append(False, is_now[:-1])[: len(is_now)], np.nan, -events.ages
        )
    return marks_of(events.items, times, events.types)

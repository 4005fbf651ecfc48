"""Merges an impression and the click on it into one example, dated when the list was shown.

A click that is logged as its own row, or with its own time, is later than its list. Counts and
history taken at the click's time would include that list's impressions, and so leak the label.
"""

from dataclasses import replace

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.features.schema import Schema
from recommender.log.identity import EventKeys, latest_until
from training.ingest.log import LogRows, Origin

LONGEST_DELAY = 1800  # the most seconds from an impression to a recorded click with no list id


def attributed(schema: Schema, rows: LogRows) -> LogRows:
    """Return one partition's rows with `outcome` and `shown_at` set, if the job needs them."""
    is_recorded = rows.origin >= Origin.RECORDED
    if rows.label is None or not (rows.list is not None or is_recorded.any()):
        return rows
    if rows.list is not None and rows.time is not None:
        by_time = np.argsort(rows.time, kind="stable")
        _, firsts, lists = np.unique(rows.list[by_time], return_index=True, return_inverse=True)
        first = np.empty(rows.size, np.int64)
        first[by_time] = by_time[firsts[lists]]
        first = np.where(rows.is_example, first, np.arange(rows.size))
        rows = replace(rows, shown_at=rows.time[first], time_place=rows.place[first])
    if not schema.events.negatives_are_impressions:
        return rows

    assert rows.label is not None
    has_item = rows.is_example & (rows.item != MISSING_KEY)
    is_click = has_item & (rows.label[:, 0] > 0)
    impression = np.full(rows.size, -1)
    if rows.list is not None:
        impression[is_click] = _latest_before(rows, rows.list, is_click, has_item & ~is_click)
    if schema.events.has_clock and rows.time is not None:
        is_sent = is_click & is_recorded
        is_left = is_sent & (impression < 0) & (rows.user != MISSING_KEY)
        found = _latest_before(rows, rows.user, is_left, has_item & ~is_sent)
        is_soon = rows.time[is_left] - rows.time[found] <= LONGEST_DELAY
        impression[is_left] = np.where(is_soon, found, -1)

    clicks = np.flatnonzero(impression >= 0)
    shown = impression[clicks]
    outcome, label_place = rows.label.copy(), rows.place.copy()
    outcome[shown] = np.where(np.isnan(rows.label[clicks]), rows.label[shown], rows.label[clicks])
    label_place[shown] = rows.place[clicks]
    return replace(rows, outcome=outcome, label_place=label_place, is_credited=impression >= 0)


def _latest_before(
    rows: LogRows, groups: np.ndarray, is_asked: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """Return the index of each asked row's latest candidate row, or -1 if it has none.

    The candidate must have the same group and item, and must not be later than the asked row.
    """
    times = np.zeros(rows.size) if rows.time is None else np.nan_to_num(rows.time)
    keys, candidates = EventKeys(groups, rows.item, times), np.flatnonzero(is_candidate)
    found = latest_until(keys.take(is_asked), keys.take(candidates), times[is_asked])
    return np.asarray(np.append(candidates, -1)[found])

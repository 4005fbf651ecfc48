"""`count` features: how many events of a group lie in the window before a row's time.

Each counted event is a point, a complex number with its group's key as the real part and its time
as the imaginary part. NumPy sorts those by key and then by time, so a count is two binary searches.
Training, evaluation and serving all count through `WindowCounts`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.data.rows import RowsType
from recommender.features.conditions import label_type_keys
from recommender.features.derived import CountEncoder, combined_keys
from recommender.features.schema import Schema
from recommender.log.event_log import EventLog
from recommender.log.histories import SEEN_ONLY, SplitPart
from recommender.log.live_events import EventArrays

POINT_PARTS = (SplitPart.PAST, SplitPart.VALID, SplitPart.TEST)  # PAST includes the training rows

ItemValues = Callable[[str, np.ndarray], np.ndarray]
"""A function from an item feature's name and some item keys to the keys of those items' values."""


class CountedEvents(NamedTuple):
    """The events to count, one per row of each array. All but `times` and `strengths` hold keys."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    strengths: np.ndarray
    types: np.ndarray
    contexts: np.ndarray | None


def points_name(series: int, part: int) -> str:
    """Return the name of a tensor of points in the histories file: float64 [points, 2], sorted."""
    return f"points/{series}/{part}"


def group_keys(columns: list[np.ndarray]) -> np.ndarray:
    """Return 53 bits of each row's key, which a float64 holds exactly. A missing id gives -1."""
    return (combined_keys(columns) >> 11).astype(np.float64)


def event_groups(
    schema: Schema, count: CountEncoder, events: CountedEvents, item_values: ItemValues
) -> np.ndarray:
    """Return the `group_keys` of some events, with -1 for those that this count leaves out."""

    def column(name: str) -> np.ndarray:
        if name in (schema.user, schema.item):
            return events.users if name == schema.user else events.items
        if schema.by_name[name].of_item:
            return item_values(name, events.items)
        assert events.contexts is not None
        return events.contexts[:, schema.events.context_columns.index(name)]

    is_counted = np.full(len(events.users), True)
    if count.settings.event:
        is_counted = np.isin(events.types, label_type_keys(schema, count.settings.event))
    elif schema.task == "regression":  # it was trained without impressions, so skip live ones
        is_counted = events.strengths != SEEN_ONLY
    return np.where(is_counted, group_keys(list(map(column, count.sources))), MISSING_KEY)


def _points(keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    points = keys.astype(np.complex128)
    points.imag = times
    return points


@dataclass(frozen=True)
class WindowCounts:
    """Computes `count` features from one state of a version's log."""

    schema: Schema
    log: EventLog
    item_values: ItemValues
    revision: int = 0
    """Incremented when an item that has live events changes its value in a count's `by` column."""
    withdrawn: "WindowCounts | None" = None
    """Counts to subtract: the stored events of erased users, and of visitors who have signed in.

    They are held as the live events of its log.
    """

    def fill(self, rows: RowsType, times: np.ndarray, last: int = SplitPart.TEST) -> RowsType:
        """Return the rows with each `count` feature set to log(1 + count).

        The rows must have all of the schema's features, with keys as their ids.
        """
        numbers = rows.numbers.copy()
        for count in self.schema.counts:
            ids = [np.broadcast_to(rows.bags[name].ids, rows.size) for name in count.sources]
            column = self.schema.number_columns[count.name].start
            numbers[:, column] = np.log1p(self.count(count, ids, times, last))
        return replace(rows, numbers=numbers)

    def count(
        self,
        count: CountEncoder,
        ids: list[np.ndarray],
        times: np.ndarray,
        last: int = SplitPart.TEST,
    ) -> np.ndarray:
        """Return the number of events in each row's group in the interval [time - window, time).

        A time of NaN means now. `ids` holds the rows' keys for each of `count.sources`. Stored
        parts after `last` are left out.
        """
        keys = group_keys(ids)
        times = np.where(np.isnan(times), self._now, times)
        bounds = _points(np.tile(keys, 2), np.append(times - count.seconds, times))
        order = np.argsort(bounds)  # searches in sorted order are far quicker in a large file
        bounds = bounds[order]
        before = np.zeros(len(bounds), np.int64)
        for sign, points in self._sorted_points(count, last):
            before[order] += sign * points.searchsorted(bounds)
        return np.asarray(before[len(keys) :] - before[: len(keys)]).clip(0)

    def prepare(self) -> None:
        """Sort the newest live events now, so that no request has to."""
        for count in self.schema.counts:
            list(self._sorted_points(count, SplitPart.TEST))

    @property
    def _now(self) -> float:
        """The end of a window for a row without a time.

        Until a live event arrives, it stays at the end of the stored log, so the counts do too.
        """
        newest = float(np.nextafter(self.log.now, np.inf))
        return max(newest, self.log.wall_time) if self.log.live.runs else newest

    def _sorted_points(self, count: CountEncoder, last: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (sign, sorted points), where the sign is 1 to add to a count and -1 to subtract."""
        series = self.schema.count_series[count.name]
        for part in POINT_PARTS:
            stored = self.log.stored.file[points_name(series, part)]
            if part <= max(last, SplitPart.PAST) and len(stored):
                yield 1, stored.view(np.complex128)[:, 0]
        for sign, counts in ((1, self), (-1, self.withdrawn)):
            if counts:
                derive = partial(counts._live_points, count)
                for added, removed in counts.log.live.derived(series, counts.revision, derive):
                    yield sign, added
                    if removed is not None:
                        yield -sign, removed

    def _live_points(self, count: CountEncoder, live: EventArrays) -> np.ndarray:
        events = CountedEvents._make(getattr(live, name) for name in CountedEvents._fields)
        keys = event_groups(self.schema, count, events, self.item_values)
        return np.sort(_points(keys, live.times)[keys != MISSING_KEY])

"""When each item appeared, and when it may be listed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recommender.data.frame import Frame
from recommender.data.values import TimeReader, time_zone
from recommender.features.schema import Schema


@dataclass(frozen=True)
class ItemTimes:
    """The times of each item. Arrays are [items], in seconds since 1970, with NaN for no value."""

    appeared: np.ndarray
    """When the item appeared, from the job's `item_time` column."""
    available_from: np.ndarray
    available_until: np.ndarray
    """This and `available_from` are set only through the live log, as `hidden` is."""

    @staticmethod
    def always_available(appeared: np.ndarray) -> ItemTimes:
        return ItemTimes(appeared, *np.broadcast_to(np.nan, (2, len(appeared))))

    def with_items(self, item_count: int, positions: np.ndarray, changed: ItemTimes) -> ItemTimes:
        """Return the times padded to `item_count` items, with `changed` written at `positions`."""
        columns = []
        for old, new in zip(self._columns, changed._columns, strict=True):
            columns.append(np.append(old, np.full(item_count - len(old), np.nan)))
            columns[-1][positions] = new
        return ItemTimes(*columns)

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.appeared, self.available_from, self.available_until

    @cached_property
    def changes(self) -> np.ndarray:
        """The sorted times at which any item becomes available or unavailable."""
        times = np.append(self.available_from, self.available_until)
        return np.unique(times[~np.isnan(times)])

    def is_unavailable(self, time: float) -> np.ndarray:
        return np.asarray((time < self.available_from) | (time >= self.available_until))


def appeared_or(appeared: np.ndarray, first_times: np.ndarray) -> np.ndarray:
    """Return when each item appeared: its `item_time`, else its first event's time, else 0."""
    times = np.where(np.isnan(appeared), first_times, appeared)
    return np.where(np.isfinite(times), times, 0.0)


def read_item_time(schema: Schema, frame: Frame) -> np.ndarray:
    """Return each row's `item_time`. An unreadable one is NaN, and is noted in `frame.problems`."""
    name = schema.item_time
    if name is None or name not in frame.columns:
        return np.broadcast_to(np.nan, frame.size)
    zone = time_zone(schema.events.timezone or "UTC")
    return frame.numbers(name, TimeReader(schema.time_formats.get(name), zone))

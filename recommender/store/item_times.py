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
    """Every array is [items], in seconds since 1970, and has NaN where an item has no such time."""

    appeared: np.ndarray
    """From the job's `item_time`."""
    available_from: np.ndarray
    available_until: np.ndarray
    """These two come from the live log alone, as `hidden` does."""

    @staticmethod
    def always_available(appeared: np.ndarray) -> ItemTimes:
        return ItemTimes(appeared, *np.broadcast_to(np.nan, (2, len(appeared))))

    def with_items(self, item_count: int, positions: np.ndarray, changed: ItemTimes) -> ItemTimes:
        """Return the times of a catalogue that has grown to `item_count`, with some changed."""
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
        """The sorted times at which any item becomes available, or ceases to be."""
        times = np.append(self.available_from, self.available_until)
        return np.unique(times[~np.isnan(times)])

    def is_unavailable(self, time: float) -> np.ndarray:
        return np.asarray((time < self.available_from) | (time >= self.available_until))


def appeared_or(appeared: np.ndarray, first_times: np.ndarray) -> np.ndarray:
    """Return when each item appeared: as given, or else at its first event, or else in 1970."""
    times = np.where(np.isnan(appeared), first_times, appeared)
    return np.where(np.isfinite(times), times, 0.0)


def read_item_time(schema: Schema, frame: Frame) -> np.ndarray:
    """Return the job's `item_time`. What cannot be read is NaN, and in the frame's `problems`."""
    name = schema.item_time
    if name is None or name not in frame.columns:
        return np.broadcast_to(np.nan, frame.size)
    zone = time_zone(schema.events.timezone or "UTC")
    return frame.numbers(name, TimeReader(schema.time_formats.get(name), zone))

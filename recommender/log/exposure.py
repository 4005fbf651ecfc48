"""Each item's exposure: when it first appeared, and how many users were shown it and chose it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from embeddings.keys import distinct, is_among
from recommender.log.counts import with_room
from recommender.log.histories import UserHistories

_USUAL_RATE = 0.05
_PRIOR_USERS = 100


def click_rate(chosen: float, shown: float) -> float:
    """Return the click rate, smoothed by a prior of 100 users at a rate of 5%."""
    return float((chosen + _USUAL_RATE * _PRIOR_USERS) / (shown + _PRIOR_USERS))


@dataclass(frozen=True)
class Exposure:
    """Exposure statistics, each [items]. Like `Links`, they are summed over users' histories."""

    first_times: np.ndarray
    """The time of the item's first event, or infinity."""
    shown: np.ndarray
    """The number of users with an impression of the item."""
    chosen: np.ndarray
    """The number of users with both an impression of the item and a positive event on it."""

    @staticmethod
    def none(item_count: int = 0) -> Exposure:
        return Exposure(np.full(item_count, np.inf), np.zeros(item_count), np.zeros(item_count))

    @staticmethod
    def of(histories: UserHistories, item_count: int) -> Exposure:
        exposure = Exposure.none(item_count)
        exposure.add(histories)
        return exposure

    def add(self, histories: UserHistories, sign: int = 1) -> None:
        """Add these users' histories in place, or with `sign` -1 subtract their counts."""
        entries = histories.entries
        np.minimum.at(self.first_times, entries.ids, histories.times)
        if histories.is_impression.any():
            pairs = entries.owners << 32 | entries.ids
            shown = distinct(pairs[histories.is_impression])
            chosen = shown[is_among(shown, np.sort(pairs[histories.is_positive]))]
            np.add.at(self.shown, shown & 0xFFFFFFFF, float(sign))
            np.add.at(self.chosen, chosen & 0xFFFFFFFF, float(sign))

    def with_room(self, item_count: int) -> Exposure:
        first_times = with_room(self.first_times, item_count, np.inf)
        return Exposure(
            first_times, *(with_room(each, item_count) for each in (self.shown, self.chosen))
        )

    def of_first(self, item_count: int) -> Exposure:
        return Exposure(*(each[:item_count] for each in vars(self).values()))

    @property
    def click_rate(self) -> float:
        return click_rate(self.chosen.sum(), self.shown.sum())

    def __add__(self, other: Exposure) -> Exposure:
        """Return the sum. The two may have different item counts, because a catalogue grows."""
        fewer, more = sorted((self, other), key=lambda each: len(each.shown))
        first_times, shown, chosen = (each.astype(float) for each in vars(more).values())
        known = slice(len(fewer.shown))
        np.minimum(first_times[known], fewer.first_times, out=first_times[known])
        shown[known] += fewer.shown
        chosen[known] += fewer.chosen
        return Exposure(first_times, shown, chosen)

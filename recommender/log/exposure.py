"""How much chance each item has had: since when it exists, and to how many it was shown."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from embeddings.keys import distinct, is_among
from recommender.log.histories import UserHistories

_USUAL_RATE = 0.05
_PRIOR_USERS = 100


@dataclass(frozen=True)
class Exposure:
    """Every array is [items]. Like `Links`, it is a sum over the users' histories."""

    first_times: np.ndarray
    """The time of its first event, or infinity."""
    shown: np.ndarray
    """The users who have had an impression of it."""
    chosen: np.ndarray
    """Those among them who have a positive event of it too."""

    @staticmethod
    def none(item_count: int = 0) -> Exposure:
        return Exposure(np.full(item_count, np.inf), np.zeros(item_count), np.zeros(item_count))

    @staticmethod
    def of(histories: UserHistories, item_count: int, sign: int = 1) -> Exposure:
        """A `sign` of -1 gives what takes these users off the counts."""
        entries = histories.entries
        first_times = np.full(item_count, np.inf)
        np.minimum.at(first_times, entries.ids, histories.times)
        pairs = entries.owners << 32 | entries.ids
        shown = distinct(pairs[histories.is_impression])
        chosen = (
            shown[is_among(shown, np.sort(pairs[histories.is_positive]))] if len(shown) else shown
        )
        sums = (
            sign * np.bincount(each & 0xFFFFFFFF, minlength=item_count) for each in (shown, chosen)
        )
        return Exposure(first_times, *sums)

    @property
    def click_rate(self) -> float:
        """The share of the users who choose an item that they are shown."""
        return float(
            (self.chosen.sum() + _USUAL_RATE * _PRIOR_USERS) / (self.shown.sum() + _PRIOR_USERS)
        )

    def __add__(self, other: Exposure) -> Exposure:
        """Either may have more items, as a catalogue grows."""
        fewer, more = sorted((self, other), key=lambda each: len(each.shown))
        first_times, shown, chosen = (each.astype(float) for each in vars(more).values())
        known = slice(len(fewer.shown))
        np.minimum(first_times[known], fewer.first_times, out=first_times[known])
        shown[known] += fewer.shown
        chosen[known] += fewer.chosen
        return Exposure(first_times, shown, chosen)

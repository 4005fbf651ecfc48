"""The share of lists that led to an event, with a confidence interval clustered by user.

One user's lists are not independent: a keen customer clicks on all of them, and a crawler on none.
The rate is a ratio of two sums over users. Its variance comes from a delete-one-user jackknife, and
gives the effective number of lists, rate * (1 - rate) / variance. The interval is the Wilson
interval for that number, so that it also holds for rare events. It uses Student's t quantile for
the effective number of users, which a few very active users reduce. Both steps follow Korn and
Graubard.

People check a test whenever they like, and stop at its first verdict. So the quantile is that of an
asymptotic confidence sequence (Waudby-Smith and others, arXiv 2103.06476): the probability that the
interval ever misses the true rate, over any number of checks, is at most alpha.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# The sequence is narrowest at about 500 effective lists, where its 95% half-width is 3.0 standard
# errors. It is 3.9 at 50 lists, and 4.0 at a million.
_MIXTURE_LISTS = 60


def tail_at_any_look(alpha: float, lists: float) -> float:
    """Return the normal tail probability beyond Robbins's mixture boundary at this sample size."""
    growth = 1 + lists / _MIXTURE_LISTS
    quantile = math.sqrt(growth / (growth - 1) * math.log(growth / alpha**2))
    return max(math.erfc(quantile / math.sqrt(2)) / 2, 1e-15)


@dataclass(frozen=True)
class Rate:
    """The share of one version's lists that led to one type of event."""

    credited: int
    lists: int
    effective_lists: float
    effective_users: float

    @staticmethod
    def of(users_by_lists: Mapping[int, int], credited: Mapping[tuple[int, int], int]) -> "Rate":
        """Compute the rate from the histograms of `VersionCounts`. They must count a list."""
        without_event = dict(users_by_lists)
        for (had, _), count in credited.items():
            without_event[had] = max(0, without_event.get(had, 0) - count)
        cells = {(had, 0): count for had, count in without_event.items() if count} | dict(credited)
        lists, events = np.array(list(cells), float).T
        users = np.array(list(cells.values()), float)
        all_lists = float(users @ lists)
        all_events = float(users @ events)
        rate = all_events / all_lists

        effective_users = all_lists**2 / float(users @ lists**2)  # Kish's formula
        effective = effective_users  # default: assume that a user's lists all have one outcome
        if 0 < rate < 1 and users.sum() > 1:
            rates_without = (all_events - events) / (all_lists - lists)
            variance = float(users @ (rates_without - rate) ** 2)
            effective = min(all_lists, rate * (1 - rate) / max(variance, 1e-30))
        return Rate(round(all_events), round(all_lists), effective, effective_users)

    @property
    def value(self) -> float:
        return self.credited / self.lists

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return an interval whose chance of ever missing the true rate is at most `alpha`."""
        return self._wilson(tail_at_any_look(alpha, self.effective_lists))

    def _wilson(self, tail: float) -> tuple[float, float]:
        from scipy.special import stdtrit  # slow to import, and no other route needs it

        quantile = float(stdtrit(max(1.0, self.effective_users - 1), 1 - tail))
        weight = quantile**2 / self.effective_lists
        centre = (self.value + weight / 2) / (1 + weight)
        spread = self.value * (1 - self.value) * weight + weight**2 / 4
        half_width = math.sqrt(spread) / (1 + weight)
        return max(0.0, centre - half_width), min(1.0, centre + half_width)

    def interval_over(self, other: "Rate", alpha: float) -> tuple[float, float]:
        """Return the interval for this rate minus another, by Newcombe's method."""
        tail = tail_at_any_look(alpha, 2 / (1 / self.effective_lists + 1 / other.effective_lists))
        low, high = self._wilson(tail)
        other_low, other_high = other._wilson(tail)
        difference = self.value - other.value
        below = math.hypot(self.value - low, other_high - other.value)
        above = math.hypot(high - self.value, other.value - other_low)
        return difference - below, difference + above

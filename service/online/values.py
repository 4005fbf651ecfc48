"""The value of events for each user, with an interval that holds at every look.

Most users spend nothing, and a few spend a hundred times the usual. One such order would decide a
test of means, or make its interval useless. So each user's sum is capped (winsorized) at a level
that all versions share, which keeps equal versions equal. The interval is the asymptotic
confidence sequence of `rates.py`, around the capped mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from service.online.rates import tail_at_any_look

_CAPPED_SHARE = 0.01
_LEAST_CAPPED = 3


def common_cap(sums: Sequence[float]) -> float:
    """Return the size above which lie the largest 1% of these users' sums, and at least three."""
    sizes = np.sort(np.abs(sums))
    capped = min(max(_LEAST_CAPPED, int(_CAPPED_SHARE * len(sizes))), (len(sizes) - 1) // 2)
    return float(sizes[-1 - capped])


@dataclass(frozen=True)
class MeanValue:
    """Of one version and one type of event."""

    total: float
    users: int
    spenders: int
    cap: float
    capped: float
    """The mean of the capped sums over all users."""
    variance: float
    """Of that mean."""

    @staticmethod
    def of(sums: Sequence[float], users: int, cap: float) -> "MeanValue":
        """`sums` has those of the users who have any."""
        users = max(users, len(sums))
        capped = np.clip(sums, -cap, cap)
        mean = float(capped.sum()) / users
        squares = float(np.square(capped - mean).sum()) + (users - len(sums)) * mean**2
        # One more user at the cap, or a version without a spender would seem to be known exactly.
        return MeanValue(
            math.fsum(sums), users, len(sums), cap, mean, (squares + cap**2) / users**2
        )

    def interval(self, alpha: float) -> tuple[float, float]:
        return _around(self.capped, self.variance, self.users, self.spenders, alpha)

    def interval_over(self, other: "MeanValue", alpha: float) -> tuple[float, float]:
        """Return the same for this capped mean less another."""
        users = 2 / (1 / self.users + 1 / other.users)
        spenders = self.spenders + other.spenders
        variance = self.variance + other.variance
        return _around(self.capped - other.capped, variance, users, spenders, alpha)


def _around(
    mean: float, variance: float, users: float, spenders: int, alpha: float
) -> tuple[float, float]:
    """The variance is estimated from the spenders alone, who set Student's degrees of freedom."""
    from scipy.special import stdtrit  # slow to import, and no other route needs it

    quantile = float(stdtrit(max(1, spenders - 1), 1 - tail_at_any_look(alpha, users)))
    return mean - quantile * math.sqrt(variance), mean + quantile * math.sqrt(variance)

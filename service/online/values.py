"""The mean event value per user, with an interval that stays valid under repeated checks.

Most users spend nothing, and a few spend a hundred times the usual amount. One such order would
decide a test of means, or make its interval useless. So each user's sum is capped (winsorized). All
versions share the cap, so that it adds no difference between equal versions. The interval is the
asymptotic confidence sequence of `rates.py`, around the capped mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from service.online.rates import tail_at_any_look

_CAPPED_SHARE = 0.01
_LEAST_CAPPED = 3


def common_cap(sums: Sequence[float]) -> float:
    """Return the cap on users' absolute sums that clips the largest 1%, and at least three.

    With few sums, it clips fewer than half of them.
    """
    sizes = np.sort(np.abs(sums))
    capped = min(max(_LEAST_CAPPED, int(_CAPPED_SHARE * len(sizes))), (len(sizes) - 1) // 2)
    return float(sizes[-1 - capped])


@dataclass(frozen=True)
class MeanValue:
    """The value per user of one type of event, for one version."""

    total: float
    users: int
    spenders: int
    cap: float
    capped: float
    """The mean of the capped sums over all users."""
    variance: float
    """The variance of the capped mean."""

    @staticmethod
    def of(sums: Sequence[float], users: int, cap: float) -> "MeanValue":
        """Compute the mean over `users` users. `sums` covers only those that have any value."""
        users = max(users, len(sums))
        capped = np.clip(sums, -cap, cap)
        mean = float(capped.sum()) / users
        squares = float(np.square(capped - mean).sum()) + (users - len(sums)) * mean**2
        # Add one pseudo-user at the cap. Otherwise a version with no spenders has zero variance.
        return MeanValue(
            math.fsum(sums), users, len(sums), cap, mean, (squares + cap**2) / users**2
        )

    def interval(self, alpha: float) -> tuple[float, float]:
        return _around(self.capped, self.variance, self.users, self.spenders, alpha)

    def interval_over(self, other: "MeanValue", alpha: float) -> tuple[float, float]:
        """Return the interval for this capped mean minus another."""
        users = 2 / (1 / self.users + 1 / other.users)
        spenders = self.spenders + other.spenders
        variance = self.variance + other.variance
        return _around(self.capped - other.capped, variance, users, spenders, alpha)


def _around(
    mean: float, variance: float, users: float, spenders: int, alpha: float
) -> tuple[float, float]:
    """Return the confidence sequence's interval around a mean.

    The variance estimate rests on the spenders, so they set Student's degrees of freedom.
    """
    from scipy.special import stdtrit  # slow to import, and no other route needs it

    quantile = float(stdtrit(max(1, spenders - 1), 1 - tail_at_any_look(alpha, users)))
    return mean - quantile * math.sqrt(variance), mean + quantile * math.sqrt(variance)

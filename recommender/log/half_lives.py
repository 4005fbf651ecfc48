"""Chooses how fast counts fade, by how well each half-life predicts the log's own next events.

The choice depends on how fast the items change, and not on the length of the log. So it is minutes
on a news site, however many nights it has been retrained, and weeks in a furniture shop.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

_LADDER = 300.0 * 4.0 ** np.arange(9)  # from 5 minutes to 228 days
_KEPT_RUNGS = 5  # the best, one shorter and three longer
_CUTS = 48
_CUT_SHARE = 0.25  # of the events: the newest, among which the cuts lie
_NEXT_EVENTS = 100
_STALE_SHARE = 0.1
_HABIT_SHARES = (0.25, 0.06)


@dataclass(frozen=True)
class HalfLives:
    """All are in seconds. A log without a clock has none. These names are public and stored."""

    counts: list[float] = field(default_factory=list)
    """Each item's votes are counted under each of these, which are sorted."""
    trend: float | None = None
    trend_without_events: float | None = None
    """The two among `counts` that best tell what is popular, with and without live events."""
    habits: list[float] = field(default_factory=list)
    """How fast a user's own events fade, the longest first."""

    @property
    def of_follows(self) -> float:
        return self.counts[3] if self.counts else np.inf

    @property
    def longest(self) -> float:
        return self.counts[-1] if self.counts else np.inf

    def trend_row(self, liveness: float) -> int:
        """Return the row of `DecayedCounts` by which popular items are listed."""
        life = self.trend if liveness >= 0.5 else self.trend_without_events
        return 0 if life is None else 1 + self.counts.index(life)

    @staticmethod
    def choose(items: np.ndarray, ages: np.ndarray) -> HalfLives:
        """Both arrays are [votes]. An even sample of the log's votes will do."""
        order = np.argsort(-ages, kind="stable")
        items, times = np.unique(items[order], return_inverse=True)[1], -ages[order]
        cuts = np.linspace(1 - _CUT_SHARE, 1, _CUTS, endpoint=False)
        # A habit fades in the time that the newest quarter, or sixteenth, of the log took.
        least = ages[ages > 0].min() if ages.any() else 1.0
        habits = np.quantile(ages, _HABIT_SHARES).clip(least) if len(ages) else np.ones(2)
        # A log in which nothing has changed is no evidence that nothing will, for longer.
        rungs = max(1, int(_LADDER.searchsorted(habits[0], "right")))
        shortest = _shortest_rung(times)
        best = max(shortest, _best(_scores(items, times, cuts, _NEXT_EVENTS)[:rungs]))
        first = min(max(best - 1, shortest), len(_LADDER) - _KEPT_RUNGS)
        kept = slice(first, first + _KEPT_RUNGS)
        stale = _scores(items, times, np.array([1 - _STALE_SHARE]), len(items))
        stale = stale[: max(rungs, best + 1)]
        return HalfLives(
            counts=_LADDER[kept].tolist(),
            trend=float(_LADDER[best]),
            trend_without_events=float(_LADDER[max(best, first + _best(stale[kept]))]),
            habits=habits.tolist(),
        )


def _shortest_rung(times: np.ndarray) -> int:
    """In a log of dates, all rungs far below a day count the last day alone. One is enough."""
    moments, sizes = np.unique(times, return_counts=True)
    if len(moments) < 2:
        return 0
    step = np.median(np.repeat(np.diff(moments), sizes[1:]))
    return max(0, int(_LADDER.searchsorted(step / 4, "right")) - 1)


def _best(scores: np.ndarray) -> int:
    """Return the best rung. Where rungs tie, the last."""
    return int(np.flatnonzero(scores >= scores.max() - 1e-3 * abs(scores.max()))[-1])


def _scores(items: np.ndarray, times: np.ndarray, cuts: np.ndarray, horizon: int) -> np.ndarray:
    """Return [rungs]: how well the shares of votes before each cut predict the next `horizon`.

    It is the quadratic (Brier) score, 2 p(item) - sum(p^2). Unlike the likelihood it is decided by
    the most popular items, as a top ten is. `times` are sorted, and `cuts` are shares of them.
    """
    scores = np.zeros(len(_LADDER))
    if not len(items):
        return scores
    counts = np.zeros((len(_LADDER), items.max() + 1))
    is_known = np.zeros(counts.shape[1], bool)
    start, now = 0, times[0]
    for cut in np.unique(times.searchsorted(times[(cuts * len(times)).astype(int)])).tolist():
        if not cut:
            continue
        counts *= np.exp2((now - times[cut - 1]) / _LADDER)[:, None]
        now = times[cut - 1]
        for row, life in zip(counts, _LADDER, strict=True):
            np.add.at(row, items[start:cut], np.exp2((times[start:cut] - now) / life))
        is_known[items[start:cut]] = True
        start = cut
        # Events that share a time are in no order, so the last moment is taken whole.
        later = items[cut : times.searchsorted(times[cut : cut + horizon][-1], "right")]
        later = later[is_known[later]]
        if len(later):
            shares = counts / counts.sum(axis=1, keepdims=True)
            scores += 2 * shares[:, later].mean(axis=1) - np.square(shares).sum(axis=1)
    return scores

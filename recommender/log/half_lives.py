"""Chooses the half-lives of decayed counts, by how well each predicts the log's own next events.

The choice depends on how fast the popular items change, and not on the length of the log. So it is
minutes on a news site, however many nights it has been retrained, and weeks in a furniture shop.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

_LADDER = 300.0 * 4.0 ** np.arange(9)  # the candidates, or rungs: from 5 minutes to 228 days
_KEPT_RUNGS = 5  # the best, one shorter and three longer
_CUTS = 48
_CUT_SHARE = 0.25  # the evaluation cuts lie in this newest share of the events
_NEXT_EVENTS = 100
_STALE_SHARE = 0.1
_HABIT_SHARES = (0.25, 0.06)


@dataclass(frozen=True)
class HalfLives:
    """The half-lives with which events decay, in seconds. A log without timestamps has none.

    These field names are public and stored.
    """

    counts: list[float] = field(default_factory=list)
    """The half-lives with which each item's votes are counted, in ascending order."""
    trend: float | None = None
    trend_without_events: float | None = None
    """The half-life in `counts` that best predicts popularity when no live events arrive.

    `trend` is the one that predicts it best when they do.
    """
    habits: list[float] = field(default_factory=list)
    """The half-lives of a user's own events, longest first."""

    @property
    def of_follows(self) -> float:
        return self.counts[3] if self.counts else np.inf

    @property
    def longest(self) -> float:
        return self.counts[-1] if self.counts else np.inf

    def trend_row(self, liveness: float) -> int:
        """Return the row of `DecayedCounts` that ranks popular items at this `liveness`."""
        life = self.trend if liveness >= 0.5 else self.trend_without_events
        return 0 if life is None else 1 + self.counts.index(life)

    @staticmethod
    def choose(items: np.ndarray, ages: np.ndarray) -> HalfLives:
        """Choose the half-lives from the item and the age of each vote, both [votes].

        An evenly spaced sample of the log's votes is enough.
        """
        order = np.argsort(-ages, kind="stable")
        items, times = np.unique(items[order], return_inverse=True)[1], -ages[order]
        cuts = np.linspace(1 - _CUT_SHARE, 1, _CUTS, endpoint=False)
        # The habit half-lives are the time spans of the newest 25% and 6% of the votes.
        least = ages[ages > 0].min() if ages.any() else 1.0
        habits = np.quantile(ages, _HABIT_SHARES).clip(least) if len(ages) else np.ones(2)
        # Cap the best half-life at the span of that newest 25%. Stable popularity in a short log is
        # no evidence that it stays stable for longer.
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
    """Return the index of the shortest half-life that the timestamps' resolution makes useful.

    If timestamps are whole dates, all half-lives far below a day count only the last day, so one of
    them is enough.
    """
    moments, sizes = np.unique(times, return_counts=True)
    if len(moments) < 2:
        return 0
    step = np.median(np.repeat(np.diff(moments), sizes[1:]))
    return max(0, int(_LADDER.searchsorted(step / 4, "right")) - 1)


def _best(scores: np.ndarray) -> int:
    """Return the index of the best score. Of those within 0.1% of the best, take the last."""
    return int(np.flatnonzero(scores >= scores.max() - 1e-3 * abs(scores.max()))[-1])


def _scores(items: np.ndarray, times: np.ndarray, cuts: np.ndarray, horizon: int) -> np.ndarray:
    """Return [half-lives]: how well decayed vote shares at each cut predict the next votes.

    It is the quadratic (Brier) score, 2 p(item) - sum(p^2), over the next `horizon` votes. Unlike
    the likelihood it is decided by the most popular items, as a top ten is. `times` are sorted, and
    `cuts` are fractions of their length.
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
        # Events with equal timestamps are unordered, so include all those at the last one.
        later = items[cut : times.searchsorted(times[cut : cut + horizon][-1], "right")]
        later = later[is_known[later]]
        if len(later):
            shares = counts / counts.sum(axis=1, keepdims=True)
            scores += 2 * shares[:, later].mean(axis=1) - np.square(shares).sum(axis=1)
    return scores

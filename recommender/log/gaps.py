"""Gaps in a log: times at which nothing was recorded, as opposed to times at which nothing sold.

One lies between an old export and the first live event. If it counted, everything in the export
would be equally old, and recent best sellers could not be told from last year's.
"""

import numpy as np

_USUAL_PART = (0.5, 0.9)  # of the events by age. It has the nights and weekends that are no gaps.


class Gaps:
    """The pauses among the newest tenth of the events that are twice as long as any just before."""

    def __init__(self, times: np.ndarray) -> None:
        """`times` are in seconds, in any order. A sample will do if it has the newest."""
        times = np.sort(times)
        start, stop = (int(share * (len(times) - 1)) for share in _USUAL_PART)
        pauses = np.diff(times)
        longest_usual = pauses[start:stop].max(initial=0) or np.inf
        gaps = stop + np.flatnonzero(pauses[stop:] > 2 * longest_usual)
        ends = np.cumsum(pauses[gaps])
        # The knots of a piecewise linear function: the time that has gone by in gaps.
        self._times = np.stack([times[gaps], times[gaps + 1]], axis=1).ravel()
        self._gone = np.stack([ends - pauses[gaps], ends], axis=1).ravel()

    def closed(self, times: np.ndarray) -> np.ndarray:
        """These times, on a clock that stands still during the gaps."""
        if not len(self._times):
            return times
        return np.asarray(times - np.interp(times, self._times, self._gone))

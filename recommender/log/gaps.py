"""Gaps in a log: periods in which recording was off, as opposed to periods without activity.

A typical gap lies between an old export and the first live event. If it counted towards ages,
everything in the export would be about equally old, and recent best sellers could not be told from
last year's.
"""

import numpy as np

# The quantiles of event time between which pauses count as normal, such as nights and weekends.
_USUAL_PART = (0.5, 0.9)


class Gaps:
    """The gaps among the newest 10% of the events.

    A gap is a pause over twice as long as the longest one among the 40% of events before those.
    """

    def __init__(self, times: np.ndarray) -> None:
        """Find the gaps in `times`, in seconds and in any order.

        A sample is enough if it includes the newest time.
        """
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
        """Return each time minus the total length of the gaps before it."""
        if not len(self._times):
            return times
        return np.asarray(times - np.interp(times, self._times, self._gone))

"""The current time of a version that has live events, and the live events' decayed counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recommender.log.counts import RunningCounts
from recommender.log.histories import Histories, SplitPart
from recommender.log.live_events import SERIALS_A_SECOND, EventArrays

_RECENT_SHARE = 0.25  # of the stored entries, from which the usual pace of events is taken
_TELLING_VOTES = 30
_SLOWEST_PACE = 4  # times the usual gap between two events


@dataclass(frozen=True)
class LogClock:
    """Gives the ages of events, measured from the newest event and ignoring gaps in the record.

    A model may be trained on last year's export, and get one event today. With true ages, that
    event alone would decide what is popular, and every customer would seem inactive for a year. So
    each newer live event ages the stored ones by at most 4 times the usual gap between events.
    """

    stored: Histories
    last: int
    """The last `SplitPart` of the stored events that is read."""
    newest: float
    elapsed: float
    """The age of the newest stored event. This and the timestamp `newest` are in seconds."""
    liveness: float
    """The confidence, from 0 to 1, that the site is sending its events.

    It is n / (n + 30), where n counts the live votes that are newer than all stored events.
    """
    delay: float
    """The seconds from the newest live event's timestamp to its arrival."""

    def ages(self, times: np.ndarray) -> np.ndarray:
        without_gap = self.elapsed + self.stored.ages(times, self.last)
        return np.asarray(np.minimum(self.newest - times, without_gap))


class LiveCounts:
    """The decayed votes that live events add to each item, and the `LogClock` that they advance."""

    def __init__(
        self, histories: Histories, last: int, has_clock: bool, half_lives: Sequence[float]
    ) -> None:
        self._half_lives = half_lives
        self._histories = histories
        self._last = last
        self._has_clock = has_clock
        self._stored_newest = histories.newest(last) if has_clock else 0.0
        self._usual_gap = _usual_gap(histories, last) if has_clock else 0.0
        self.touched: list[np.ndarray] = []
        """The positions of the items with new events since the caller last cleared this list."""
        self.reset()

    def reset(self) -> None:
        self.counts = RunningCounts.zeros(self._half_lives)
        """The counts, decayed to the time of the newest event."""
        self.newest = self._stored_newest
        self._later_events = 0
        self._later_votes = 0
        self._delay = 0.0

    def advance(self, events: EventArrays, sign: int = 1) -> None:
        """Advance the clock for these events. With `sign` -1, remove them from its event totals."""
        newest = float(events.times.max(initial=self.newest))
        self.counts = self.counts.aged(newest - self.newest)
        self.newest = newest
        if self.is_newest_among(events):
            self._delay = events.serials.max() / SERIALS_A_SECOND - newest
        # Skip repeats: one visitor's repeated hits are no evidence that time has passed.
        is_repeat = (events.withdrawn_strengths > 0) & (
            events.withdrawn_times > self._stored_newest
        )
        is_later = (events.times > self._stored_newest) & ~is_repeat
        self._later_events += sign * int(is_later.sum())
        self._later_votes += sign * int((is_later & (events.strengths > 0)).sum())

    def add(
        self, item_count: int, positions: np.ndarray, events: EventArrays, sign: int = 1
    ) -> None:
        """Add events to the counts, or with `sign` -1 subtract them. Call `advance` first.

        Unknown items (position -1) and events that are not positive add nothing.
        """
        is_counted = (positions >= 0) & (events.strengths > 0)
        events = events.take(is_counted)
        self.counts = self.counts.with_events(
            np.tile(positions[is_counted], 2),
            np.maximum(self.newest - np.append(events.times, events.withdrawn_times), 0),
            sign * np.append(events.strengths, -events.withdrawn_strengths),
            item_count,
        )
        # An impression can also set an item's first-seen time.
        self.touched.append(positions[positions >= 0])

    def is_newest_among(self, events: EventArrays) -> bool:
        return bool((events.times >= self.newest).any())

    @property
    def clock(self) -> LogClock | None:
        if not self._has_clock:
            return None
        borne_out = _SLOWEST_PACE * self._usual_gap * self._later_events
        elapsed = min(self.newest - self._stored_newest, borne_out)
        liveness = self._later_votes / (self._later_votes + _TELLING_VOTES)
        return LogClock(self._histories, self._last, self.newest, elapsed, liveness, self._delay)


def _usual_gap(histories: Histories, last: int) -> float:
    """Return the mean seconds between consecutive entries in the newest quarter of the log."""
    assert histories.times is not None
    ages = histories.ages(histories.times[histories.sample_of_entries(last)], last)
    if not ages.any():
        return 1.0
    span = max(np.quantile(ages, _RECENT_SHARE), ages[ages > 0].min())
    entries = len(histories.items) if last == SplitPart.TEST else (histories.parts <= last).sum()
    return float(span / (_RECENT_SHARE * entries))

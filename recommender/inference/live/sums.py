"""What the live events add to a version's links and exposure."""

from dataclasses import replace

import numpy as np

from recommender.log.exposure import Exposure
from recommender.log.half_lives import HalfLives
from recommender.log.links import Links
from recommender.store.segments import segments_of_events
from recommender.store.version_data import VersionData

_USERS_AT_ONCE = 4096


class LiveSums:
    """Both are sums over users, so a change adds each user's new history and takes off the old."""

    def __init__(self, half_lives: HalfLives, now: float) -> None:
        self._no_links = self.links = Links.none(half_lives)
        self._exposure = Exposure.none()
        self._now = now

    def exposure(self, item_count: int) -> Exposure:
        """Return views of arrays that later changes go on writing to, so that none is a copy."""
        self._exposure = self._exposure.with_room(item_count)
        return self._exposure.of_first(item_count)

    def advance(self, now: float) -> None:
        """Let the links fade up to the time of the newest event."""
        self.links = self.links.aged(now - self._now)
        self._now = now

    def change(
        self, user_keys: np.ndarray, before: VersionData | None, after: VersionData | None
    ) -> None:
        """Count these users as they are `after`, in place of how they were `before`."""
        for start in range(0, len(user_keys), _USERS_AT_ONCE):
            keys = user_keys[start : start + _USERS_AT_ONCE]
            difference = self._no_links  # most pairs cancel here, and never reach the large runs
            for sign, data in ((-1, before), (1, after)):
                histories = data and data.log.histories(keys)
                if data and histories and len(histories.times):
                    times = histories.times[histories.is_positive]
                    ages = (
                        self._now - times if data.log.settings.has_clock else np.zeros(len(times))
                    )
                    segments = segments_of_events(data, keys, histories)
                    difference = difference.with_histories(histories, ages, segments, sign)
                    self.exposure(len(data.log.items.keys)).add(histories, sign)
            self.links = self.links.absorbing(difference)

    def note_added(self, item_count: int, positions: np.ndarray, times: np.ndarray) -> None:
        """An item that was added by hand exists from then on, though it has no event yet."""
        np.minimum.at(self.exposure(item_count).first_times, positions, times)

    def forget_events(self) -> None:
        """Start again from no events. The items keep their ages."""
        first_times = self._exposure.first_times
        self.links = self._no_links
        self._exposure = replace(Exposure.none(len(first_times)), first_times=first_times)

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
    """The links and exposure that live events add.

    Both are sums over users, so a change adds each user's new history and subtracts the old one.
    """

    def __init__(self, half_lives: HalfLives, now: float) -> None:
        self._no_links = self.links = Links.none(half_lives)
        self._exposure = Exposure.none()
        self._now = now

    def exposure(self, item_count: int) -> Exposure:
        """Return the exposure as views, to avoid a copy. Later changes show through them."""
        self._exposure = self._exposure.with_room(item_count)
        return self._exposure.of_first(item_count)

    def advance(self, now: float) -> None:
        """Decay the links to `now`, the time of the newest event."""
        self.links = self.links.aged(now - self._now)
        self._now = now

    def change(
        self, user_keys: np.ndarray, before: VersionData | None, after: VersionData | None
    ) -> None:
        """Subtract these users' histories in `before`, and add their histories in `after`."""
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
        """Record when items were added through the API. They age from then, even without events."""
        np.minimum.at(self.exposure(item_count).first_times, positions, times)

    def forget_events(self) -> None:
        """Reset the links and the counts. The items keep their first-seen times."""
        first_times = self._exposure.first_times
        self.links = self._no_links
        self._exposure = replace(Exposure.none(len(first_times)), first_times=first_times)

"""Chooses the items for a list's `explore` places, by Thompson sampling among the least exposed.

An item's lift is its clicks divided by those that an average item would get from the same exposure:

    expected   impressions x the site's click rate + clicks that had no impression + age
    lift       drawn from Gamma(1 + clicks) / (1 + expected)
    priority   lift / (1 + expected), so that an item is explored less as its exposure grows

Age is measured in units of the middle half-life, `HalfLives.counts[2]`, and capped at 3. It keeps
old items that nobody reads from crowding out new ones. The random draws are hashes of the user, the
item and the log's time in steps of ten minutes, so the pages of one list are consistent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from embeddings.keys import mix
from recommender.inference.served import ServedModel
from recommender.models.sources import PopularityOrder
from recommender.store.item_times import appeared_or

# The sizes of the first pool of least exposed items, and of a second for when the rules use it up.
_POOLS = (200, 20_000)
_MOST_AGE = 3.0
_ROUND_SECONDS = 600


def _uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a number between 0 and 1 for each key."""
    return ((mix(keys, seed) >> np.uint64(12)) + 0.5) / 2.0**52


class ItemEvidence:
    """Each item's actual and expected clicks, in one state of a version's live data."""

    def __init__(self, served: ServedModel) -> None:
        data, exposure = served.data, served.exposure
        assert data.catalogue is not None
        self.keys = data.catalogue.keys
        self.clicks = np.maximum(data.catalogue.popularity, exposure.chosen)
        self.expected = self.clicks - exposure.chosen + exposure.shown * exposure.click_rate
        self.round = 0
        lives = served.half_lives.counts
        if lives:
            ages = data.log.ages(appeared_or(data.item_times.appeared, exposure.first_times))
            self.expected += (ages / lives[2]).clip(0, _MOST_AGE)
            self.round = int(data.log.now // _ROUND_SECONDS)
        tie_breaks = 1e-3 * _uniform(self.keys, self.round)
        self.least_known = PopularityOrder(tie_breaks - self.expected)


@dataclass(frozen=True)
class Exploration:
    """One request's `explore`."""

    evidence: ItemEvidence
    share: float
    user_key: int
    ignored: np.ndarray
    """The positions that the user has been shown already."""

    def places(self) -> Iterator[bool]:
        """Yield whether each place is for exploration: evenly spaced, from a random start."""
        start = float(_uniform(np.array([self.user_key]), self.evidence.round)[0])
        return (
            int(start + (place + 1) * self.share) > int(start + place * self.share)
            for place in count()
        )

    def items(
        self, excluded: np.ndarray, allowed: np.ndarray | None, boosts: np.ndarray | None
    ) -> Iterator[int]:
        """Yield positions by priority times boost. An item that a boost lowers is left out."""
        from scipy.special import gammaincinv  # slow to import, and most servers never explore

        evidence, excluded = self.evidence, np.append(excluded, self.ignored)
        for size in _POOLS:
            pool = evidence.least_known.best(size, excluded, allowed)
            excluded = np.append(excluded, pool)
            factors = np.ones(len(pool)) if boosts is None else boosts[pool]
            pool, factors = pool[factors >= 1], factors[factors >= 1]
            draws = _uniform(mix(evidence.keys[pool], self.user_key), evidence.round)
            priorities = (
                gammaincinv(1 + evidence.clicks[pool], draws) / (1 + evidence.expected[pool]) ** 2
            )
            yield from pool[np.argsort(-priorities * factors)].tolist()

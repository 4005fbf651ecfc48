"""The source of what is new for a log that has a clock."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import Events
from recommender.models.blend.counts import BlendCounts
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import PopularityOrder, tie_breaks
from recommender.store.version_data import VersionData

_MINUTE = 60.0


class FreshItems:
    """The `CandidateSource` of the newest items.

    Its signals about items are multiplied by `liveness`. So the ranker has weights for an item's
    age and its latest counts that apply only while live events keep those up to date.
    """

    def __init__(self, data: VersionData, counts: BlendCounts) -> None:
        self._data = data
        self._counts = counts
        names = [
            "age",
            "age against the last item's",
            "is newer than the last visit",
            "is untrained",
        ]
        names += [f"live count {row}" for row in range(len(counts.recent_first))]
        self.priors = dict.fromkeys([*names, "idle", "liveness"], 0.0)

    @cached_property
    def _appeared(self) -> np.ndarray:
        return self._data.item_times.appeared_or(self._counts.exposure.first_times)

    @cached_property
    def newest(self) -> PopularityOrder:
        """Among equally new items, as those of one date are, the more popular comes first."""
        return PopularityOrder(self._appeared + tie_breaks(self._counts.trend).astype(float))

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        for user in range(len(users)):
            newest = self.newest.best(count // 4, excluded.ids_of(user), allowed)
            yield Proposal(newest, partial(self._signals, users.history.of_user(user)))

    def _signals(self, events: Events, positions: np.ndarray) -> list[np.ndarray]:
        assert events.ages is not None and self._data.catalogue is not None
        last_item = events.items.ids[-1:]
        ages = self._data.log.ages(self._appeared[np.append(positions, last_item)]).clip(0)
        log_ages = np.log1p(ages / _MINUTE)
        count = len(positions)
        idle = events.ages[-1] if len(last_item) else np.inf
        of_items = [
            log_ages[:count],
            log_ages[:count] - log_ages[-1] if len(last_item) else np.zeros(count),
            ages[:count] < idle,
            self._data.catalogue.train_counts[positions] == 0,
            *np.log(self._counts.recent_first.take(positions, axis=1) + 0.1),
        ]
        liveness = self._counts.liveness
        of_moment = [np.log1p(min(idle, 1e9) / _MINUTE), liveness]
        return [
            *(liveness * each for each in of_items),
            *(np.full(count, each) for each in of_moment),
        ]

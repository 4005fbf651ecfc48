"""The candidate source of the newest items, for a log with timestamps."""

from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import Events
from recommender.models.blend.counts import BlendCounts
from recommender.models.protocols import Proposal, UserBatch
from recommender.store.version_data import VersionData

_MINUTE = 60.0


class FreshItems:
    """The `CandidateSource` of the newest items.

    Its item signals are multiplied by `liveness`, which is 0 without live events and nears 1 with
    many. So the ranker's weights for an item's age and latest counts apply only while live events
    keep those up to date.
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

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        newest = self._counts.newest.best_of_each(count // 4, excluded, allowed)
        return Proposal(newest, partial(self._signals, users.history))

    def _signals(self, events: Events, positions: Bags) -> list[np.ndarray]:
        latest, lengths, liveness = events.last(1), positions.lengths, self._counts.liveness
        assert latest.ages is not None and self._data.catalogue is not None
        has_item = latest.items.lengths > 0
        idle = np.full(len(lengths), 1e9)
        idle[has_item] = latest.ages
        of_moment = [
            np.log1p(idle / _MINUTE, dtype=np.float32).repeat(lengths),
            np.full(len(positions.ids), liveness, np.float32),
        ]
        if not liveness:
            return [np.zeros_like(of_moment[0])] * (len(self.priors) - 2) + of_moment

        ages = self._ages(positions.ids)
        log_ages = np.log1p(ages / _MINUTE, dtype=np.float32)
        of_last_item = np.zeros(len(lengths), np.float32)
        of_last_item[has_item] = np.log1p(self._ages(latest.items.ids) / _MINUTE)
        of_items = [
            log_ages,
            (log_ages - of_last_item.repeat(lengths)) * has_item.repeat(lengths),
            ages < np.where(has_item, idle, np.inf).repeat(lengths),
            self._data.catalogue.train_counts[positions.ids] == 0,
            *(np.log(each.counts[positions.ids] + 0.1) for each in self._counts.recent_first),
        ]
        return [*(np.float32(liveness) * each for each in of_items), *of_moment]

    def _ages(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._data.log.ages(self._counts.appeared[positions]).clip(0))

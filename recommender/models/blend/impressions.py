"""Signals from impressions: how often a user has ignored an item, and the item's click rate."""

from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.exposure import click_rate
from recommender.log.histories import Events
from recommender.models.blend.counts import BlendCounts
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.simple_rules import time_decays
from recommender.models.sparse_scores import SparseScores

_PRIOR_CLICKS = 3


class IgnoredItems:
    """A `CandidateSource` that proposes no items. Its weights are fitted to the shown lists."""

    priors = {"ignored": -0.4, "ignored lately": -0.2, "click rate": 0.5}

    def __init__(self, counts: BlendCounts) -> None:
        _, self._shown, self._chosen = counts.exposure
        self._half_life = counts.half_lives.counts[1]

    @cached_property
    def _usual_rate(self) -> float:
        return click_rate(self._chosen.total, self._shown.total)

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        ignored = users.ignored or Events(Bags.empty(len(users)))
        terms = [np.ones(len(ignored.items.ids)), *time_decays(ignored, [self._half_life])]
        views = SparseScores.of_terms(len(self._shown), ignored.items, terms)
        return Proposal(np.empty((len(users), 0), np.int64), partial(self._signals, views))

    def _signals(self, views: SparseScores, positions: Bags) -> list[np.ndarray]:
        clicks = self._chosen[positions.ids].clip(0)
        expected = self._shown[positions.ids].clip(0) * self._usual_rate
        lift = (clicks + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
        return [*np.log1p(views.at(positions)), np.log(lift)]

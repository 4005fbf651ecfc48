"""What is popular among the users, or on the occasions, that share a value such as a country."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from recommender.features.schema import Schema
from recommender.models.blend.counts import BlendCounts
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import SparseScores
from recommender.store.segments import segments_of

_MOST_SEGMENTS = 16  # of one request
_SHARE_SCALE = 1e5  # so that log(1 + share) is above 0, and yet a logarithm
_PRIOR_VOTES = 2.0
_LONG_RUN_SHARE = 0.1  # beside the trend, so that an item that sold nothing lately has a share too


class SegmentItems:
    """The `CandidateSource` of an item's share of all votes now, times its lift in the segments.

    A lift is (votes in the segment + 2) / (votes expected from the segment's size + 2). Segments
    overlap, as a region and a country do, so n of them count as the root of n.
    """

    priors = {"log share": 0.0, "log lift": 0.5}

    def __init__(self, schema: Schema, counts: BlendCounts) -> None:
        self._schema = schema
        self._counts = counts
        self._votes = counts.links.segments

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's share under the segments' half-life, and its share now."""
        long_run, now = (
            row / (row.sum() or 1) for row in (self._counts.decayed_counts[-1], self._counts.trend)
        )
        return long_run, now + _LONG_RUN_SHARE * long_run

    def knows(self, users: UserBatch) -> np.ndarray:
        segments = segments_of(self._schema, users.context)
        return segments.any(self._votes.has(segments.ids))

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        segments = segments_of(self._schema, users.context)
        item_count = self._counts.item_count
        for user in range(len(users)):
            keys = segments.ids_of(user)
            keys = keys[self._votes.has(keys)][:_MOST_SEGMENTS]
            places, items, weights = self._votes.rows(keys)
            terms = [weights * (places == place) for place in range(max(len(keys), 1))]
            votes = SparseScores(item_count, items, terms)
            signals = partial(self._signals, votes, np.sum(terms, axis=1, keepdims=True).clip(0))
            scores = SparseScores(item_count, votes.items, signals(votes.items)[:1])
            yield Proposal(scores.best([count], excluded.ids_of(user), allowed), signals)

    def _signals(
        self, votes: SparseScores, sizes: np.ndarray, positions: np.ndarray
    ) -> list[np.ndarray]:
        long_run, now = self._shares
        lifts = (votes.at(positions).clip(0) + _PRIOR_VOTES) / (
            sizes * long_run[positions] + _PRIOR_VOTES
        )
        log_lift = np.log(lifts).sum(axis=0) / len(lifts) ** 0.5
        return [np.log1p(_SHARE_SCALE * now[positions] * np.exp(log_lift)), log_lift]

"""Popularity within a segment: the users or contexts that share a value, such as a country."""

from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.features.schema import Schema
from recommender.models.blend.counts import BlendCounts
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sparse_scores import SparseScores
from recommender.store.segments import segments_of

_MOST_SEGMENTS = 16  # per request
_SHARE_SCALE = 1e5  # so that log1p(scale * share) is positive, yet close to a logarithm
_PRIOR_VOTES = 2.0
_LONG_RUN_SHARE = 0.1  # added to the trend, so that an item with no recent events has a share too


class SegmentItems:
    """A `CandidateSource` that scores an item's current share of votes times its segment lift.

    A lift is (votes in the segment + 2) / (votes expected from the segment's size + 2). Segments
    overlap, as a region and a country do, so the sum of n log lifts is divided by sqrt(n).
    """

    priors = {"log share": 0.0, "log lift": 0.5}

    def __init__(self, schema: Schema, counts: BlendCounts) -> None:
        self._schema = schema
        self._counts = counts
        self._votes = counts.links.segments

    def _shares(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's share under the segments' half-life, and its share now."""
        rows = (self._counts.decayed_counts[-1], self._counts.trend.counts)
        long_run, now = (row[positions] / (row.total or 1) for row in rows)
        return long_run, now + _LONG_RUN_SHARE * long_run

    def knows(self, users: UserBatch) -> np.ndarray:
        segments = segments_of(self._schema, users.context)
        return segments.any(self._votes.has(segments.ids))

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        segments = segments_of(self._schema, users.context)
        segments = segments.where(self._votes.has(segments.ids))
        turns = segments.lengths[segments.owners] - 1 - segments.steps_back
        segments, turns = segments.where(turns < _MOST_SEGMENTS), turns[turns < _MOST_SEGMENTS]

        # Row r has the votes in each user's r-th segment.
        item_count, rows = self._counts.item_count, self._votes.rows(segments.ids)
        queries = np.arange(turns.max(initial=0) + 1)[:, None] == turns
        entries = segments.with_ids(np.arange(len(turns)))
        votes = SparseScores.of_rows(item_count, entries, rows, queries)
        sizes = np.zeros((len(queries), len(users)), np.float32)
        sizes[turns, segments.owners] = rows.sums(rows.weights_or_ones).clip(0)

        signals = partial(self._signals, votes, sizes, np.maximum(segments.lengths, 1))
        scores = SparseScores.of_terms(item_count, votes.positions, signals(votes.positions)[:1])
        return Proposal(scores.best([count], excluded, allowed), signals)

    def _signals(
        self, votes: SparseScores, sizes: np.ndarray, segment_counts: np.ndarray, positions: Bags
    ) -> list[np.ndarray]:
        long_run, now = self._shares(positions.ids)
        expected = sizes.repeat(positions.lengths, axis=1) * long_run
        lifts = (votes.at(positions).clip(0) + _PRIOR_VOTES) / (expected + _PRIOR_VOTES)
        log_lift = np.log(lifts).sum(axis=0) / (segment_counts**0.5).repeat(positions.lengths)
        return [np.log1p(_SHARE_SCALE * now * np.exp(log_lift)), log_lift]

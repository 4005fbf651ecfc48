"""What is popular among the users who share a value in their side table, such as a country."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, KeyIndex, mix
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.log.event_log import EventLog
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import ItemMatrix, SparseScores
from recommender.store.version_data import VersionData

_ITEMS_A_SEGMENT = 200
_PRIOR_EVENTS = 100  # so that a segment of one user does not outvote a large one
_NAME = "segments"


@dataclass(frozen=True)
class SegmentShares:
    """Each segment's best sellers, with their shares of its events."""

    keys: np.ndarray
    """[segments]: a hash of a slot and a value."""
    shares: ItemMatrix
    """It has a row for each segment."""

    def tensors(self) -> dict[str, np.ndarray]:
        return {f"{_NAME}/keys": self.keys} | self.shares.tensors(_NAME)

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray]) -> SegmentShares | None:
        if f"{_NAME}/keys" not in tensors:
            return None
        return SegmentShares(tensors[f"{_NAME}/keys"], ItemMatrix.from_tensors(tensors, _NAME))

    @staticmethod
    def count(data: VersionData, log: EventLog) -> SegmentShares | None:
        """None where no user has a segment."""
        from scipy import sparse

        from recommender.models.sparse_rows import as_item_matrix, rows_of, thinned

        users, keys = _segments(data.schema, _stored_contexts(data, log.stored.users))
        if not len(keys):
            return None
        distinct, segments = np.unique(keys, return_inverse=True)
        had = Bags.concat([events.items for events in log.all_events()])
        members = sparse.csr_array(
            (np.ones(len(users)), (segments, users)), (len(distinct), len(had))
        )
        shape = (len(had), len(log.items.keys))
        counts = members @ sparse.csr_array((had.weights_or_ones, had.ids, had.offsets), shape)
        counts.data /= (counts.sum(axis=1) + _PRIOR_EVENTS)[rows_of(counts)]
        return SegmentShares(distinct, as_item_matrix(thinned(counts, _ITEMS_A_SEGMENT)))


def _stored_contexts(data: VersionData, user_keys: np.ndarray) -> EncodedRows:
    frame = Frame(len(user_keys), {})
    for side, table in zip(data.schema.sides, data.sides, strict=True):
        if side.key == data.schema.user:
            rows = table.find(user_keys)
            for name in data.join.wanted.intersection(side.joined):
                frame.set(name, table.column(name, rows))
    return data.encode_context(frame)


def _segments(schema: Schema, context: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a row and the key of a segment that it is in."""
    context = context.filled_out()
    rows = [np.empty(0, np.int64)]
    keys = [np.empty(0, np.int64)]
    for salt, feature in enumerate(schema.context_features):
        if feature.name != schema.user and feature.value_kind in ("id", "list"):
            bags = context.bags[feature.name]
            is_given = bags.ids != MISSING_KEY
            rows.append(bags.owners[is_given])
            keys.append(mix(bags.ids[is_given], salt).view(np.int64))
    return np.concatenate(rows), np.concatenate(keys)


class SegmentItems:
    """The `CandidateSource` for a user who has had nothing: the sum of their segments' shares."""

    priors = {"share": 1.0}

    def __init__(self, schema: Schema, stored: SegmentShares, item_count: int) -> None:
        self._schema = schema
        self._index = KeyIndex(stored.keys)
        self._shares = stored.shares
        self._item_count = item_count

    def knows(self, users: UserBatch) -> np.ndarray:
        rows, _ = self._find(users)
        return np.bincount(rows, minlength=len(users)) > 0

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        rows, segments = self._find(users)
        for user in range(len(users)):
            of_user = segments[rows == user]
            scores = self._shares.product(of_user, [np.ones(len(of_user))], self._item_count)
            candidates = scores.best([count], excluded.ids_of(user), allowed)
            yield Proposal(candidates, partial(self._signals, scores))

    @staticmethod
    def _signals(scores: SparseScores, positions: np.ndarray) -> list[np.ndarray]:
        return list(scores.at(positions))

    def _find(self, users: UserBatch) -> tuple[np.ndarray, np.ndarray]:
        rows, keys = _segments(self._schema, users.context)
        segments = self._index.find(keys)
        return rows[segments >= 0], segments[segments >= 0]

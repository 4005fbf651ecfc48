"""Who a list is for: ids, contexts and histories, as a retriever takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from recommender.data.frame import Frame
from recommender.errors import InputError
from recommender.inference.lists.objective import objective_weights
from recommender.inference.lists.rerank import with_user
from recommender.inference.lists.selection import IdFinder
from recommender.inference.predict import Predictor
from recommender.inference.query import UserQuery
from recommender.inference.requests import Row
from recommender.log.histories import Events
from recommender.models.protocols import UserBatch

NO_EVENTS = Events(Bags.of([[]]))


@dataclass(frozen=True)
class UserProfile:
    """One user, as the retriever takes them, and the positions that their list leaves out."""

    batch: UserBatch
    is_known: bool
    excluded: np.ndarray


@dataclass(frozen=True)
class FirstBlocks:
    """One search for several users. Each array has a row for each."""

    users: UserBatch
    is_known: np.ndarray
    is_answered: np.ndarray
    """Where not, the user's positions are all -1, and they get popular items."""
    excluded: Bags
    positions: np.ndarray
    scores: np.ndarray


class UserReader:
    """For one version, in one state of its live data."""

    def __init__(self, predictor: Predictor) -> None:
        self._served = predictor.served
        self._retriever = predictor.served.retriever
        self._reader = predictor.reader
        self._data = predictor.served.data
        self._schema = predictor.schema
        assert self._data.catalogue is not None
        self._catalogue = self._data.catalogue
        self._user_column = str(self._schema.user)
        self._item_features = {feature.name for feature in self._schema.item_features}

    def batch(
        self,
        rows: Sequence[Row],
        context: Row | None,
        added: np.ndarray | None = None,
        objective: Mapping[str, float] | None = None,
    ) -> tuple[Frame, UserBatch]:
        """The batch has no `history` yet. `added` has the positions of a request's."""
        frame, given = self._reader.frame(rows, context)
        about_item = frame.columns.keys() & self._item_features
        if about_item:
            field = f"context.{min(about_item)}"
            raise InputError("describes the item, so the catalogue gives it.", field)
        context_rows = self._data.encode_context(frame)
        just_had = None if added is None else self._catalogue.keys[added]
        context_rows = self._served.with_history(context_rows, frame, just_had=just_had)
        self._reader.check(frame, rows, context)
        weights = objective_weights(self._schema, objective)
        return frame, UserBatch(context_rows, NO_EVENTS, given, objective=weights)

    def excludes_seen(self, user: UserQuery) -> bool:
        return not self._schema.events.repeats if user.exclude_seen is None else user.exclude_seen

    def profile(self, query: UserQuery, ids: IdFinder) -> UserProfile:
        """Return all that is known of one request's user: stored, live, and in the request."""
        log = self._data.log
        added = ids.in_order(query.history)
        context = with_user(query.context or {}, self._user_column, query.user)
        frame, batch = self.batch([{}], context, added, query.objective)
        key = frame.keys(self._user_column)
        history = log.histories(key)
        excludes_seen = self.excludes_seen(query)
        excluded = history.excluded(self._schema.events, excludes_seen).ids
        # An item in the request's history has just been chosen, and no longer rests.
        excluded = (
            np.append(excluded, added) if excludes_seen else excluded[~np.isin(excluded, added)]
        )
        return UserProfile(
            replace(batch, history=log.followed_by(history.events, Bags.one(added))),
            is_known=len(history.seen.ids) > 0 or self._data.is_in_side_table(key),
            excluded=excluded,
        )

    def first_blocks(
        self,
        users: Sequence[object],
        each: UserQuery,
        count: int,
        excluded: Bags,
        allowed: np.ndarray | None,
    ) -> FirstBlocks:
        """For users who come with no history or context of their own."""
        rows = [{self._user_column: user} for user in users]
        frame, batch = self.batch(rows, None, objective=each.objective)
        keys = frame.keys(self._user_column)
        histories = self._data.log.histories(keys)
        batch = replace(batch, history=histories.events)
        is_known = histories.seen.lengths > 0
        for row in np.flatnonzero(~is_known).tolist():
            is_known[row] = self._data.is_in_side_table(keys[row : row + 1])
        is_answered = is_known & (not self._retriever.uses_history)
        if not is_answered.all():
            is_answered |= self._retriever.knows(batch)

        excluded = excluded.joined(
            histories.excluded(self._schema.events, self.excludes_seen(each))
        )
        positions = np.full((len(users), count), -1)
        scores = np.full(positions.shape, -np.inf)
        answered = np.flatnonzero(is_answered)
        if len(answered):
            positions[answered], scores[answered] = self._retriever.retrieve(
                batch.take(answered), count, excluded.take(answered), allowed
            )
        return FirstBlocks(batch, is_known, is_answered, excluded, positions, scores)

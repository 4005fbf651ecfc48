"""Who a list is for: ids, contexts and histories, as a retriever takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from recommender.data.frame import Frame
from recommender.errors import InputError
from recommender.inference.lists.objective import objective_weights
from recommender.inference.lists.query import UserQuery
from recommender.inference.predict import Predictor
from recommender.inference.requests import Row
from recommender.models.protocols import UserBatch
from recommender.store.histories import Events

NO_EVENTS = Events(Bags.of([[]]))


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

    def events(self, stored: Events, added: np.ndarray) -> Events:
        """One user's recorded events, and after them the request's, which are happening now."""
        if len(added) and not self._schema.events.keeps_repeats:
            _, firsts = np.unique(added, return_index=True)
            added = added[np.sort(firsts)]
            added = added[~np.isin(added, stored.items.ids)]
        if not len(added):
            return stored
        positions = np.append(stored.items.ids, added)
        weights = np.append(stored.items.weights_or_ones, np.ones(len(added), np.float32))
        ages = None if stored.ages is None else np.append(stored.ages, np.zeros(len(added)))
        return Events(Bags(positions, np.array([0, len(positions)]), weights), ages)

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
        histories = self._data.histories_of(keys)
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

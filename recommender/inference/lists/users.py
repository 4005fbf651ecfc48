"""Turns the user ids, context and history of a request into a retriever's input."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from recommender.errors import InputError
from recommender.inference.lists.objective import objective_weights
from recommender.inference.lists.rerank import with_user
from recommender.inference.lists.variants import Products
from recommender.inference.predict import Predictor
from recommender.inference.query import UserQuery
from recommender.models.protocols import UserBatch
from recommender.store.segments import with_last_context


@dataclass(frozen=True)
class Users:
    """A batch of users, ready for the retriever. Each field has one row per user."""

    batch: UserBatch
    is_known: np.ndarray
    is_answered: np.ndarray
    """Whether the model has any information about each user. The others get popular items."""
    excluded: Bags
    """The positions to exclude from each user's list."""
    had: Bags
    """The positions of each user's positive events. `batch` may hold other variants of them."""


class UserReader:
    """Reads users for one version, in one state of its live data."""

    def __init__(self, predictor: Predictor, products: Products | None) -> None:
        self._products = products
        self._served = predictor.served
        self._retriever = predictor.served.retriever
        self._reader = predictor.reader
        self._data = predictor.served.data
        self._schema = predictor.schema
        assert self._data.catalogue is not None
        self._catalogue = self._data.catalogue
        self._user_column = str(self._schema.user)
        self._item_features = {feature.name for feature in self._schema.item_features}
        self._remembers = False
        self._last: tuple[object, Users] | None = None

    def remembering(self) -> "UserReader":
        """Return a reader that caches its last result, for the lists of one web page to share."""
        reader = copy(self)
        reader._remembers, reader._last = True, None
        return reader

    def read(self, ids: Sequence[object], each: UserQuery, added: np.ndarray) -> Users:
        """Return everything known about these users: stored, live, and in the request.

        `each` applies to all of them, and `added` holds the catalogue positions of `each.history`.
        """
        if not self._remembers:
            return self._read(ids, each, added)
        asked = (ids, each, added.tolist())
        if self._last is None or self._last[0] != asked:
            self._last = (asked, self._read(ids, each, added))
        return self._last[1]

    def _read(self, ids: Sequence[object], each: UserQuery, added: np.ndarray) -> Users:
        log, events = self._data.log, self._schema.events
        rows = [{self._user_column: id} for id in ids]
        sent = each.context and with_user(each.context, self._user_column, each.user)
        frame, given = self._reader.frame(rows, sent)
        about_item = frame.columns.keys() & self._item_features
        if about_item:
            field = f"context.{min(about_item)}"
            raise InputError("describes the item, so it comes from the catalogue. Omit it.", field)
        context = self._data.encode_context(frame)
        just_had = self._catalogue.keys[added]
        context = self._served.with_history(context, frame, just_had=just_had)
        time = float(self._served.row_times(frame)[0]) if self._schema.counts else np.nan
        self._reader.check(frame, rows, sent)

        keys = frame.role_keys(self._user_column)
        histories = log.histories(keys)
        history = log.followed_by(histories.events, Bags.empty(len(ids)).each_with(added))
        had = history.items
        if self._products:
            history = history.with_positions(self._products.stand_ins)
        objective = objective_weights(self._schema, each.objective)
        context = with_last_context(self._schema, context, histories)
        batch = UserBatch(
            context,
            history,
            given,
            objective=objective,
            ignored=log.ignored(histories),
            time=time,
            memo={} if len(ids) == 1 else None,
        )
        is_known = histories.entries.lengths > 0
        for row in np.flatnonzero(~is_known).tolist():
            is_known[row] = self._data.is_in_side_table(keys[row : row + 1])
        # A model that reads no history still answers a known user whose table row was pruned.
        is_answered = bool(given) | (is_known & (not self._retriever.uses_history))
        if not is_answered.all():
            is_answered |= self._retriever.knows(batch)

        excludes_seen = not events.repeats if each.exclude_seen is None else each.exclude_seen
        excluded = histories.excluded(events, excludes_seen)
        if excludes_seen:
            excluded = excluded.each_with(added)
            if self._products:
                each_user = map(excluded.ids_of, range(len(ids)))
                excluded = Bags.of_arrays(list(map(self._products.with_siblings, each_user)))
        elif len(added):
            # The user has just chosen these, so an earlier refund does not exclude them.
            excluded = excluded.where(~np.isin(excluded.ids, added))
        return Users(batch, is_known, is_answered, excluded, had)

"""The `recommend` and `similar` calls: what holds for every retriever.

That is the user's stored history, exclusions and filters, the fallback to popular items, and
reranking by a second model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import keys_of
from recommender.data.frame import Column, Frame, fold
from recommender.errors import InputError
from recommender.inference.predict import Predictor
from recommender.inference.requests import Row
from recommender.inference.selection import ItemQuery, ItemSelector
from recommender.models.protocols import TopItems, UserBatch, top_items
from recommender.models.sources import PopularityOrder
from recommender.store.histories import Events

_RERANKED = 200


@dataclass(frozen=True)
class UserQuery:
    """Whom a list is for."""

    user: object = None
    history: Sequence[object] = ()
    """Oldest first. It follows what is stored about the user."""
    context: Row | None = None
    exclude_seen: bool | None = None
    """True unless the job has `repeats`."""


@dataclass(frozen=True)
class Recommendation:
    """A list of items, best first."""

    ids: list[str | None]
    scores: list[float]
    fallback: bool
    """Whether these are the popular items, scored by their share of all rows."""
    fields: list[dict[str, str | None]] | None = None


class Recommender:
    """Turns ids into catalogue positions, asks the model's retriever, and turns them back."""

    def __init__(self, predictor: Predictor) -> None:
        self._retriever = predictor.served.retriever
        self._recent_popularity = predictor.served.recent_popularity
        self._reader = predictor.reader
        self._data = predictor.served.data
        self._schema = predictor.schema
        assert self._data.catalogue is not None and self._data.histories is not None
        self._catalogue = self._data.catalogue
        self._histories = self._data.histories
        self._selector = ItemSelector(self._data)
        self._user_column = str(self._schema.user)
        self._item_features = {feature.name for feature in self._schema.item_features}

    def recommend(
        self, user: UserQuery, query: ItemQuery, reranker: Predictor | None = None
    ) -> Recommendation:
        if reranker is not None:
            return self._reranked(user, query, reranker)
        context = _with_user(user.context or {}, self._user_column, user.user)
        frame, given = self._reader.frame([{}], context)
        about_item = frame.columns.keys() & self._item_features
        if about_item:
            field = f"context.{min(about_item)}"
            raise InputError("describes the item, so the catalogue gives it.", field)
        context_rows = self._data.encode_context(frame)
        self._reader.check(frame, [{}], context)

        user_key = frame.keys(self._user_column)
        stored_user = self._histories.find(user_key)
        entries = self._histories.entries(stored_user)
        added = self._selector.in_order(user.history)
        excluded = self._selector.positions(query.exclude)
        if self._excludes_seen(user.exclude_seen):
            seen = np.append(self._histories.items[entries.ids], added)
            excluded = np.union1d(excluded, seen)
        allowed = self._selector.allowed(query)

        users = UserBatch(context_rows, self._events(entries, added), given)
        is_known = bool(given)
        if not self._retriever.uses_history:  # its row may be pruned, and yet the user is known
            is_known = is_known or stored_user[0] >= 0 or self._is_in_side_table(user_key)
        if not (is_known or self._retriever.knows(users)[0]):
            return self._popular(query, excluded, allowed)
        top = self._retriever.retrieve(users, query.k, Bags.one(excluded), allowed)
        return self._reply(top, query.fields)

    def _excludes_seen(self, asked: bool | None) -> bool:
        return not self._schema.events.repeats if asked is None else asked

    def _events(self, entries: Bags, added: np.ndarray) -> Events:
        """One user's stored events, and after them the request's, which are happening now."""
        stored = self._histories.events(entries)
        if not self._schema.events.keeps_repeats:
            _, firsts = np.unique(added, return_index=True)
            added = added[np.sort(firsts)]
            added = added[~np.isin(added, stored.items.ids)]
        if not len(added):
            return stored
        positions = np.append(stored.items.ids, added)
        weights = np.append(stored.items.weights_or_ones, np.ones(len(added), np.float32))
        ages = None if stored.ages is None else np.append(stored.ages, np.zeros(len(added)))
        return Events(Bags(positions, np.array([0, len(positions)]), weights), ages)

    def for_users(self, users: Sequence[str], k: int) -> list[Recommendation]:
        """What `recommend` gives each of these known users, retrieved in one batch."""
        frame = Frame(len(users), {self._user_column: Column(users)})
        entries = self._histories.entries(self._histories.find(frame.keys(self._user_column)))
        excluded = Bags.of([[]] * len(users))
        if self._excludes_seen(None):
            excluded = self._histories.items_of(entries)
        batch = UserBatch(self._data.encode_context(frame), self._histories.events(entries))
        top = self._retriever.retrieve(batch, k, excluded, None)
        replies = [self._reply(top, row=row) for row in range(len(users))]
        if self._retriever.uses_history:
            for row in np.flatnonzero(~self._retriever.knows(batch)).tolist():
                replies[row] = self._popular(ItemQuery(k), excluded.ids_of(row), None)
        return replies

    def similar(self, item: object, query: ItemQuery) -> Recommendation:
        position = self._selector.positions([item])
        excluded = np.union1d(position, self._selector.positions(query.exclude))
        allowed = self._selector.allowed(query)
        if len(position):
            top = self._retriever.similar(int(position[0]), query.k, Bags.one(excluded), allowed)
            if top is not None:
                return self._reply(top, query.fields)
        return self._popular(query, excluded, allowed)

    def _is_in_side_table(self, user_key: np.ndarray) -> bool:
        for side, table in zip(self._schema.sides, self._data.sides, strict=True):
            if side.key == self._user_column and table.find(user_key)[0] >= 0:
                return True
        return False

    def _popular(
        self, query: ItemQuery, excluded: np.ndarray, allowed: np.ndarray | None
    ) -> Recommendation:
        positions = self._popularity.best(query.k, excluded, allowed)
        shares = self._popularity.counts[positions] / self._popularity_total
        reply = self._reply(top_items(positions, shares, query.k), query.fields)
        return replace(reply, fallback=True)

    @cached_property
    def _popularity(self) -> PopularityOrder:
        recent = self._recent_popularity
        return PopularityOrder(self._catalogue.popularity if recent is None else recent)

    @cached_property
    def _popularity_total(self) -> float:
        return float(self._popularity.counts.sum()) or 1.0

    def _reranked(self, user: UserQuery, query: ItemQuery, ranker: Predictor) -> Recommendation:
        """Retrieves more items than were asked for, and orders them by the ranker's scores."""
        if not (ranker.schema.has_label and ranker.schema.has_catalogue):
            message = "must be a binary or regression model with `user` and `item`."
            raise InputError(message, "rerank")

        # Each model gets the context that it knows. The retriever refuses a key that neither does.
        our_columns = set(map(fold, self._schema.all_columns))
        ranker_columns = set(map(fold, ranker.schema.all_columns))
        our_context = {}
        ranker_context = {}
        for name, value in (user.context or {}).items():
            if fold(name) in ranker_columns:
                ranker_context[name] = value
            if fold(name) in our_columns or fold(name) not in ranker_columns:
                our_context[name] = value

        wider = replace(query, k=reranked_count(query.k), fields=())
        candidates = self.recommend(replace(user, context=our_context), wider)
        scores = candidates.scores
        if not candidates.fallback:
            context = _with_user(ranker_context, str(ranker.schema.user), user.user)
            scores = ranker.predict(_item_rows(ranker, candidates.ids), context).scores
        positions = self._catalogue.find(keys_of(candidates.ids))
        reply = self._reply(top_items(positions, np.array(scores), query.k), query.fields)
        return replace(reply, fallback=candidates.fallback)

    def _reply(self, top: TopItems, fields: Sequence[str] = (), row: int = 0) -> Recommendation:
        all_positions, all_scores = top
        is_item = all_positions[row] >= 0
        positions = all_positions[row][is_item]
        scores = all_scores[row][is_item].tolist()
        values = self._selector.fields(positions, fields) if fields else None
        return Recommendation(self._catalogue.ids(positions), scores, False, values)


def reranked_count(k: int) -> int:
    """How many of the best candidates a second model orders."""
    return max(_RERANKED, 2 * k)


def _item_rows(ranker: Predictor, ids: list[str | None]) -> list[Row]:
    """A row for each item, with what the ranker's own catalogue says of it."""
    catalogue = ranker.served.data.catalogue
    assert catalogue is not None
    rows: list[dict[str, object]] = [{} for _ in ids]
    for name, column in catalogue.frame(catalogue.find(keys_of(ids))).columns.items():
        for row, place in zip(rows, column.positions(len(ids)).tolist(), strict=True):
            row[name] = column.values[place]
    return [row | {str(ranker.schema.item): id} for row, id in zip(rows, ids, strict=True)]


def _with_user(context: Row, column: str, user: object) -> Row:
    if user is None:
        return context
    others = {name: value for name, value in context.items() if fold(name) != fold(column)}
    return others | {column: user}

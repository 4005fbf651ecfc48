"""The `recommend` and `similar` calls: what holds for every retriever.

That is the user's history, exclusions and filters, the fallback to popular items, and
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
from recommender.features.encoding import unreadable_values
from recommender.features.schema import Schema
from recommender.inference.predict import Predictor
from recommender.inference.requests import Row
from recommender.inference.selection import FilterMasks, ItemQuery, ItemSelector
from recommender.models.protocols import TopItems, UserBatch, top_items
from recommender.models.sources import PopularityOrder
from recommender.store.histories import Events
from recommender.store.live_log import Fields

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

    def __init__(self, predictor: Predictor, masks: FilterMasks | None = None) -> None:
        self._retriever = predictor.served.retriever
        self._recent_popularity = predictor.served.recent_popularity
        self._reader = predictor.reader
        self._data = predictor.served.data
        self._schema = predictor.schema
        assert self._data.catalogue is not None
        self._catalogue = self._data.catalogue
        self._selector = ItemSelector(self._data, {} if masks is None else masks)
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
        history = self._data.histories_of(user_key)
        added = self._selector.in_order(user.history)
        excluded, allowed = self._selector.select(query)
        if self._excludes_seen(user.exclude_seen):
            excluded = np.union1d(excluded, np.append(history.seen.ids, added))

        users = UserBatch(context_rows, self._events(history.events, added), given)
        is_known = bool(given)
        if not self._retriever.uses_history:  # its row may be pruned, and yet the user is known
            is_known |= len(history.seen.ids) > 0 or self._data.is_in_side_table(user_key)
        if not (is_known or self._retriever.knows(users)[0]):
            return self._popular(query, excluded, allowed)
        top = self._retriever.retrieve(users, query.k, Bags.one(excluded), allowed)
        return self._reply(top, query.fields)

    def _excludes_seen(self, asked: bool | None) -> bool:
        return not self._schema.events.repeats if asked is None else asked

    def _events(self, stored: Events, added: np.ndarray) -> Events:
        """One user's recorded events, and after them the request's, which are happening now."""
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
        histories = self._data.histories_of(frame.keys(self._user_column))
        hidden, allowed = self._selector.select(ItemQuery(k))
        seen = histories.seen if self._excludes_seen(None) else Bags.of([[]] * len(users))
        excluded = seen.each_with(hidden)
        batch = UserBatch(self._data.encode_context(frame), histories.events)
        top = self._retriever.retrieve(batch, k, excluded, allowed)
        replies = [self._reply(top, row=row) for row in range(len(users))]
        if self._retriever.uses_history:
            for row in np.flatnonzero(~self._retriever.knows(batch)).tolist():
                replies[row] = self._popular(ItemQuery(k), excluded.ids_of(row), allowed)
        return replies

    def similar(self, item: object, query: ItemQuery) -> Recommendation:
        position = self._selector.positions([item])
        excluded, allowed = self._selector.select(query)
        excluded = np.union1d(position, excluded)
        if len(position):
            top = self._retriever.similar(int(position[0]), query.k, Bags.one(excluded), allowed)
            if top is not None:
                return self._reply(top, query.fields)
        return self._popular(query, excluded, allowed)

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
        keys = keys_of(candidates.ids)
        scores = candidates.scores
        if not candidates.fallback:
            context = _with_user(ranker_context, str(ranker.schema.user), user.user)
            rows = _item_rows(ranker, candidates.ids, self._data.live_item_fields(keys))
            scores = ranker.predict(rows, context).scores
        positions = self._catalogue.find(keys)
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


def _item_rows(ranker: Predictor, ids: list[str | None], live: list[Fields | None]) -> list[Row]:
    """A row for each item: the retrieving model's `live` fields over the ranker's own catalogue."""
    catalogue = ranker.served.data.catalogue
    assert catalogue is not None
    rows: list[dict[str, object]] = [{} for _ in ids]
    frame = catalogue.frame(catalogue.find(keys_of(ids)))
    for name in frame.columns:
        for row, value in zip(rows, frame.texts(name), strict=True):
            row[name] = value
    if any(live):
        for row, fields in zip(rows, _as_item_features(ranker.schema, live), strict=True):
            row.update(fields)
    return [row | {str(ranker.schema.item): id} for row, id in zip(rows, ids, strict=True)]


def _as_item_features(schema: Schema, live: list[Fields | None]) -> list[Fields]:
    """Those of another model's fields that this one has a use for, and can read."""
    columns = {fold(name): name for feature in schema.item_features for name in feature.columns}
    spellings = {name: columns.get(fold(name)) for name in set().union(*filter(None, live))}
    rows: list[Fields] = [{} for _ in live]
    for row, fields in zip(rows, live, strict=True):
        for name, value in (fields or {}).items():
            spelling = spellings[name]
            if spelling and value:
                row[spelling] = value
    for number, name, _ in unreadable_values(schema, rows):
        rows[number].pop(name, None)
    return rows


def _with_user(context: Row, column: str, user: object) -> Row:
    if user is None:
        return context
    others = {name: value for name, value in context.items() if fold(name) != fold(column)}
    return others | {column: user}

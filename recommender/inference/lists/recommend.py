"""The calls that answer with a list: `recommend`, `similar`, `together` and `popular`.

Each finds its `Ranking`. From there all go one way: selection, rules, a page, and its details.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import canonical_id
from recommender.data.frame import Frame
from recommender.errors import InputError
from recommender.inference.lists.columns import ColumnMemory
from recommender.inference.lists.objective import objective_weights
from recommender.inference.lists.popular import Popularity, PopularList, StoredWindows
from recommender.inference.lists.query import Because, ItemQuery, Recommendation, UserQuery
from recommender.inference.lists.ranked import RankedItems, Ranking
from recommender.inference.lists.rerank import Reranker, reranked_count, with_user
from recommender.inference.lists.rules import Page, page_of
from recommender.inference.lists.selection import IdFinder, ItemSelector, Selection
from recommender.inference.lists.together import BasketIndex, BasketScores
from recommender.inference.predict import Predictor
from recommender.inference.requests import Row
from recommender.models.protocols import FIRST_BLOCK, POPULAR, Reason, TopItems, UserBatch
from recommender.store.histories import Events
from recommender.store.version_data import VersionData

_NO_EVENTS = Events(Bags.of([[]]))
_NOBODY = UserQuery()


class ListMemory:
    """What requests have had worked out for one version. It outlives a state of the live data."""

    def __init__(self, stored: VersionData) -> None:
        assert stored.histories is not None and stored.catalogue is not None
        self._stored = (stored.histories, len(stored.catalogue))
        self._has_clock = stored.schema.events.has_clock
        self.columns = ColumnMemory()
        self.windows = StoredWindows(*self._stored)

    @cached_property
    def baskets(self) -> BasketIndex:
        return BasketIndex(*self._stored, self._has_clock)

    @property
    def has_baskets(self) -> bool:
        return "baskets" in vars(self)


class Recommender:
    """Turns ids into catalogue positions, has them ranked and arranged, and turns them back."""

    def __init__(self, predictor: Predictor, memory: ListMemory | None = None) -> None:
        self._served = predictor.served
        self._retriever = predictor.served.retriever
        self._reader = predictor.reader
        self._data = predictor.served.data
        self._schema = predictor.schema
        assert self._data.catalogue is not None
        self._catalogue = self._data.catalogue
        self.memory = memory or ListMemory(self._data)
        self._selector = ItemSelector(self._data, self.memory.columns)
        self._popularity = Popularity(self._served, self.memory.windows)
        self._user_column = str(self._schema.user)
        self._item_features = {feature.name for feature in self._schema.item_features}

    def recommend(
        self, user: UserQuery, query: ItemQuery, ranker: Predictor | None = None
    ) -> Recommendation:
        reranker = None
        if ranker:
            reranker = Reranker(self._data, ranker, user)
            user = reranker.for_retriever
        ids = IdFinder(self._data)
        added = ids.in_order(user.history)
        context = with_user(user.context or {}, self._user_column, user.user)
        frame, users = self._users([{}], context, added, user.objective)
        user_key = frame.keys(self._user_column)
        history = self._data.histories_of(user_key)
        is_known = len(history.seen.ids) > 0 or self._data.is_in_side_table(user_key)

        selection = self._selector.select(query, ids)
        if self._excludes_seen(user):
            selection = _without(selection, np.append(history.seen.ids, added))

        users = replace(users, history=self._events(history.events, added))
        ranking = self._personal(users, is_known)
        if reranker and not ranking.is_fallback:
            ranking = replace(ranking, first_size=reranked_count(query.k), rescore=reranker)
        stranger = None if is_known else canonical_id(user.user)
        unknown = [stranger, *ids.unknown] if stranger else ids.unknown
        return self._reply(ranking, selection, query, unknown)

    def for_users(
        self,
        users: Sequence[str],
        query: ItemQuery,
        each: UserQuery = _NOBODY,
        ranker: Predictor | None = None,
    ) -> list[Recommendation]:
        """What `recommend` gives each of these known users. `each` names none of them."""
        if ranker or each.history or each.context:
            return [self.recommend(replace(each, user=user), query, ranker) for user in users]
        rows = [{self._user_column: user} for user in users]
        frame, batch = self._users(rows, None, objective=each.objective)
        histories = self._data.histories_of(frame.keys(self._user_column))
        batch = replace(batch, history=histories.events)
        ids = IdFinder(self._data)
        selection = self._selector.select(query, ids)
        seen = histories.seen if self._excludes_seen(each) else Bags.of([[]] * len(users))

        count = FIRST_BLOCK if query.has_rules or query.offset else min(query.k, FIRST_BLOCK)
        excluded = seen.each_with(selection.excluded)
        positions, scores = self._retriever.retrieve(batch, count, excluded, selection.allowed)
        is_answered = np.ones(len(users), bool)
        if self._retriever.uses_history:
            is_answered = self._retriever.knows(batch)

        unknown = ids.unknown
        replies = []
        for row in range(len(users)):
            ranking = self._fallback
            if is_answered[row]:
                ranking = Ranking(
                    partial(self._retrieve_one, batch, row),
                    partial(self._reasons_of_one, batch, row),
                    first=(positions[row : row + 1], scores[row : row + 1]),
                )
            of_user = _without(selection, seen.ids_of(row))
            replies.append(self._reply(ranking, of_user, query, unknown))
        return replies

    def similar(self, item: object, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self._data)
        anchor = ids.in_order([item])
        selection = _without(self._selector.select(query, ids), anchor)
        ranking = self._like(int(anchor[0]), selection) if len(anchor) else self._fallback
        return self._reply(ranking, selection, query, ids.unknown)

    def together(self, items: Sequence[object], query: ItemQuery) -> Recommendation:
        """`items` are in the order in which they were added to the basket."""
        self._data.require_positives("items")
        ids = IdFinder(self._data)
        basket = ids.in_order(items)
        selection = _without(self._selector.select(query, ids), basket)
        ranking = self._completing(basket) if len(basket) else self._fallback
        return self._reply(ranking, selection, query, ids.unknown)

    def popular(self, window: str | None, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self._data)
        selection = self._selector.select(query, ids)
        return self._reply(
            _by_counts(self._popularity.within(window)), selection, query, ids.unknown
        )

    # Who is asking.

    def _users(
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
        return frame, UserBatch(context_rows, _NO_EVENTS, given, objective=weights)

    def _excludes_seen(self, user: UserQuery) -> bool:
        return not self._schema.events.repeats if user.exclude_seen is None else user.exclude_seen

    def _events(self, stored: Events, added: np.ndarray) -> Events:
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

    # Rankings.

    @property
    def _fallback(self) -> Ranking:
        return replace(_by_counts(self._popularity.lately), is_fallback=True)

    def _personal(self, user: UserBatch, is_known: bool) -> Ranking:
        # For a model that reads no history, a user's row may be pruned and yet the user is known.
        has_answer = bool(user.given) or (is_known and not self._retriever.uses_history)
        if not (has_answer or self._retriever.knows(user)[0]):
            return self._fallback
        return Ranking(self._served.search_for(user), partial(self._served.reasons, user))

    def _retrieve_one(
        self, batch: UserBatch, row: int, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        return self._retriever.retrieve(batch.one(row), count, excluded, allowed)

    def _reasons_of_one(self, batch: UserBatch, row: int, positions: np.ndarray) -> list[Reason]:
        return self._served.reasons(batch.one(row), positions)

    def _like(self, anchor: int, selection: Selection) -> Ranking:
        similar = partial(self._retriever.similar, anchor)
        first = similar(FIRST_BLOCK, Bags.one(selection.excluded), selection.allowed)
        if first is None:
            return self._fallback

        def search(count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
            top = similar(count, excluded, allowed)
            assert top is not None
            return top

        return Ranking(search, lambda items: [Reason("similar", anchor)] * len(items), first=first)

    def _completing(self, basket: np.ndarray) -> Ranking:
        scores = BasketScores(self.memory.baskets, basket, self._popularity.lately.order)
        if scores.has_links:
            return Ranking(scores, scores.reasons)
        # None has been in a basket yet, but the model may place them by their features.
        _, visitor = self._users([{}], None, basket)
        return self._personal(replace(visitor, history=self._events(_NO_EVENTS, basket)), False)

    # Replies.

    def _reply(
        self, ranking: Ranking, selection: Selection, query: ItemQuery, unknown: list[str]
    ) -> Recommendation:
        ranked = RankedItems(ranking, selection.excluded, selection.allowed, len(self._catalogue))
        page = page_of(ranked, selection.rules, query.offset, query.k, self._served.item_vectors)
        return Recommendation(
            ids=self._catalogue.ids(page.positions),
            scores=page.scores.tolist(),
            fallback=ranking.is_fallback,
            fields=self._selector.columns.fields(page.positions, query.fields)
            if query.fields
            else None,
            because=self._because(ranking, page, query.fields) if query.because else None,
            unknown=unknown,
        )

    def _because(self, ranking: Ranking, page: Page, names: Sequence[str]) -> list[Because]:
        if not len(page.positions):
            return []
        reasons = ranking.reasons(page.positions)
        for place in np.flatnonzero(page.is_pinned).tolist():
            reasons[place] = Reason("pin")
        behind = np.unique([reason.item for reason in reasons if reason.item >= 0]).astype(np.int64)
        ids = dict(zip(behind.tolist(), self._catalogue.ids(behind), strict=True))
        fields = {}
        if names and len(behind):
            fields = dict(zip(ids, self._selector.columns.fields(behind, names), strict=True))
        return [Because(each.source, ids.get(each.item), fields.get(each.item)) for each in reasons]


def _by_counts(popular: PopularList) -> Ranking:
    return Ranking(popular, lambda items: [Reason(POPULAR)] * len(items))


def _without(selection: Selection, positions: np.ndarray) -> Selection:
    if not len(positions):
        return selection
    return replace(selection, excluded=np.union1d(selection.excluded, positions))

"""The calls that answer with a list: `recommend`, `similar`, `together` and `popular`.

Each goes one way: the user, the eligible items, a `Ranking` of those, the rules, and the reply.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import canonical_id
from recommender.inference.lists.columns import ColumnMemory, digest
from recommender.inference.lists.popular import Popularity, PopularList, StoredWindows
from recommender.inference.lists.ranked import Block, RankedItems, Ranking
from recommender.inference.lists.replies import ReplyWriter
from recommender.inference.lists.rerank import Reranker, reranked_count
from recommender.inference.lists.rules import Page, page_of
from recommender.inference.lists.selection import IdFinder, ItemSelector, Selection
from recommender.inference.lists.together import BasketIndex, BasketScores
from recommender.inference.lists.users import UserReader, Users
from recommender.inference.predict import Predictor
from recommender.inference.query import (
    ItemQuery,
    Recommendation,
    UserLists,
    UserQuery,
)
from recommender.inference.word_index import WordIndex
from recommender.models.protocols import FIRST_BLOCK, POPULAR, Reason, Search, TopItems
from recommender.store.version_data import VersionData

_NOBODY = UserQuery()
_NO_ITEMS = np.empty(0, np.int64)


class ListMemory:
    """What requests have had worked out for one version. It outlives a state of the live data."""

    def __init__(self, stored: VersionData) -> None:
        assert stored.histories is not None and stored.catalogue is not None
        self._stored = (stored.histories, len(stored.catalogue))
        self._has_clock = stored.schema.events.has_clock
        self.columns = ColumnMemory()
        self.windows = StoredWindows(*self._stored)
        self.words = WordIndex()

    @cached_property
    def baskets(self) -> BasketIndex:
        return BasketIndex(*self._stored, self._has_clock)

    @property
    def has_baskets(self) -> bool:
        return "baskets" in vars(self)


def batch_key(user: UserQuery, query: ItemQuery) -> Hashable | None:
    """Equal for the calls that `recommend_batch` can search together. None for a lone one."""
    if user.user is None or user.history or user.context or user.objective is not None:
        return None
    if query.candidates is not None or query.reads_impressions:
        return None
    return (user.exclude_seen, *map(digest, query.filter))


class Recommender:
    """Turns ids into catalogue positions, has them ranked and arranged, and turns them back."""

    def __init__(self, predictor: Predictor, memory: ListMemory | None = None) -> None:
        self._served = predictor.served
        self._retriever = predictor.served.retriever
        self._data = predictor.served.data
        assert self._data.catalogue is not None
        self._catalogue = self._data.catalogue
        self.memory = memory or ListMemory(self._data)
        self._selector = ItemSelector(self._served, self.memory.columns)
        self._popularity = Popularity(self._served, self.memory.windows)
        self._users = UserReader(predictor)
        self._replies = ReplyWriter(self._catalogue, self._selector.columns)

    def recommend(
        self, user: UserQuery, query: ItemQuery, reranker: Predictor | None = None
    ) -> Recommendation:
        """Return one user's list. A `reranker` is a second model, which orders the first's best.

        Plain calls that wait together go to `recommend_batch`, which shares the model's first run.
        """
        # The user: their stored and live events, and those that the request brings.
        rescore = Reranker(self._data, reranker, user) if reranker else None
        ids = IdFinder(self._data)
        asked = rescore.for_retriever if rescore else user
        users = self._users.read([user.user], asked, ids.in_order(user.history))

        # The items that may be listed: the request's filter, less what the user has seen.
        if query.reads_impressions:
            query = replace(query, viewer=user.user)
        eligible = self._selector.select(query, ids).without(users.excluded.ids)

        # Who orders them: the model, or popularity for a user whom it cannot answer.
        ranking = self._ranking_for(users)
        if rescore and (rescore.has_objective or not ranking.is_fallback):
            ranking = replace(ranking, first_size=reranked_count(query.k), rescore=rescore)

        # Candidates and scores. The model runs here: for the default one, the sources propose
        # candidates and the blend's ranker scores them, in `BlendRetriever.search_for`.
        ranked = RankedItems(ranking, eligible.excluded, eligible.allowed, len(self._catalogue))
        best = ranked.first_block()

        # The rules: boosts, caps, diversity, exploration and pins. They may ask for more items.
        page, reasons = self._arranged(best, ranked, eligible, query)

        unknown = _unknown_ids(user, users.is_known[0], ids)
        return self._replies.reply(page, reasons, ranking.is_fallback, eligible, query, unknown)

    def _arranged(
        self, best: Block, ranked: RankedItems, selection: Selection, query: ItemQuery
    ) -> tuple[Page, list[Reason]]:
        vectors = self._served.item_vectors
        page = page_of(best, ranked, selection.rules, query.offset, query.k, vectors)
        has_reasons = query.because and len(page.positions)
        return page, ranked.ranking.reasons(page.positions) if has_reasons else []

    def _page(
        self, ranking: Ranking, selection: Selection, query: ItemQuery
    ) -> tuple[Page, list[Reason]]:
        ranked = RankedItems(ranking, selection.excluded, selection.allowed, len(self._catalogue))
        return self._arranged(ranked.first_block(), ranked, selection, query)

    def _list(
        self, ranking: Ranking, selection: Selection, query: ItemQuery, unknown: list[str]
    ) -> Recommendation:
        page, reasons = self._page(ranking, selection, query)
        return self._replies.reply(page, reasons, ranking.is_fallback, selection, query, unknown)

    def recommend_batch(self, calls: Sequence[tuple[UserQuery, ItemQuery]]) -> list[Recommendation]:
        """Return what `recommend` gives each, but run the model once for all.

        A server uses this for plain calls that wait at the same time. They have one `batch_key`.
        """
        if len(calls) == 1:
            return [self.recommend(*calls[0])]
        finders = [IdFinder(self._data) for _ in calls]
        selections = [
            self._selector.select(query, ids)
            for (_, query), ids in zip(calls, finders, strict=True)
        ]
        users = self._users.read([user.user for user, _ in calls], calls[0][0], _NO_ITEMS)
        excluded = Bags.concat([Bags.one(selection.excluded) for selection in selections])
        positions, scores = first = self._search(
            users, FIRST_BLOCK, excluded, selections[0].allowed
        )
        replies = []
        for row, (user, query) in enumerate(calls):
            unknown = _unknown_ids(user, users.is_known[row], finders[row])
            if _is_plain(query) and positions[row, query.k - 1] >= 0:
                top = slice(query.k)
                page = Page(positions[row, top], scores[row, top])
                reply = self._replies.reply(page, [], False, selections[row], query, unknown)
            else:
                reply = self._list(
                    *self._of_one(users, first, row, selections[row]), query, unknown
                )
            replies.append(reply)
        return replies

    def for_users(
        self,
        users: Sequence[str],
        query: ItemQuery,
        each: UserQuery = _NOBODY,
        reranker: Predictor | None = None,
    ) -> UserLists:
        """What `recommend` gives each of these users. `each` names none of them."""
        if reranker or each.history or each.context or each.objective or query.reads_impressions:
            return UserLists.of(
                [self.recommend(replace(each, user=user), query, reranker) for user in users]
            )
        selection = self._selector.select(query, IdFinder(self._data))
        count = FIRST_BLOCK if query.has_rules or query.offset else min(query.k, FIRST_BLOCK)
        excluded = Bags.empty(len(users)).each_with(selection.excluded)
        read = self._users.read(users, each, _NO_ITEMS)
        first = self._search(read, count, excluded, selection.allowed)

        # As a rule the search has given the whole page, and nothing is done user by user.
        positions, scores = first[0].copy(), first[1].copy()
        is_whole = positions[:, -1] >= 0
        if not _is_plain(query):
            positions = np.full((len(users), query.k), -1)
            scores = np.zeros(positions.shape)
            is_whole[:] = False
        because = []
        for row in np.flatnonzero(~is_whole).tolist():
            page, reasons = self._page(*self._of_one(read, first, row, selection), query)
            positions[row, : len(page.positions)] = page.positions
            scores[row, : len(page.positions)] = page.scores
            if query.because:
                because += self._replies.because(reasons, page, query.fields)

        is_listed = positions >= 0
        return UserLists(
            lengths=is_listed.sum(axis=1),
            ids=self._catalogue.id_array(positions[is_listed]),
            scores=scores[is_listed],
            fields=self._replies.fields(positions[is_listed], query) or [],
            because=because,
        )

    def similar(self, item: object, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self._data)
        anchor = ids.in_order([item])
        selection = self._selector.select(query, ids).without(anchor)
        ranking = self._like(int(anchor[0]), selection) if len(anchor) else self._fallback
        return self._list(ranking, selection, query, ids.unknown)

    def together(self, items: Sequence[object], query: ItemQuery) -> Recommendation:
        """`items` are in the order in which they were added to the basket."""
        self._data.require_positives("items")
        ids = IdFinder(self._data)
        basket = ids.in_order(items)
        selection = self._selector.select(query, ids).without(basket)
        ranking = self._completing(basket) if len(basket) else self._fallback
        return self._list(ranking, selection, query, ids.unknown)

    def popular(self, window: str | None, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self._data)
        selection = self._selector.select(query, ids)
        return self._list(
            _by_counts(self._popularity.within(window)), selection, query, ids.unknown
        )

    # Rankings.

    @property
    def _fallback(self) -> Ranking:
        return replace(_by_counts(self._popularity.lately), is_fallback=True)

    def _ranking_for(self, one: Users) -> Ranking:
        user, is_fallback = one.batch, not one.is_answered[0]
        if is_fallback and user.objective is None:  # popularity has no score for each label
            return self._fallback
        search = self._served.search_for(user)
        return Ranking(search, partial(self._served.reasons, user), is_fallback)

    def _search(
        self, users: Users, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """Run the model once for several users. One whom it cannot answer gets only -1."""
        positions = np.full((len(excluded), count), -1)
        scores = np.full(positions.shape, -np.inf)
        answered = np.flatnonzero(users.is_answered)
        if len(answered):
            excluded = excluded.joined(users.excluded).take(answered)
            positions[answered], scores[answered] = self._retriever.retrieve(
                users.batch.take(answered), count, excluded, allowed
            )
        return positions, scores

    def _of_one(
        self, users: Users, first: TopItems, row: int, selection: Selection
    ) -> tuple[Ranking, Selection]:
        selection = selection.without(users.excluded.ids_of(row))
        if not users.is_answered[row]:
            return self._fallback, selection

        @cache
        def own_search() -> Search:
            """Later blocks build on the first search, which is repeated if a rule needs one."""
            search = self._served.search_for(users.batch.one(row))
            search(FIRST_BLOCK, Bags.one(selection.excluded), selection.allowed)
            return search

        ranking = Ranking(
            lambda *arguments: own_search()(*arguments),
            lambda positions: self._served.reasons(users.batch.one(row), positions),
            first=(first[0][row : row + 1], first[1][row : row + 1]),
        )
        return ranking, selection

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
        scores = BasketScores(
            self.memory.baskets, basket, self._popularity.lately.order, self._served.live
        )
        if scores.has_links:
            return Ranking(scores, scores.reasons)
        # None has been in a basket yet, but the model may place them by their features.
        return self._ranking_for(self._users.read([None], _NOBODY, basket))


def _unknown_ids(user: UserQuery, is_known: bool, ids: IdFinder) -> list[str]:
    stranger = None if is_known else canonical_id(user.user)
    return [stranger, *ids.unknown] if stranger else ids.unknown


def _is_plain(query: ItemQuery) -> bool:
    """Whether the page is just the first k of the first block, if that has so many."""
    return query.k <= FIRST_BLOCK and not (query.has_rules or query.offset or query.because)


def _by_counts(popular: PopularList) -> Ranking:
    return Ranking(popular, lambda items: [Reason(POPULAR)] * len(items))

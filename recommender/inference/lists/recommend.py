"""The calls that return a list: `recommend`, `similar`, `together`, `popular` and `search`.

Each takes the same steps: read the user, select the eligible items, build a `Ranking` of them,
apply the rules, and write the reply.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import canonical_id, is_among
from recommender.inference.lists.columns import ColumnMemory, ItemColumns, digest
from recommender.inference.lists.popular import Popularity, PopularList, StoredWindows
from recommender.inference.lists.ranked import RankedItems, Ranking, Scale
from recommender.inference.lists.replies import ReplyWriter
from recommender.inference.lists.rerank import Reranker, reranked_count
from recommender.inference.lists.rules import Page, page_of
from recommender.inference.lists.search import with_relevance
from recommender.inference.lists.selection import IdFinder, ItemSelector, RuleMemory, Selection
from recommender.inference.lists.text_index import TextIndex
from recommender.inference.lists.together import BasketIndex, BasketScores
from recommender.inference.lists.users import UserReader, Users
from recommender.inference.lists.variants import Products
from recommender.inference.predict import Predictor
from recommender.inference.query import (
    ItemQuery,
    ListCall,
    Recommendation,
    UserLists,
    UserQuery,
)
from recommender.models.protocols import FIRST_BLOCK, POPULAR, Reason, Search, TopItems, UserBatch
from recommender.store.version_data import VersionData

_NOBODY = UserQuery()
_MAXIMIZED = 200  # `maximize` reorders this many of the best items as its first block
_NO_ITEMS = np.empty(0, np.int64)


class ListMemory:
    """Caches that one version's list requests share. They persist across live updates."""

    def __init__(self, stored: VersionData) -> None:
        assert stored.histories is not None and stored.catalogue is not None
        self._stored = (stored.histories, len(stored.catalogue))
        self._has_clock = stored.schema.events.has_clock
        self.windows = StoredWindows(*self._stored)
        self.forget_items()

    def forget_items(self) -> None:
        """Clear the caches that depend on the live items and their fields."""
        self.columns = ColumnMemory()
        self.rules = RuleMemory()
        self.texts = TextIndex()
        self._products: Products | None = None

    def products(self, keys: np.ndarray, train_counts: np.ndarray) -> Products:
        """Return the items grouped by product. Regroup only if the product keys have changed."""
        products = self._products
        if products is None or not np.array_equal(products.keys, keys):
            products = self._products = Products(keys, train_counts)
        return products

    @cached_property
    def baskets(self) -> BasketIndex:
        return BasketIndex(*self._stored, self._has_clock)

    @property
    def has_baskets(self) -> bool:
        return "baskets" in vars(self)


def batch_key(user: UserQuery, query: ItemQuery) -> Hashable | None:
    """Return a key that is equal for calls that `recommend_batch` can search together.

    Return None for a call that cannot be batched.
    """
    if user.user is None or query.candidates is not None or _is_lone(user, query):
        return None
    return (user.exclude_seen, *map(digest, query.filter))


def _is_lone(user: UserQuery, query: ItemQuery) -> bool:
    """Return whether the call asks for something that a batched search cannot give."""
    if user.history or user.context or user.objective is not None:
        return True
    return bool(query.reads_impressions or query.maximize)


class Recommender:
    """Answers list calls: maps ids to catalogue positions, ranks them, and applies the rules."""

    def __init__(self, predictor: Predictor, memory: ListMemory | None = None) -> None:
        self.served = predictor.served
        self._retriever = predictor.served.retriever
        self.data = predictor.served.data
        assert self.data.catalogue is not None
        self._catalogue = self.data.catalogue
        self.memory = memory or ListMemory(self.data)
        self.columns = ItemColumns(self.data, self.memory.columns)
        self._products = None
        if self.data.schema.variant_of:
            keys = self.columns.product_keys()
            self._products = self.memory.products(keys, self._catalogue.train_counts)
        self._selector = ItemSelector(self.served, self.columns, self._products, self.memory.rules)
        self.whole_products = self._selector.whole_products
        self.is_withheld = self._selector.is_withheld
        self._popularity = Popularity(self.served, self.memory.windows, self._products)
        self._users = UserReader(predictor, self._products)
        self._replies = ReplyWriter(self._catalogue, self.columns)

    def new_page(self) -> Callable[[ListCall, Predictor | None], Recommendation]:
        """Return a function that answers the list calls of one web page in turn.

        Each list leaves out the items of the earlier ones.
        """
        taken: list[object] = []
        page = copy(self)
        page._users = self._users.remembering()

        def answer(call: ListCall, reranker: Predictor | None) -> Recommendation:
            query = replace(call.query, elsewhere=taken.copy())
            listed = page.answer(replace(call, query=query), reranker)
            taken.extend(listed.ids)
            return listed

        return answer

    def answer(self, call: ListCall, reranker: Predictor | None = None) -> Recommendation:
        match call.verb:
            case "recommend":
                return self.recommend(call.user, call.query, reranker)
            case "similar":
                return self.similar(call.items[0], call.query)
            case "together":
                return self.together(call.items, call.query)
            case "popular":
                return self.popular(call.window, call.query)
            case "search":
                return self.search(call.text, call.user, call.query, call.searched)

    def recommend(
        self, user: UserQuery, query: ItemQuery, reranker: Predictor | None = None
    ) -> Recommendation:
        """Return one user's list. A `reranker` is a second model that reorders the top items.

        Simple calls that are queued at the same time go to `recommend_batch` instead, which runs
        the model's first search once for all.
        """
        # The user: their stored and live events, and those that the request brings.
        rescore = Reranker(self.data, reranker, user) if reranker else None
        ids = IdFinder(self.data)
        asked = rescore.for_retriever if rescore else user
        users = self._users.read([user.user], asked, ids.in_order(user.history))

        # The items that may be listed: those that pass the filter, minus those the user has seen.
        if query.reads_impressions:
            query = replace(query, viewer=user.user)
        eligible = self._selector.select(query, ids).without(users.excluded.ids)

        # The ranking: the model's, or popularity for a cold-start user.
        ranking = self._by_product(self._ranking_for(users), users.had.ids)
        if rescore and (rescore.has_objective or not ranking.is_fallback):
            ranking = replace(ranking, first_size=reranked_count(query.k), rescore=rescore)

        unknown = _unknown_ids(user, users.is_known[0], ids)
        return self._list(ranking, eligible, query, unknown)

    def _page(
        self, ranking: Ranking, selection: Selection, query: ItemQuery
    ) -> tuple[Page, list[Reason]]:
        if query.maximize:
            first_size = max(ranking.first_size, _MAXIMIZED)
            worth = self._selector.worth(query.maximize)
            ranking = replace(ranking, first_size=first_size, first=None, worth=worth)

        # Candidates and scores. The model runs here: for the default one, the sources propose
        # candidates and the blend's ranker scores them, in `BlendRetriever.search_for`.
        ranked = RankedItems(ranking, selection.excluded, selection.allowed, len(self._catalogue))
        best = ranked.first_block()

        # The rules: boosts, caps, diversity, exploration and pins. They may ask for more items.
        vectors = self.served.item_vectors
        page = page_of(best, ranked, selection.rules, query.offset, query.k, vectors)
        has_reasons = query.because and len(page.positions)
        return page, ranking.reasons(page.positions) if has_reasons else []

    def _list(
        self, ranking: Ranking, selection: Selection, query: ItemQuery, unknown: list[str]
    ) -> Recommendation:
        page, reasons = self._page(ranking, selection, query)
        return self._replies.reply(page, reasons, ranking.is_fallback, selection, query, unknown)

    def recommend_batch(self, calls: Sequence[tuple[UserQuery, ItemQuery]]) -> list[Recommendation]:
        """Return the result of `recommend` for each call, but run the model once for all.

        A server uses this for calls that are queued at the same time. They must share a
        `batch_key`.
        """
        if len(calls) == 1 or self._products:
            return [self.recommend(*call) for call in calls]
        # Calls that name one scenario share one query.
        finders: list[IdFinder] = []
        selections: list[Selection] = []
        for row, (_, query) in enumerate(calls):
            is_repeat = row and query is calls[row - 1][1]
            finders.append(finders[-1] if is_repeat else IdFinder(self.data))
            selections.append(
                selections[-1] if is_repeat else self._selector.select(query, finders[-1])
            )
        users = self._users.read([user.user for user, _ in calls], calls[0][0], _NO_ITEMS)
        excluded = Bags.of_arrays([selection.excluded for selection in selections])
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
        """Return the result of `recommend` for each user. `each` holds the settings they share."""
        if _is_lone(each, query) or reranker or self._products:
            return UserLists.of(
                [self.recommend(replace(each, user=user), query, reranker) for user in users]
            )
        selection = self._selector.select(query, IdFinder(self.data))
        count = FIRST_BLOCK if query.has_rules or query.offset else min(query.k, FIRST_BLOCK)
        excluded = Bags.empty(len(users)).each_with(selection.excluded)
        read = self._users.read(users, each, _NO_ITEMS)
        first = self._search(read, count, excluded, selection.allowed)

        # Usually the batched search has filled the whole page, and no per-user work is needed.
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

    def user_batch(self, ids: Sequence[object]) -> UserBatch:
        """Return some users as the model sees them, with no context and no added history."""
        return self._users.read(ids, _NOBODY, _NO_ITEMS).batch

    def similar(self, item: object, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self.data)
        anchor = ids.in_order([item])
        selection = self._selector.select(query, ids)
        selection = selection.without(self.whole_products(anchor))
        ranking = self._like(anchor, selection) if len(anchor) else self._fallback
        return self._list(self._by_product(ranking), selection, query, ids.unknown)

    def together(self, items: Sequence[object], query: ItemQuery) -> Recommendation:
        """Return the items that complete a basket. `items` are in the order they were added."""
        self.data.require_positives("items")
        ids = IdFinder(self.data)
        basket = ids.in_order(items)
        selection = self._selector.select(query, ids)
        selection = selection.without(self.whole_products(basket))
        ranking = self._completing(basket) if len(basket) else self._fallback
        return self._list(self._by_product(ranking), selection, query, ids.unknown)

    def popular(self, window: str | None, query: ItemQuery) -> Recommendation:
        ids = IdFinder(self.data)
        selection = self._selector.select(query, ids)
        ranking = _by_counts(self._popularity.within(window))
        return self._list(self._by_product(ranking), selection, query, ids.unknown)

    def search(
        self, text: str, user: UserQuery, query: ItemQuery, searched: Collection[str] | None = None
    ) -> Recommendation:
        """Return the items that match a text, including seen ones unless `exclude_seen` is set."""
        ids = IdFinder(self.data)
        users = self._users.read([user.user], user, ids.in_order(user.history))
        selection = self._selector.select(query, ids)
        if user.exclude_seen:
            selection = selection.without(users.excluded.ids)
        matches = self.memory.texts.find(self.data, self.columns, text, searched)
        allowed = matches.positions
        if selection.allowed is not None:
            allowed = allowed[is_among(allowed, selection.allowed)]
        ranking = self._ranking_for(users) if len(allowed) else self._fallback
        ranking = with_relevance(self._by_product(ranking, users.had.ids), matches)
        ranking = replace(ranking, is_fallback=False, reasons=_all_for("search"))
        unknown = _unknown_ids(user, users.is_known[0], ids)
        return self._list(ranking, replace(selection, allowed=allowed), query, unknown)

    # Rankings.

    def _by_product(self, ranking: Ranking, had: np.ndarray = _NO_ITEMS) -> Ranking:
        return self._products.pooled(ranking, had) if self._products else ranking

    def _stand_ins(self, positions: np.ndarray) -> np.ndarray:
        return self._products.stand_ins[positions] if self._products else positions

    @property
    def _fallback(self) -> Ranking:
        return replace(_by_counts(self._popularity.lately), is_fallback=True)

    def _ranking_for(self, one: Users) -> Ranking:
        user, is_fallback = one.batch, not one.is_answered[0]
        # With an `objective` the model must answer, because popularity has no per-label scores.
        if is_fallback and user.objective is None:
            return self._fallback
        search = self.served.search_for(user)
        scale: Scale = "logit" if self.served.gives_logits(user) else "chance"
        return Ranking(search, partial(self.served.reasons, user), is_fallback, scale)

    def _search(
        self, users: Users, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """Run the model once for several users. A user whom it cannot answer gets a row of -1."""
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
            """Return this user's search, primed with the first block, on which later ones build.

            It is called only if a rule needs more items than the batched search gave.
            """
            search = self.served.search_for(users.batch.one(row))
            search(FIRST_BLOCK, Bags.one(selection.excluded), selection.allowed)
            return search

        ranking = Ranking(
            lambda *arguments: own_search()(*arguments),
            lambda positions: self.served.reasons(users.batch.one(row), positions),
            first=(first[0][row : row + 1], first[1][row : row + 1]),
        )
        return ranking, selection

    def _like(self, anchor: np.ndarray, selection: Selection) -> Ranking:
        similar = partial(self._retriever.similar, int(self._stand_ins(anchor)[0]))
        first = similar(FIRST_BLOCK, Bags.one(selection.excluded), selection.allowed)
        if first is None:
            return self._fallback

        def search(count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
            top = similar(count, excluded, allowed)
            assert top is not None
            return top

        return Ranking(search, _all_for("similar", int(anchor[0])), scale="likeness", first=first)

    def _completing(self, basket: np.ndarray) -> Ranking:
        popular, live = self._popularity.lately.order, self.served.live
        scores = BasketScores(self.memory.baskets, self._stand_ins(basket), popular, live)
        if scores.has_links:
            return Ranking(scores, scores.reasons)
        # No basket item has co-occurrence links yet, but the model may know them by their features.
        return self._ranking_for(self._users.read([None], _NOBODY, basket))


def _unknown_ids(user: UserQuery, is_known: bool, ids: IdFinder) -> list[str]:
    stranger = None if is_known else canonical_id(user.user)
    return [stranger, *ids.unknown] if stranger else ids.unknown


def _is_plain(query: ItemQuery) -> bool:
    """Return whether the page is simply the first k items of the first block, if it has k."""
    return query.k <= FIRST_BLOCK and not (query.has_rules or query.offset or query.because)


def _by_counts(popular: PopularList) -> Ranking:
    return Ranking(popular, _all_for(POPULAR))


def _all_for(source: str, item: int = -1) -> Callable[[np.ndarray], list[Reason]]:
    """Return a function that gives every listed item the same reason."""
    return lambda positions: [Reason(source, item)] * len(positions)

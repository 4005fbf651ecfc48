"""The best items for a user, and the items most like one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.keys import keys_of
from embeddings.serve.topk import unit
from recommender.data.frame import Column, Frame, fold
from recommender.errors import InputError
from recommender.features.schema import numbers_of
from recommender.inference.predict import ROWS_AT_ONCE, Predictor
from recommender.inference.requests import Row
from recommender.inference.selection import ItemQuery, ItemSelector
from recommender.models.neural.pooling import NetworkInput
from recommender.store.catalogue import POPULARITY

MAX_RANKED = 200_000
_RERANKED = 200


@dataclass(frozen=True)
class UserQuery:
    user: object = None
    history: Sequence[object] = ()
    """Added to what is stored about the user."""
    context: Row | None = None
    exclude_seen: bool = True


@dataclass(frozen=True)
class Recommendation:
    ids: list[str | None]
    scores: list[float]
    fallback: bool
    """Whether these are the popular items, scored by their share of all rows."""
    fields: list[dict[str, str | None]] | None = None


class Recommender:
    def __init__(self, predictor: Predictor) -> None:
        bundle = predictor.bundle
        if bundle.catalogue is None or bundle.histories is None:
            raise InputError("This model cannot recommend: its job file lacks `user` or `item`.")
        self._predictor, self._schema = predictor, predictor.schema
        self._catalogue, self._histories = bundle.catalogue, bundle.histories
        self._vectors, self._selector = bundle.vectors, ItemSelector(bundle)
        self._user = str(self._schema.user)
        self._item_features = {feature.name for feature in self._schema.item_features}

    def recommend(
        self, visitor: UserQuery, wishes: ItemQuery, reranker: Predictor | None = None
    ) -> Recommendation:
        if reranker is not None:
            return self._reranked(visitor, wishes, reranker)
        context = _with_user(visitor, self._user)
        frame, given = self._predictor.reader.frame([{}], context)
        for name in sorted(frame.columns.keys() & self._item_features):
            raise InputError("describes the item, so the catalogue gives it.", f"context.{name}")
        rows = self._predictor.encode(frame)
        self._predictor.reader.check(frame, [{}], context)
        user = frame.keys(self._user)
        seen = self._histories.of(self._histories.find(user)).ids
        seen = _union(seen, self._selector.positions(visitor.history))
        excluded = self._selector.positions(wishes.exclude)
        excluded = _union(excluded, seen) if visitor.exclude_seen else excluded
        allowed = self._selector.allowed(wishes)
        speaks = len(seen) if self._vectors is not None else self._histories.find(user)[0] >= 0
        if not (speaks or given or self._in_side_table(user)):
            return self._popular(wishes, excluded, allowed)
        if self._vectors is None:
            positions = self._remaining(excluded, allowed)
            user_side = self._predictor.pooler(self._predictor.bundle.tables, rows, given)
            return self._top(positions, self._rank(positions, user_side), wishes)
        history = Bags(self._catalogue.keys[seen], np.array([0, len(seen)]))
        query = self._predictor.user_vectors(rows, history, given)
        return self._search(query, wishes, excluded, allowed, cosine=False)

    def for_users(self, users: Sequence[str], k: int) -> list[Recommendation]:
        """What `recommend` gives each of these known users, found together where that is faster."""
        if self._vectors is None:
            return [self.recommend(UserQuery(user), ItemQuery(k)) for user in users]
        frame = Frame(len(users), {self._user: Column(users)})
        seen = self._histories.of(self._histories.find(frame.keys(self._user)))
        keys = seen.with_ids(self._catalogue.keys[seen.ids])
        queries = self._predictor.user_vectors(self._predictor.encode(frame), keys)
        found = zip(*self._vectors.search(queries, k, seen), strict=True)
        return [self._reply(at[at >= 0], scores[at >= 0], ItemQuery(k)) for at, scores in found]

    def similar(self, item: object, wishes: ItemQuery) -> Recommendation:
        """By the cosine of the items' vectors."""
        own = self._selector.positions([item])
        excluded = _union(own, self._selector.positions(wishes.exclude))
        allowed = self._selector.allowed(wishes)
        if not len(own):
            return self._popular(wishes, excluded, allowed)
        if self._vectors is not None:
            query = self._vectors.at(own, cosine=True)
            return self._search(query, wishes, excluded, allowed, cosine=True)
        if all(self._predictor.item_inputs(self._catalogue.frame(own)).unknown.values()):
            # Pruned, it would be just like every other item that reads the fallback rows.
            return self._popular(wishes, excluded, allowed)
        positions = self._remaining(excluded, allowed)
        query, others = (unit(self._items(at).pooled.cpu().numpy()) for at in (own, positions))
        return self._top(positions, others @ query[0], wishes)

    def _in_side_table(self, user: np.ndarray) -> bool:
        sides = zip(self._schema.sides, self._predictor.bundle.sides, strict=True)
        return any(side.key == self._user and table.find(user)[0] >= 0 for side, table in sides)

    def _search(
        self,
        query: np.ndarray,
        wishes: ItemQuery,
        excluded: np.ndarray,
        allowed: np.ndarray | None,
        cosine: bool,
    ) -> Recommendation:
        assert self._vectors is not None
        banned = Bags(excluded, np.array([0, len(excluded)]))
        (found,), (scores,) = self._vectors.search(query, wishes.k, banned, allowed, cosine)
        return self._reply(found[found >= 0], scores[found >= 0], wishes)

    def _popular(
        self, wishes: ItemQuery, excluded: np.ndarray, allowed: np.ndarray | None
    ) -> Recommendation:
        counts = self._catalogue.counts(POPULARITY)
        if allowed is None:
            allowed = np.sort(self._catalogue.by_popularity[: wishes.k + len(excluded)])
        positions = allowed[~np.isin(allowed, excluded)]
        top = self._top(positions, counts[positions] / self._popularity_total, wishes)
        return replace(top, fallback=True)

    @cached_property
    def _popularity_total(self) -> float:
        return max(1.0, float(self._catalogue.counts(POPULARITY).sum()))

    def _remaining(self, excluded: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        positions = np.arange(len(self._catalogue)) if allowed is None else allowed
        if len(positions) > MAX_RANKED:
            raise InputError(
                f"a ranking model scores at most {MAX_RANKED:,} items a call. Name some, "
                "filter them, or use it as the `rerank` of a retrieval model.",
                "candidates",
            )
        return positions[~np.isin(positions, excluded)] if len(excluded) else positions

    @cached_property
    def _all_items(self) -> NetworkInput:
        return self._predictor.item_inputs(self._catalogue.frame(np.arange(len(self._catalogue))))

    def _items(self, positions: np.ndarray) -> NetworkInput:
        if len(self._catalogue) > MAX_RANKED:
            return self._predictor.item_inputs(self._catalogue.frame(positions))
        every = self._all_items
        index = torch.from_numpy(positions).to(every.pooled.device)
        return NetworkInput(
            every.pooled.index_select(0, index), every.numbers.index_select(0, index), {}
        )

    @cached_property
    def _item_columns(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the item's features are among the network's pooled and number inputs."""
        spans, numbers = self._predictor.pooler.spans, numbers_of(self._schema.features)
        own = [spans[feature.name] for feature in self._schema.item_features if feature.slots]
        pooled = [column for span in own for column in range(span.start, span.stop)]
        places = [place for place, feature in enumerate(numbers * 2) if feature.of_item]
        device = self._predictor.bundle.tables.device
        return torch.tensor(pooled, device=device).long(), torch.tensor(
            places, device=device
        ).long()

    def _rank(self, positions: np.ndarray, user: NetworkInput) -> np.ndarray:
        """A ranking model's scores. The user's side has been looked up once."""
        scores = [np.empty(0)]
        for start in range(0, len(positions), ROWS_AT_ONCE):
            items = self._items(positions[start : start + ROWS_AT_ONCE])
            pooled, numbers = (x.repeat(len(items.pooled), 1) for x in (user.pooled, user.numbers))
            for whole, part, columns in zip(
                (pooled, numbers), (items.pooled, items.numbers), self._item_columns, strict=True
            ):
                whole.index_copy_(1, columns, part)
            scores.append(self._predictor.scores(NetworkInput(pooled, numbers, {})))
        return np.concatenate(scores)

    def _reranked(self, visitor: UserQuery, wishes: ItemQuery, ranker: Predictor) -> Recommendation:
        if ranker.schema.task == "retrieval" or ranker.bundle.catalogue is None:
            raise InputError(
                "must be a binary or regression model with `user` and `item`.", "rerank"
            )
        # Each model gets the context that it knows. A key that neither knows is refused here.
        ours, theirs = ({fold(c) for c in s.all_columns} for s in (self._schema, ranker.schema))
        context = (visitor.context or {}).items()
        first = {k: v for k, v in context if fold(k) in ours or fold(k) not in theirs}
        wide = replace(wishes, k=reranked_count(wishes.k), fields=())
        found = self.recommend(replace(visitor, context=first), wide)
        positions = self._catalogue.find(keys_of(found.ids))
        if found.fallback:
            return replace(self._top(positions, np.array(found.scores), wishes), fallback=True)
        second = replace(visitor, context={k: v for k, v in context if fold(k) in theirs})
        known = ranker.bundle.catalogue
        described = known.frame(known.find(self._catalogue.keys[positions])).columns
        places = {name: column.positions(len(found.ids)) for name, column in described.items()}
        rows = [
            {name: column.values[places[name][n]] for name, column in described.items()}
            | {ranker.schema.item: id}
            for n, id in enumerate(found.ids)
        ]
        inputs = ranker.request_inputs(rows, _with_user(second, str(ranker.schema.user)))  # type: ignore[arg-type]
        return self._top(positions, ranker.scores(inputs), wishes)

    def _top(self, positions: np.ndarray, scores: np.ndarray, wishes: ItemQuery) -> Recommendation:
        top = np.argsort(-scores, kind="stable")[: wishes.k]
        return self._reply(positions[top], scores[top], wishes)

    def _reply(
        self, positions: np.ndarray, scores: np.ndarray, wishes: ItemQuery
    ) -> Recommendation:
        fields = self._selector.fields(positions, wishes.fields) if wishes.fields else None
        return Recommendation(self._catalogue.ids(positions), scores.tolist(), False, fields)


def reranked_count(k: int) -> int:
    """How many of the best candidates a second model orders."""
    return max(_RERANKED, 2 * k)


def _union(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of two sets of positions, rising."""
    both = np.concatenate([one, other], dtype=np.int64)
    return np.unique(both) if len(one) and len(other) else np.sort(both)


def _with_user(visitor: UserQuery, column: str) -> Row:
    context = visitor.context or {}
    if visitor.user is None:
        return context
    return {k: v for k, v in context.items() if fold(k) != fold(column)} | {column: visitor.user}

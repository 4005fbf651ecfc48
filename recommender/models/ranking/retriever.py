"""Recommends with a ranking model, by scoring every candidate."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.serve.selection import stacked
from embeddings.serve.topk import l2_normalize
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.derived import combined_keys
from recommender.features.encoder import Feature
from recommender.log.recent_events import HistoryRows
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.protocols import TopItems, UserBatch, top_items
from recommender.models.ranking.serving import LookedUpHistories, RankingScorer

MAX_RANKED = 200_000
_ITEMS_AT_ONCE = 8192


class _InputSide:
    """A subset of the features, such as the item's, that is looked up alone and then copied in."""

    def __init__(self, scorer: RankingScorer, features: Sequence[Feature]) -> None:
        self.pooler = FeaturePooler(scorer.weights.tables, features)
        whole = scorer.pooler
        names = [feature.name for feature in features]
        pooled_columns = [column for name in names for column in whole.pooled_columns(name)]
        device = scorer.weights.tables.device
        self._pooled_columns = torch.tensor(pooled_columns, device=device).long()
        self._number_columns = torch.tensor(whole.number_columns(names), device=device).long()

    def copy_into(self, pooled: Tensor, numbers: Tensor, side: NetworkInput) -> None:
        pooled.index_copy_(1, self._pooled_columns, side.pooled)
        numbers.index_copy_(1, self._number_columns, side.numbers)


class RankingRetriever:
    """The `Retriever` of a ranking model. It looks up a user once, and caches item lookups."""

    def __init__(self, scorer: RankingScorer) -> None:
        assert scorer.data.catalogue is not None
        self.uses_history = scorer.history_length > 0
        self._scorer = scorer
        self._catalogue = scorer.data.catalogue
        self._user_side = _InputSide(scorer, scorer.data.schema.context_features)
        self._item_side = _InputSide(scorer, scorer.data.schema.item_features)
        self._derived = _InputSide(scorer, scorer.data.schema.derived_features)
        self._all_items: NetworkInput | None = None

    def with_scorer(self, scorer: RankingScorer, described: np.ndarray) -> "RankingRetriever":
        """Return a retriever for the same model with live data.

        Only the `described` items are looked up again.
        """
        retriever = RankingRetriever(scorer)
        items = self._all_items
        if items is not None and len(described):
            changed = retriever._look_up_items(described)
            count = len(retriever._catalogue)
            pooled = _with_rows(items.pooled, count, described, changed.pooled)
            numbers = _with_rows(items.numbers, count, described, changed.numbers)
            items = NetworkInput(pooled, numbers, {})
        retriever._all_items = items
        return retriever

    def knows(self, users: UserBatch) -> np.ndarray:
        """Return bool [users]: whether each has a history or a known context value besides time."""
        unknown = self._user_side.pooler(users.context, users.given).unknown
        features = self._scorer.data.schema.context_features
        names = [feature.name for feature in features if feature.value_kind != "time"]
        knows = np.asarray(~np.all([unknown[name] for name in names], axis=0))
        if isinstance(users.context, HistoryRows):
            knows = knows | users.context.history_signals[:, 0, 0].astype(bool)
        return knows

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        context = self._user_side.pooler(users.context, users.given)
        pooled = context.pooled.new_zeros(len(context.pooled), self._scorer.pooler.width)
        numbers = pooled.new_zeros(len(pooled), self._scorer.pooler.number_width)
        self._user_side.copy_into(pooled, numbers, context)

        tops = []
        for user in range(len(pooled)):
            candidates = self._candidates(excluded.slice(user, user + 1).ids, allowed)
            by_target = self._score_items(pooled[user], numbers[user], users, user, candidates)
            scores = by_target[:, 0] if users.objective is None else by_target @ users.objective
            tops.append(top_items(candidates, scores, k))
        return stacked(tops)

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """Return the nearest items by the cosine of their pooled features, times confidence.

        Confidence is low for an item with few training rows. Return None if all of the item's
        features are unknown or pruned.
        """
        query = self._look_up_items(np.array([item]))
        if all(flags[0] or name in query.pruned for name, flags in query.unknown.items()):
            return None  # it reads only fallback rows, so nothing tells it from other such items
        candidates = self._candidates(excluded.ids, allowed)
        cosines = self.item_vectors(candidates) @ l2_normalize(query.pooled.cpu().numpy())[0]
        cosines *= self._catalogue.confidence[candidates]
        return top_items(candidates, cosines, k)

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        return l2_normalize(self.raw_item_vectors(positions))

    def raw_item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return the embeddings of each item's features, side by side."""
        return self._items(positions).pooled.cpu().numpy()

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Return the embeddings of each user's features, side by side."""
        return self._user_side.pooler(users.context).pooled.cpu().numpy()

    def _candidates(self, excluded: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        positions = np.arange(len(self._catalogue)) if allowed is None else allowed
        if len(positions) > MAX_RANKED:
            raise InputError(
                f"a ranking model scores at most {MAX_RANKED:,} items a call. Name some, "
                "filter them, or use it as the `rerank` of a retrieval model.",
                "candidates",
            )
        if not len(excluded):
            return positions
        return positions[~np.isin(positions, excluded)]

    def _history(self, users: UserBatch, user: int) -> LookedUpHistories | None:
        rows = users.context
        if not isinstance(rows, HistoryRows):
            return None
        own = slice(user, user + 1)
        return self._scorer.look_up_histories(rows.history_items[own], rows.history_signals[own])

    def _score_items(
        self,
        user_pooled: Tensor,
        user_numbers: Tensor,
        users: UserBatch,
        user: int,
        positions: np.ndarray,
    ) -> np.ndarray:
        """Return one user's scores, [positions, targets].

        `user_pooled` and `user_numbers` are a full input row, in which the item's columns and the
        derived ones are still to be filled.
        """
        history = self._history(users, user)
        scores = [np.empty((0, len(self._scorer.data.schema.targets)))]
        for start in range(0, len(positions), _ITEMS_AT_ONCE):
            block = positions[start : start + _ITEMS_AT_ONCE]
            items = self._items(block)
            pooled = user_pooled.repeat(len(items.pooled), 1)
            numbers = user_numbers.repeat(len(items.pooled), 1)
            self._item_side.copy_into(pooled, numbers, items)
            if self._scorer.data.schema.derived_features:
                self._derived.copy_into(pooled, numbers, self._derive(users, user, block))
            if history:
                pooled = self._scorer.with_history(pooled, self._catalogue.keys[block], history)
            scores.append(self._scorer.target_scores(pooled, numbers))
        return np.concatenate(scores)

    def _derive(self, users: UserBatch, user: int, positions: np.ndarray) -> NetworkInput:
        """Look up the counts and crosses of one user with each of these items."""
        data, items = self._scorer.data, self._catalogue.keys[positions]
        schema = data.schema

        @cache
        def ids(name: str) -> np.ndarray:
            if schema.by_name[name].of_item:
                return items if name == schema.item else data.item_values(name, items)
            return np.full(
                len(items), np.broadcast_to(users.context.bags[name].ids, len(users))[user]
            )

        times = np.full(len(items), users.time)
        bags = {
            each.name: Bags(combined_keys(list(map(ids, each.sources))))
            for each in schema.derived_features
            if each.slots
        }
        counts = np.empty((len(items), len(schema.counts)), np.float32)
        for column, count in enumerate(schema.counts):
            counts[:, column] = data.window_counts.count(
                count, list(map(ids, count.sources)), times
            )
        return self._derived.pooler(EncodedRows(len(items), bags, np.log1p(counts)))

    def _items(self, positions: np.ndarray) -> NetworkInput:
        if len(self._catalogue) > MAX_RANKED:
            return self._look_up_items(positions)
        if self._all_items is None:
            self._all_items = self._look_up_items(np.arange(len(self._catalogue)))
        every = self._all_items
        index = torch.from_numpy(positions).to(every.pooled.device)
        pooled = every.pooled.index_select(0, index)
        return NetworkInput(pooled, every.numbers.index_select(0, index), {})

    def _look_up_items(self, positions: np.ndarray) -> NetworkInput:
        rows = self._scorer.data.encode_items(self._catalogue.frame(positions))
        return self._item_side.pooler(rows)


def _with_rows(matrix: Tensor, row_count: int, rows: np.ndarray, values: Tensor) -> Tensor:
    """Return a copy of `matrix` grown to `row_count` rows, with `rows` set to `values`."""
    grown = torch.cat([matrix, matrix.new_zeros(row_count - len(matrix), matrix.shape[1])])
    return grown.index_copy_(0, torch.from_numpy(rows).to(matrix.device), values)

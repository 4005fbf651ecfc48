"""Retrieval by a search in stored item vectors."""

from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from embeddings.serve.topk import l2_normalize
from recommender.log.histories import Events
from recommender.models.neural.vector_scorer import VectorScorer
from recommender.models.protocols import Proposal, TopItems, UserBatch, top_items

_SAMPLED_ITEMS = 4096
_LATEST = 200
_NEAREST = 500  # extra neighbours that `similar` fetches before it reranks by confidence


class VectorRetriever:
    """The `Retriever` and the `CandidateSource` of a `VectorScorer`."""

    uses_history = True
    priors = {"logit": 0.3, "z-score": 0.3}

    def __init__(self, scorer: VectorScorer) -> None:
        assert scorer.weights.item_vectors is not None
        self.scorer = scorer
        self._item_vectors = scorer.weights.item_vectors
        self._catalogue = scorer.catalogue

    def with_scorer(self, scorer: VectorScorer) -> "VectorRetriever":
        """Return a retriever for the same model with live data. It reuses `_item_moments`."""
        retriever = VectorRetriever(scorer)
        retriever._item_moments = self._item_moments
        return retriever

    def knows(self, users: UserBatch) -> np.ndarray:
        """Return bool [users]: whether each has a trained or described item, or known context."""
        items = users.history.items
        is_known = items.any(self._catalogue.train_counts[items.ids] > 0)
        if not is_known.all():
            is_known |= items.any(self._is_placed(items.ids) & ~is_known[items.owners])
            is_known |= self._has_known_context(users)
        return is_known

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """Return each user's top k items by inner product."""
        return self._item_vectors.search(self.user_vectors(users), k, excluded, allowed)

    def gives_logits(self, user: UserBatch) -> bool:
        return True

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """Return the nearest items by cosine times confidence, or None for an unknown item.

        Confidence is low for an item with few training rows, whose vector is mostly noise.
        """
        position = np.array([item])
        if not self._is_placed(position)[0]:
            return None
        query = self._item_vectors.at(position, cosine=True)
        confidence = self._catalogue.confidence
        nearest = self._item_vectors.search(query, k + _NEAREST, excluded, allowed, cosine=True)
        positions, cosines = (row[nearest[0] >= 0] for row in nearest)
        return top_items(positions, cosines * confidence[positions], k)

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        queries = self.user_vectors(users)
        tops, _ = self._item_vectors.search(queries, count, excluded, allowed)
        behind = partial(self._nearest, users.history.items.ids)
        return Proposal(tops, partial(self._signals, queries), behind)

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return mean-centred unit vectors. Without centring, all cosines are high."""
        mean, _ = self._item_moments
        return l2_normalize(self._item_vectors.at(positions) - mean)

    def raw_item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return the stored item vectors. A score is their inner product with a user's vector."""
        return self._item_vectors.at(positions)

    def _nearest(self, history: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return for each position the most similar of the user's latest items, or -1."""
        if not len(history):
            return np.full(len(positions), -1)
        latest = history[-_LATEST:]
        cosines = self.item_vectors(positions) @ self.item_vectors(latest).T
        return np.asarray(latest[cosines.argmax(axis=1)])

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Return the users' vectors, [users, dim]."""
        return users.once(self, partial(self._embed, users))

    def _embed(self, users: UserBatch) -> np.ndarray:
        history = users.history.items
        rows = self.scorer.with_histories(users.context, users.history)
        inputs = self.scorer.user_input(rows, users.given)
        return self.scorer.for_new_items(self.scorer.user_vectors(inputs).cpu().numpy(), history)

    def _signals(self, queries: np.ndarray, positions: Bags) -> list[np.ndarray]:
        """Return each score minus the user's mean score over trained items, and its z-score."""
        mean, covariance = self._item_moments
        scores = [
            self._item_vectors.at(positions.ids_of(user)) @ query
            for user, query in enumerate(queries)
        ]
        deviations = abs((queries @ covariance * queries).sum(axis=1)) ** 0.5 + 1e-6
        logits = np.concatenate(scores) - (queries @ mean).repeat(positions.lengths)
        return [logits, logits / deviations.repeat(positions.lengths)]

    @cached_property
    def _item_moments(self) -> tuple[np.ndarray, np.ndarray]:
        trained = np.flatnonzero(self._catalogue.train_counts)
        vectors = self._item_vectors.at(trained[:: 1 + len(trained) // _SAMPLED_ITEMS])
        mean = vectors.mean(axis=0)
        return mean, (vectors - mean).T @ (vectors - mean) / len(vectors)

    def _is_placed(self, positions: np.ndarray) -> np.ndarray:
        """Return bool [positions]: whether each was trained on, or has a feature besides its id."""
        is_placed: np.ndarray = self._catalogue.train_counts[positions] > 0
        data = self.scorer.data
        if is_placed.all() or len(data.schema.item_features) == 1:
            return is_placed
        untrained, inverse = np.unique(positions[~is_placed], return_inverse=True)
        rows = data.encode_items(self._catalogue.frame(untrained)).filled_out()
        has_feature = ~np.isnan(rows.numbers).all(axis=1)
        for name, bags in rows.bags.items():
            if name != data.schema.item:
                has_feature |= bags.any(bags.ids != MISSING_KEY)
        is_placed[~is_placed] = has_feature[inverse]
        return is_placed

    def _has_known_context(self, users: UserBatch) -> np.ndarray:
        """Return bool [users]: whether each has a given vector or a known context value.

        The user id is not checked. Time features do not count, as they say nothing about the user.
        """
        schema = self.scorer.data.schema
        is_known = np.full(len(users), bool(users.given))
        names = [
            feature.name
            for feature in schema.context_features
            if feature.name != schema.user and feature.value_kind != "time"
        ]
        if names:
            no_histories = Events(Bags.empty(len(users)))
            rows = self.scorer.with_histories(users.context, no_histories)
            unknown = self.scorer.pooler(rows).unknown
            is_known |= ~np.all([unknown[name] for name in names], axis=0)
        return is_known

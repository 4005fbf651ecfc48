"""Serves a two-tower model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from embeddings.serve.topk import l2_normalize
from recommender.data.rows import EncodedRows, SharedBags
from recommender.log.histories import Events
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import ServedWeights
from recommender.models.neural.vector_scorer import VectorScorer
from recommender.models.protocols import GivenVector
from recommender.models.two_tower.network import TwoTower
from recommender.models.two_tower.slots import history_slot
from recommender.store.version_data import VersionData


class TwoTowerScorer(VectorScorer):
    """The two-tower scorer. A history is one more bag, pooled from the item table."""

    def __init__(self, weights: ServedWeights, data: VersionData) -> None:
        assert isinstance(weights.network, TwoTower)
        self.towers = weights.network
        self._history_slot = history_slot(data.schema)
        pooler = FeaturePooler(weights.tables, data.schema.context_features, [self._history_slot])
        super().__init__(weights, data, pooler, self.towers.item)

    def with_histories(
        self, context: EncodedRows, events: Events, user_of_row: np.ndarray | None = None
    ) -> EncodedRows:
        keys = Bags(self.catalogue.keys[events.items.ids], events.items.offsets)
        shared = SharedBags(keys.or_else(MISSING_KEY), user_of_row)
        return context.with_slot(self._history_slot.name, shared)

    def user_input(self, rows: EncodedRows, given: Sequence[GivenVector]) -> NetworkInput:
        inputs = self.pooler(rows, given)
        inputs.pooled = self.towers.with_unit_history(inputs.pooled)
        return inputs

    def user_vectors(self, inputs: NetworkInput) -> Tensor:
        return self.towers.users(inputs.pooled, inputs.numbers)

    def for_new_items(self, users: np.ndarray, histories: Bags) -> np.ndarray:
        """Point a user who has only untrained items at the mean of those items' vectors.

        The history slot reads only ids, and untrained ids all read the fallback row. The item
        vectors also reflect the items' features.
        """
        is_trained = self.catalogue.train_counts[histories.ids] > 0
        if is_trained.all() or len(self.data.schema.item_features) == 1:
            return users
        assert self.weights.item_vectors is not None
        for user in np.flatnonzero(~histories.any(is_trained) & (histories.lengths > 0)).tolist():
            items = self.weights.item_vectors.at(histories.ids_of(user), cosine=True)
            users[user] = l2_normalize(items.mean(axis=0)) * np.linalg.norm(users[user])
        return users

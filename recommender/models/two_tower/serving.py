"""A two-tower model in use."""

from collections.abc import Sequence

from torch import Tensor

from embeddings.keys import MISSING_KEY
from recommender.data.rows import EncodedRows, SharedBags
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import ServedWeights
from recommender.models.neural.vector_scorer import VectorScorer
from recommender.models.protocols import GivenVector
from recommender.models.two_tower.network import TwoTower
from recommender.models.two_tower.slots import history_slot
from recommender.store.version_data import VersionData


class TwoTowerScorer(VectorScorer):
    """A history is one more bag, pooled from the item table."""

    def __init__(self, weights: ServedWeights, data: VersionData) -> None:
        assert isinstance(weights.network, TwoTower)
        self.towers = weights.network
        self._history_slot = history_slot(data.schema)
        pooler = FeaturePooler(weights.tables, data.schema.context_features, [self._history_slot])
        super().__init__(weights, data, pooler, self.towers.item)

    def with_histories(self, context: EncodedRows, histories: SharedBags) -> EncodedRows:
        keys = histories.bags.with_ids(self.catalogue.keys[histories.bags.ids])
        shared = SharedBags(keys.or_else(MISSING_KEY), histories.bag_of_row)
        return context.with_slot(self._history_slot.name, shared)

    def user_input(self, rows: EncodedRows, given: Sequence[GivenVector]) -> NetworkInput:
        inputs = self.pooler(rows, given)
        inputs.pooled = self.towers.with_unit_history(inputs.pooled)
        return inputs

    def user_vectors(self, inputs: NetworkInput) -> Tensor:
        return self.towers.users(inputs.pooled, inputs.numbers)

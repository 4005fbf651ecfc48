"""The two-tower family: scores a user vector, pooled from the history, against item vectors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from embeddings.tables import Slot
from recommender.config.section import Dim, Layers
from recommender.data.rows import EncodedRows
from recommender.features.encoder import slots_of
from recommender.log.histories import HistoryBlock
from recommender.models.neural.family import (
    NetworkOptions,
    RetrievalExamples,
    StepSize,
)
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.neural.vector_family import VectorFamily
from recommender.models.protocols import ServingWork
from recommender.models.two_tower import retrieval_examples
from recommender.models.two_tower.retrieval_examples import MAX_TARGETS, TwoTowerExamples
from recommender.models.two_tower.sampling import NEGATIVES
from recommender.models.two_tower.slots import history_slot, user_slots
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights
    from recommender.models.neural.vector_scorer import VectorScorer

_DEFAULTS = Hyperparameters(
    4096, lr=0.3, dense_lr=1e-3, lr_decay=1, dropout=0.2, l2=15, epsilon=0.01
)
_AMPLE_ROWS = 2e5
_LOGIT_COPIES = 5  # of the [users, candidates] matrix
_LOOKUP_COPIES = 4  # of the padded lookup and its gradient


class TwoTowerOptions(NetworkOptions):
    """The `model` keys of two_tower."""

    dim: Dim = 64
    layers: Layers = []


class TwoTowerFamily(VectorFamily):
    """Trained with a sampled softmax, and served by inner-product search over item vectors."""

    name = "two_tower"
    type_names = ("two_tower",)
    Options = TwoTowerOptions
    example_type = TwoTowerExamples
    curvature_examples = 8192

    @cached_property
    def slots(self) -> list[Slot]:
        return [*user_slots(self.schema), *slots_of(self.schema.item_features)]

    @property
    def history_slot(self) -> Slot:
        return history_slot(self.schema)

    def retrieval_examples(
        self, block: HistoryBlock, first_entry: int, seed: int
    ) -> RetrievalExamples:
        return retrieval_examples.examples_of(block, first_entry, seed)

    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        return _DEFAULTS.for_rows(rows, _AMPLE_ROWS)

    def activation_count(self, step: StepSize) -> int:
        width = self._input_width()
        items = step.table_rows[self.history_slot.table]
        candidates = min(items, NEGATIVES + step.log_rows)
        padded_rows = step.examples + min(items, NEGATIVES + step.examples * MAX_TARGETS)
        return (
            _LOGIT_COPIES * step.examples * candidates
            + (step.examples + candidates) * self._tower_activations()
            + _LOOKUP_COPIES * padded_rows * width
        )

    def new_network(self) -> nn.Module:
        from recommender.models.two_tower.network import TwoTower

        return TwoTower(self.schema, self.options.dim, self.options.layers)

    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        from recommender.models.two_tower.objective import TwoTowerObjective

        return TwoTowerObjective(self.schema, worker, network)

    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        from recommender.models.two_tower.curvature import add_curvature

        assert isinstance(examples, TwoTowerExamples)
        add_curvature(sums, weights, data, examples)

    def scorer(self, weights: ServedWeights, data: VersionData) -> VectorScorer:
        from recommender.models.two_tower.serving import TwoTowerScorer

        return TwoTowerScorer(weights, data)

    def serving_work(self, weights: ServedWeights, data: VersionData) -> ServingWork:
        return ServingWork(
            weights.network_size, max(self.table_dims.values()), data.log.stored.longest
        )

"""The two-tower family: a user's vector, pooled from their history, against a vector an item."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.config.section import Dim, Layers
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoder import number_count, slots_of
from recommender.models.neural.family import (
    NetworkOptions,
    NeuralFamily,
    RetrievalExamples,
    StepSize,
)
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.protocols import ServedComponent, ServingWork
from recommender.models.two_tower import retrieval_examples
from recommender.models.two_tower.retrieval_examples import MAX_TARGETS, TwoTowerExamples
from recommender.models.two_tower.sampling import NEGATIVES
from recommender.models.two_tower.slots import history_slot, user_slots
from recommender.store.histories import HistoryBlock
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights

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


class TwoTowerFamily(NeuralFamily):
    """Trained with a sampled softmax, and served by inner-product search over item vectors."""

    name = "two_tower"
    type_names = ("two_tower",)
    tasks = ("retrieval",)
    Options = TwoTowerOptions
    example_type = TwoTowerExamples
    curvature_examples = 8192

    def check(self, spec: JobSpec) -> None:
        name = self.history_slot.name
        if name in self.schema.by_name:
            message = "is the name of the user's history. Rename the column."
            raise InputError(message, f"features.{name}")

    @cached_property
    def slots(self) -> list[Slot]:
        return [*user_slots(self.schema), *slots_of(self.schema.item_features)]

    @property
    def history_slot(self) -> Slot:
        return history_slot(self.schema)

    def retrieval_examples(self, block: HistoryBlock, seed: int) -> RetrievalExamples:
        return retrieval_examples.examples_of(block, seed)

    def default_hyperparameters(self, rows: int) -> Hyperparameters:
        return _DEFAULTS.for_rows(rows, _AMPLE_ROWS)

    def parameter_count(self) -> int:
        layers = self.options.layers
        if not layers:
            return 0
        # The towers split the input between them, and each has all of the later layers.
        later = sum(before * after for before, after in pairwise([*layers, self.options.dim]))
        return self._input_width() * layers[0] + 2 * later

    def activation_count(self, step: StepSize) -> int:
        width = self._input_width()
        items = step.table_rows[self.history_slot.table]
        candidates = min(items, NEGATIVES + step.log_rows)
        padded_rows = step.examples + min(items, NEGATIVES + step.examples * MAX_TARGETS)
        return (
            _LOGIT_COPIES * step.examples * candidates
            + (step.examples + candidates) * self._activations_a_row(width)
            + _LOOKUP_COPIES * padded_rows * width
        )

    def _input_width(self) -> int:
        """Of both towers together."""
        return sum(slot.dim for slot in self.slots) + 2 * number_count(self.schema.features)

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

    @property
    def item_vector_dim(self) -> int:
        return self.options.dim

    def item_vectors(
        self, weights: ServedWeights, data: VersionData, positions: np.ndarray
    ) -> np.ndarray:
        from recommender.models.two_tower.serving import TwoTowerScorer

        return TwoTowerScorer(weights, data).run_item_tower(positions)

    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        from recommender.models.two_tower.serving import TwoTowerRetriever, TwoTowerScorer

        assert data.histories is not None
        scorer = TwoTowerScorer(weights, data)
        longest_history = int(np.diff(data.histories.offsets).max(initial=0))
        work = ServingWork(weights.network_size, max(self.table_dims.values()), longest_history)
        return ServedComponent(scorer, TwoTowerRetriever(scorer), work)

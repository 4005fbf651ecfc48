"""The ranking family: a network predicts a row's label from all of its features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.config.section import Dim, Layers
from recommender.data.rows import EncodedRows, LabelledRows
from recommender.errors import InputError
from recommender.features.encoder import number_count, slots_of
from recommender.models.neural.family import INPUT_COPIES, NetworkOptions, NeuralFamily, StepSize
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.protocols import LiveUpdate, ServedComponent, ServingWork
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights

VALIDATION_BATCH = 8192
CROSS_LAYERS = 2
FULL_RANK_WIDTH = 512  # of a cross layer; a wider one is of low rank

_DEFAULTS = Hyperparameters(2048, lr=1, dense_lr=8e-3, lr_decay=0.6, dropout=0.05, l2=25, epsilon=5)
_AMPLE_ROWS = 6e5
_DLRM_INPUT_COPIES = 3  # its input is mostly products, which have no dropout and no cross layers


class RankingOptions(NetworkOptions):
    """The `model` keys of dcn, dlrm and deepfm."""

    dim: Dim = 16
    layers: Layers = [128, 64]


class RankingFamily(NeuralFamily):
    """DCNv2, DLRM and DeepFM, which differ only in their networks."""

    name = "ranking"
    takes_new_items = True
    type_names = ("dcn", "dlrm", "deepfm")
    tasks = ("binary", "regression")
    Options = RankingOptions
    example_type = LabelledRows
    curvature_examples = 65536

    def check(self, spec: JobSpec) -> None:
        if spec.train.hard_negatives:
            raise InputError("applies only to retrieval.", "train.hard_negatives")

    @cached_property
    def slots(self) -> list[Slot]:
        return slots_of(self.schema.features)

    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        scaled = _DEFAULTS.for_rows(rows, _AMPLE_ROWS)
        return replace(
            scaled,
            # Smaller batches are noisier, and Adam would follow the noise.
            dense_lr=scaled.dense_lr * (scaled.batch_size / _DEFAULTS.batch_size) ** 0.5,
            # The noise that rows start with adds up over the features.
            initial_scale=0.09 / max(3, len(self.schema.features)),
        )

    def parameter_count(self) -> int:
        width = self._input_width()
        count = sum(before * after for before, after in pairwise([width, *self.options.layers]))
        if self.type_name == "dcn":
            count += CROSS_LAYERS * width * min(width, FULL_RANK_WIDTH)
        return count

    def activation_count(self, step: StepSize) -> int:
        width = self._input_width()
        copies = _DLRM_INPUT_COPIES if self.type_name == "dlrm" else INPUT_COPIES
        in_training = step.examples * self._activations_a_row(width, copies)
        validated_rows = min(VALIDATION_BATCH, step.validation_rows) // step.workers
        in_validation = 3 * validated_rows * max([width, *self.options.layers])
        return max(in_training, in_validation)

    def _input_width(self) -> int:
        """Of the first hidden layer."""
        numbers = number_count(self.schema.features)
        if self.type_name == "dlrm":  # which also has the product of each pair of fields
            fields = len(self.slots) + min(numbers, 1)
            return fields * (fields - 1) // 2 + fields * self.options.dim
        return sum(slot.dim for slot in self.slots) + 2 * numbers

    def new_network(self) -> nn.Module:
        from recommender.models.ranking.networks import NETWORKS

        slot_dims = [slot.dim for slot in self.slots]
        numbers = number_count(self.schema.features)
        return NETWORKS[self.type_name](slot_dims, numbers, self.options.dim, self.options.layers)

    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        from recommender.models.ranking.objective import RankingObjective

        return RankingObjective(self.schema, worker, network)

    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        from recommender.models.ranking.curvature import add_curvature

        if self.slots:
            add_curvature(sums, weights, data, examples)

    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        from recommender.models.ranking.serving import RankingRetriever, RankingScorer

        scorer = RankingScorer(weights, data)
        retriever = RankingRetriever(scorer) if data.catalogue is not None else None
        widest_table = max(self.table_dims.values(), default=0)
        work = ServingWork(weights.network_size, widest_table, scores_every_item=True)
        return ServedComponent(scorer, retriever, work)

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        from recommender.models.ranking.serving import RankingRetriever, RankingScorer

        assert isinstance(served.scorer, RankingScorer)
        assert isinstance(served.retriever, RankingRetriever)
        weights = served.scorer.weights.without_users(self.schema, update.forgotten)
        scorer = RankingScorer(weights, update.data)
        retriever = served.retriever.with_scorer(scorer, update.described)
        return ServedComponent(scorer, retriever, served.work)

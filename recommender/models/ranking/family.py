"""The ranking family: a network and a linear model predict a row's labels from its features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.config.section import Dim, Layers
from recommender.data.rows import EncodedRows, LabelledRows
from recommender.errors import InputError, quoted
from recommender.features.encoder import number_count, slots_of
from recommender.models.neural.family import (
    NetworkOptions,
    NeuralFamily,
    StepSize,
    history_name,
)
from recommender.models.neural.fixed_weights import FixedInputs
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.protocols import LiveUpdate, ServedComponent, ServingWork
from recommender.models.ranking.linear_layout import linear_columns, ramped_columns
from recommender.models.ranking.shape import HISTORY_HEADS, VALIDATION_BATCH, NetworkShape
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights

_DEFAULTS = Hyperparameters(2048, lr=1, dense_lr=8e-3, lr_decay=0.6, dropout=0.05, l2=25, epsilon=5)
_AMPLE_ROWS = 6e5
# With this few rows and this many features, the full learning rates overfit within two epochs.
_FEW_ROWS = 30_000
_MANY_FEATURES = 20
_QUICK_DECAY = 0.4
_LISTS_L2 = 6  # multiplies `l2` with a `list`: its many rows carry only about one choice
_LOOKUP_COPIES = 4  # of a pooled value before the network: lookup, dropout, and their gradients
_HISTORY_COPIES = 8  # of an earlier item's vector: lookup, attention, and their gradients
_DEFAULT_HISTORY = 24
_LABELS_IN_DEFAULT_DIM = 4


class RankingOptions(NetworkOptions):
    """The `model` keys of every ranking network."""

    dim: Dim = 16
    layers: Layers = [128, 64]
    linear: bool = True
    """Whether a linear model is fitted beside the network, and mixed with it."""
    history: int = Field(0, ge=0, le=256)
    """How many of the user's earlier events the network attends to."""


@dataclass(frozen=True)
class RankingFamily(NeuralFamily):
    """DCNv2, DLRM, DeepFM and plug-ins, which differ only in their networks."""

    options: RankingOptions

    name = "ranking"
    takes_new_items = True
    type_names = ("dcn", "dlrm", "deepfm")
    tasks = ("binary", "regression")
    Options = RankingOptions
    example_type = LabelledRows
    inherited_options = ("linear", "history")
    curvature_examples = 65536

    @classmethod
    def default_options(cls, spec: JobSpec) -> dict[str, Any]:
        defaults = {}
        if len(spec.labels) > _LABELS_IN_DEFAULT_DIM:  # each label's linear weight takes a column
            defaults["dim"] = RankingOptions().dim + len(spec.labels) // 4 * 4
        # Only a binary label tells which of the earlier items were liked.
        if spec.main_task == "binary" and _history_problem(spec) is None:
            defaults["history"] = _DEFAULT_HISTORY
        return defaults

    def check(self, spec: JobSpec) -> None:
        if spec.train.hard_negatives:
            raise InputError("applies only to retrieval.", "train.hard_negatives")
        problem = _history_problem(spec)
        if self.options.history and problem:
            raise InputError(problem, "model.history")

    def check_plugin(self) -> None:
        from recommender.models.neural.contract import NetworkCase, require_contract

        case = NetworkCase.of_ranking(self.plugin, self.shape)
        require_contract(self.type_name, self.plugin, case)

    @cached_property
    def slots(self) -> list[Slot]:
        return [*slots_of(self.schema.features), *self.history_slots]

    @property
    def history_length(self) -> int:
        return self.options.history

    @property
    def history_slot(self) -> Slot | None:
        if not self.options.history:
            return None
        (item,) = self.schema.by_name[str(self.schema.item)].slots
        return replace(item, name=history_name(self.schema.item))

    @cached_property
    def history_slots(self) -> list[Slot]:
        """The history's slots, one for each place in it, newest first."""
        slot = self.history_slot
        if slot is None:
            return []
        return [replace(slot, name=f"{slot.name}.{place}") for place in range(self.options.history)]

    @cached_property
    def shape(self) -> NetworkShape:
        features = self.schema.features
        slots = slots_of(features)
        item_columns = slice(0, 0)
        if self.history_slot:
            place = [slot.name for slot in slots].index(str(self.schema.item))
            start = sum(slot.dim for slot in slots[:place])
            item_columns = slice(start, start + self.history_slot.dim)
        return NetworkShape(
            self.options,
            targets=len(self.schema.targets),
            slot_dims=[slot.dim for slot in slots],
            number_columns=number_count(features),
            ramped=ramped_columns(features) if self.options.linear else [],
            item_columns=item_columns,
            has_positions=self.schema.position is not None,
        )

    @property
    def has_fixed_weights(self) -> bool:
        return self.options.linear

    def fixed_columns(self, slot: Slot) -> int:
        return linear_columns(slot.dim, len(self.schema.targets)) if self.options.linear else 0

    def solve_fixed_weights(self, inputs: FixedInputs, path: Path) -> None:
        from recommender.models.ranking.linear_part import fit_linear_part

        fit_linear_part(self.schema, inputs, path)

    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        scaled = _DEFAULTS.for_rows(rows, _AMPLE_ROWS)
        if len(self.schema.features) >= _MANY_FEATURES and rows < _FEW_ROWS:
            scaled = replace(scaled, lr_decay=_QUICK_DECAY)
        return replace(
            scaled,
            l2=scaled.l2 * (_LISTS_L2 if self.schema.list_column else 1),
            # Smaller batches are noisier, and Adam would follow the noise.
            dense_lr=scaled.dense_lr * (scaled.batch_size / _DEFAULTS.batch_size) ** 0.5,
            # The noise of the random initial rows adds up over the features.
            initial_scale=0.09 / max(3, len(self.schema.features)),
        )

    def activation_count(self, step: StepSize) -> int:
        from recommender.models.neural.peak_memory import peak_floats

        shape, rows = self.shape, step.examples
        pooled = sum(shape.dims)
        history = self.options.history * (shape.item_dim + HISTORY_HEADS)
        in_training = peak_floats(
            self.new_network, [(rows, pooled), (rows, 2 * shape.number_columns)]
        )
        in_training += rows * (_LOOKUP_COPIES * pooled + _HISTORY_COPIES * history)
        validated_rows = min(VALIDATION_BATCH, step.validation_rows) // step.workers
        widest = max([shape.width, *self.options.layers])
        return max(in_training, 3 * validated_rows * (widest + history))

    def new_network(self) -> nn.Module:
        from recommender.models.ranking.model import RankingModel
        from recommender.models.ranking.networks import NETWORKS

        return RankingModel(self.plugin or NETWORKS[self.type_name], self.shape)

    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        from recommender.models.ranking.model import RankingModel
        from recommender.models.ranking.objective import RankingObjective

        assert isinstance(network, RankingModel)
        return RankingObjective(self.schema, self.history_slots, worker, network)

    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        from recommender.models.ranking.curvature import add_curvature
        from recommender.models.ranking.serving import RankingScorer

        assert isinstance(examples, LabelledRows)
        if self.slots:
            add_curvature(
                sums, RankingScorer(weights, data, self.history_slot, self.history_length), examples
            )

    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        from recommender.models.ranking.retriever import RankingRetriever
        from recommender.models.ranking.serving import RankingScorer

        scorer = RankingScorer(weights, data, self.history_slot, self.history_length)
        retriever = RankingRetriever(scorer) if data.catalogue is not None else None
        length = self.options.history
        work = ServingWork(
            network_weights=weights.network_size + 3 * HISTORY_HEADS * length * self.shape.item_dim,
            widest_table=max(self.table_dims.values(), default=0),
            longest_pooled_history=length,
            scores_every_item=True,
        )
        return ServedComponent(scorer, retriever, work, history_length=length)

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        from recommender.models.ranking.retriever import RankingRetriever
        from recommender.models.ranking.serving import RankingScorer

        assert isinstance(served.scorer, RankingScorer)
        weights = served.scorer.weights.without_users(self.schema, update.forgotten)
        scorer = RankingScorer(weights, update.data, self.history_slot, self.history_length)
        retriever = served.retriever
        if isinstance(retriever, RankingRetriever):
            retriever = retriever.with_scorer(scorer, update.described)
        return replace(served, scorer=scorer, retriever=retriever)


def _history_problem(spec: JobSpec) -> str | None:
    """Return the reason why the job's model cannot read histories, or None if it can."""
    if not (spec.user and spec.item and spec.has_time_or_order):
        return "needs `user`, `item`, and `time` or `order`."
    for name in spec.all_features():
        if name.startswith(history_name(spec.item)):
            return f"reserves the name of the feature {quoted(name)}. Rename the column."
    return None

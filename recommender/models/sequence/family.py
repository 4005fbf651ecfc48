"""The sequence family: predicts a user's next item from their ordered history."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.config.section import Dim, Layers
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoder import slots_of
from recommender.log.histories import HistoryBlock
from recommender.models.neural.family import NetworkOptions, RetrievalExamples, StepSize
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.neural.vector_family import VectorFamily
from recommender.models.protocols import ServingWork
from recommender.models.sequence.examples import NEGATIVES, SequenceExamples, examples_of
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights
    from recommender.models.neural.vector_scorer import VectorScorer

_DEFAULTS = Hyperparameters(
    2048, lr=0.07, dense_lr=3e-3, lr_decay=1, dropout=0, l2=1, epsilon=0.01, rare_id_dropout=0.2
)
_AMPLE_ROWS = 2e5
_EVENTS_AN_ITEM = (10, 300)
_DROPOUTS = (0.4, 0.1)  # the dropout rates at those two numbers of events per item
_WIDE_DIM = 128
_WIDE_ROWS = 400_000
_WIDE_DROPOUT = 0.1  # extra dropout from `_WIDE_DIM` and `_WIDE_ROWS` upwards
_WIDE_EPOCHS = 12
_TOKEN_COPIES = 12  # of a token's vector outside the network: norms, dropout, and their gradients
_LOOKUP_COPIES = 4  # of the padded lookup and its gradient


class SequenceOptions(NetworkOptions):
    """The `model` keys of every sequence network."""

    dim: Dim = 64
    layers: Layers = []
    max_length: int = Field(50, ge=1, le=1024)
    """How many of a user's latest events it reads."""
    gaps: bool = False
    """Whether it reads the time between two events. On by default with `time`."""
    types: bool = False
    """Whether it reads each event's type. On by default with `event` or `data.events`."""


class TransformerOptions(SequenceOptions):
    """The `model` keys of sequence."""

    blocks: int = Field(2, ge=1, le=16)
    """The number of transformer blocks."""
    heads: int = Field(2, ge=1, le=32)
    """The number of attention heads. It must divide `dim`."""


@dataclass(frozen=True)
class SequenceFamily(VectorFamily):
    """A causal transformer or a plug-in, trained with a sampled softmax on every next item."""

    options: SequenceOptions

    name = "sequence"
    type_names = ("sequence",)
    Options = TransformerOptions
    inherited_options = ("dim", "heads", "gaps", "types")
    example_type = SequenceExamples
    curvature_examples = 4096

    @classmethod
    def default_options(cls, spec: JobSpec) -> dict[str, Any]:
        return {"gaps": spec.time is not None, "types": bool(spec.event or spec.data.events)}

    def check(self, spec: JobSpec) -> None:
        super().check(spec)
        if not self.schema.events.is_ordered:
            raise InputError(f"{self.type_name} needs the job's `time` or `order`.", "model.type")
        if isinstance(self.options, TransformerOptions) and self.options.dim % self.options.heads:
            raise InputError(f"must divide `model.dim`, {self.options.dim}.", "model.heads")
        if spec.train.hard_negatives:
            raise InputError("applies only to two_tower.", "train.hard_negatives")

    def check_plugin(self) -> None:
        from recommender.models.neural.contract import NetworkCase, require_contract
        from recommender.models.sequence.network import SequenceShape

        case = NetworkCase.of_sequence(self.plugin, SequenceShape.of(self.options))
        require_contract(self.type_name, self.plugin, case)

    @cached_property
    def slots(self) -> list[Slot]:
        return slots_of([*self.schema.context_features, *self.schema.item_features])

    def retrieval_examples(
        self, block: HistoryBlock, first_entry: int, seed: int
    ) -> RetrievalExamples:
        return examples_of(block, first_entry, seed, self.options.max_length)

    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        """Return the defaults. Fewer events per item overfit sooner, so they get more dropout."""
        events_an_item = math.log(max(1, rows / table_rows[self._item_table]))
        dropout = float(np.interp(events_an_item, np.log(_EVENTS_AN_ITEM), _DROPOUTS))
        defaults = replace(_DEFAULTS.for_rows(rows, _AMPLE_ROWS), dropout=dropout)
        if self.options.dim < _WIDE_DIM or rows < _WIDE_ROWS:
            return defaults
        # A wide network keeps improving long after its gain per epoch is below validation noise.
        return replace(defaults, dropout=dropout + _WIDE_DROPOUT, steady_epochs=_WIDE_EPOCHS)

    @property
    def _item_table(self) -> str:
        (slot,) = self.schema.by_name[str(self.schema.item)].slots
        return slot.table

    def activation_count(self, step: StepSize) -> int:
        from recommender.models.neural.peak_memory import peak_floats
        from recommender.models.sequence.network import new_sequence_network

        options = self.options
        width = self._input_width()
        length = options.max_length + 1
        items = step.table_rows[self._item_table]
        # A window may read far more events than it predicts, so assume that all windows are full.
        tokens = step.examples * length
        looked_up = step.examples + min(items, NEGATIVES + tokens)
        network = partial(new_sequence_network, self.plugin, options)
        return (
            peak_floats(network, [(step.examples, length, options.dim)])
            + tokens * (_TOKEN_COPIES * options.dim + min(items, NEGATIVES))
            + looked_up * (self._tower_activations() + _LOOKUP_COPIES * width)
        )

    def new_network(self) -> nn.Module:
        from recommender.models.sequence.network import SequenceModel

        return SequenceModel(self.schema, self.plugin, self.options)

    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        from recommender.models.sequence.objective import SequenceObjective

        return SequenceObjective(self.schema, worker, network)

    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        from recommender.models.sequence.curvature import add_curvature

        assert isinstance(examples, SequenceExamples)
        add_curvature(sums, weights, data, examples)

    def scorer(self, weights: ServedWeights, data: VersionData) -> VectorScorer:
        from recommender.models.sequence.serving import SequenceScorer

        return SequenceScorer(weights, data)

    def serving_work(self, weights: ServedWeights, data: VersionData) -> ServingWork:
        a_user = weights.network_size * self.options.max_length
        widest_table = max(self.table_dims.values())
        return ServingWork(weights.network_size, widest_table, multiplications_a_user=a_user)

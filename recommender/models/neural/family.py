"""The kind of family that has embedding tables and a network.

Such a family says what its examples, network and loss are. Sharding, fused optimizers,
checkpoints, warm starts, pruning and quantizing are then done for it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from pydantic import Field

from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.config.section import Dim, Dropout, Layers, Section
from recommender.data.rows import EncodedRows
from recommender.log.histories import HistoryBlock
from recommender.models.family import ModelFamily
from recommender.models.neural.fixed_weights import FixedInputs
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.models.protocols import ServedComponent
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from torch import nn

    from recommender.models.neural.curvature import CurvatureSums
    from recommender.models.neural.objective import Objective, WorkerContext
    from recommender.models.neural.serving import ServedWeights


def history_name(item: str | None) -> str:
    """Under which `explain` shows the user's history."""
    return f"{item}.history"


class NetworkOptions(Section):
    """The `model` keys of a family with a network. A subclass gives the shape's defaults."""

    dim: Dim
    layers: Layers
    dropout: Dropout | None = Field(None, exclude=True)
    """Not stored: it goes into the `Hyperparameters`."""


@dataclass(frozen=True)
class StepSize:
    """One worker's share of a step."""

    examples: int
    log_rows: int
    """More than `examples` where an example has several of the log's rows as its targets."""
    workers: int
    validation_rows: int
    """Of the whole job."""
    table_rows: dict[str, int]


@dataclass(frozen=True)
class RetrievalExamples:
    """What a block of histories gives a family to train on."""

    rows: EncodedRows
    shuffle_keys: np.ndarray
    """int64 [examples]: a hash, by which the examples of all blocks are then sorted."""


class NeuralFamily(ModelFamily[NetworkOptions]):
    """The methods are in the order of a job: prepare, plan, fit, export, serve."""

    example_type: ClassVar[type[EncodedRows]]
    """The typed batch that its training shards hold."""
    curvature_examples: ClassVar[int]
    """How many training examples export measures the curvature of the loss on."""

    @classmethod
    def default_dim(cls, options: NetworkOptions) -> int:
        return options.dim

    @property
    def history_slot(self) -> Slot | None:
        """The lookup that reads the user's items, if the model has one."""
        return None

    @property
    def has_fixed_weights(self) -> bool:
        """Whether it has `FixedWeights`. If so, it implements the next two methods."""
        return False

    def fixed_columns(self, slot: Slot) -> int:
        """How many of the last columns of the slot's table are fixed."""
        return 0

    def solve_fixed_weights(self, inputs: FixedInputs, path: Path) -> None:
        raise NotImplementedError

    def retrieval_examples(
        self, block: HistoryBlock, first_entry: int, seed: int
    ) -> RetrievalExamples:
        """Return the examples of a block that starts at `first_entry` of all histories.

        It is only for the retrieval task. With a label, the examples are the log's own rows.
        """
        raise NotImplementedError

    def hyperparameters(
        self, spec: JobSpec, rows: int, table_rows: Mapping[str, int]
    ) -> Hyperparameters:
        """`rows` counts a warm start's ancestors too: its optimizer state fits their batch size."""
        return self.default_hyperparameters(rows, table_rows).with_settings_of(spec)

    @abstractmethod
    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        """For a cold start under Adagrad, on this many training rows."""

    def parameter_count(self) -> int:
        from recommender.models.neural.peak_memory import parameter_count

        return parameter_count(self.new_network)

    @abstractmethod
    def activation_count(self, step: StepSize) -> int:
        """The floats that are alive at the peak of a step. Tests hold it to measured peaks."""

    def with_layers(self, layers: list[int]) -> Self:
        options = self.options.model_copy(update={"layers": layers})
        return type(self)(self.type_name, options, self.schema)

    @abstractmethod
    def new_network(self) -> nn.Module:
        """It takes pooled vectors and numbers, and knows nothing of tables or sharding."""

    @abstractmethod
    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        """Its batches, loss and validation, on one worker."""

    @abstractmethod
    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        """Add the Gauss-Newton terms of some `example_type` rows, whose bags hold keys.

        Every table must get some, and a family with item vectors must add to `sums.queries`.
        """

    @property
    def item_vector_dim(self) -> int | None:
        """Not None if it retrieves by inner product. Export then stores a vector for each item."""
        return None

    def item_vectors(
        self, weights: ServedWeights, data: VersionData, positions: np.ndarray
    ) -> np.ndarray:
        """float32 [positions, item_vector_dim]"""
        raise NotImplementedError

    @abstractmethod
    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        """Export calls this too, with the fp32 weights and with each compression that it tries."""

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        from recommender.models.neural.serving import ServedWeights

        return self.serve(ServedWeights.open(folder, self.new_network(), device), data)

"""The base of families that have embedding tables and a network.

Such a family defines its examples, network and loss. Shared code does the sharding, fused
optimizers, checkpoints, warm starts, pruning and quantizing.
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
    """Return the name under which `explain` shows the user's history."""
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
    """The log rows in the step. It exceeds `examples` if an example has several targets."""
    workers: int
    validation_rows: int
    """The number of validation rows in the whole job."""
    table_rows: dict[str, int]


@dataclass(frozen=True)
class RetrievalExamples:
    """The training examples made from one block of histories."""

    rows: EncodedRows
    shuffle_keys: np.ndarray
    """int64 [examples]: a hash, by which the examples of all blocks are then sorted."""


class NeuralFamily(ModelFamily[NetworkOptions]):
    """A family with a network. Methods are in job order: prepare, plan, fit, export, serve."""

    example_type: ClassVar[type[EncodedRows]]
    """The typed batch that its training shards hold."""
    curvature_examples: ClassVar[int]
    """The number of training examples on which export measures the curvature of the loss."""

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
        """Return how many trailing columns of the slot's table hold fixed weights."""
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
        """Return the family's defaults, overridden by the job's settings.

        `rows` includes the rows of a warm start's ancestors, because the inherited optimizer state
        suits their batch size.
        """
        return self.default_hyperparameters(rows, table_rows).with_settings_of(spec)

    @abstractmethod
    def default_hyperparameters(self, rows: int, table_rows: Mapping[str, int]) -> Hyperparameters:
        """Return the defaults for training from scratch with Adagrad on `rows` training rows."""

    def parameter_count(self) -> int:
        from recommender.models.neural.peak_memory import parameter_count

        return parameter_count(self.new_network)

    @abstractmethod
    def activation_count(self, step: StepSize) -> int:
        """Return the number of floats in memory at a step's peak. Tests check it by measurement."""

    def with_layers(self, layers: list[int]) -> Self:
        options = self.options.model_copy(update={"layers": layers})
        return type(self)(self.type_name, options, self.schema)

    @abstractmethod
    def new_network(self) -> nn.Module:
        """Build the network. It takes pooled vectors and numbers, and sees no tables or shards."""

    @abstractmethod
    def objective(self, worker: WorkerContext, network: nn.Module) -> Objective:
        """Return the object that provides the batches, loss and validation on one worker."""

    @abstractmethod
    def add_curvature(
        self, sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
    ) -> None:
        """Add the Gauss-Newton terms of some `example_type` rows, whose bags hold keys.

        Every table must get terms, and a family with item vectors must add to `sums.queries`.
        """

    @property
    def item_vector_dim(self) -> int | None:
        """The width of the item vectors that export stores for inner-product search, or None."""
        return None

    def item_vectors(
        self, weights: ServedWeights, data: VersionData, positions: np.ndarray
    ) -> np.ndarray:
        """Return the items' vectors, float32 [positions, item_vector_dim]."""
        raise NotImplementedError

    @abstractmethod
    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        """Build the served component from `weights`.

        Export calls this too, with the fp32 weights and with each compression that it tries.
        """

    def load(
        self, folder: Path, data: VersionData, device: str, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        from recommender.models.neural.serving import ServedWeights

        return self.serve(ServedWeights.open(folder, self.new_network(), device), data)

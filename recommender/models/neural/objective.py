"""The contract between a family's loss and the training loop in `training/fit`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Generic, Protocol

import numpy as np

from embeddings.bags import Bags
from embeddings.tables import Slot
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows, RowsType
from recommender.log.histories import Histories
from recommender.models.neural.batches import ItemRows
from recommender.models.neural.hyperparameters import Hyperparameters
from recommender.store.catalogue import Catalogue
from recommender.store.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

# Looks up and pools bags, keyed by slot name and padded to a size, without updating any table. It
# returns [size, sum of the slots' dims].
TableReader = Callable[[Mapping[str, Bags], int], "Tensor"]


@dataclass(frozen=True)
class WorkerRows(Generic[RowsType]):
    """One worker's share of a global batch. Its bags hold table rows, not keys."""

    rows: RowsType
    places: np.ndarray
    """[rows]: each row's index in the epoch. Random draws depend on it, never on the worker."""
    rarity: np.ndarray
    """[rows, slots]: 1 / the count of a slot's id, or 0 for a slot that holds lists."""
    padded_size: int
    """The size of the largest share, to which every worker pads its lookup."""

    def slice(self, start: int, stop: int) -> WorkerRows[RowsType]:
        rows = self.rows.slice(start, stop)
        return WorkerRows(rows, self.places[start:stop], self.rarity[start:stop], self.padded_size)


@dataclass(frozen=True)
class Batch:
    """What the loop needs for one step. A family subclasses it with what its loss needs."""

    bags: dict[str, Bags]
    size: int
    """The padded size of the lookup, which is the same on every worker."""
    decay: np.ndarray
    """[rows, slots]: the L2 coefficient of each looked-up vector."""


@dataclass(frozen=True)
class ValidationScores:
    """Validation rows, scored. Each array is [rows, targets]."""

    outputs: np.ndarray
    """The network's outputs: logits, or standardised labels."""
    linear_outputs: np.ndarray | None
    labels: np.ndarray
    users: np.ndarray
    """[rows]: equal for the rows of one user, and `MISSING_KEY` for a row without one."""
    live_outputs: np.ndarray | None = None
    """For a model with a history: `outputs`, if each row's earlier rows had been sent live."""
    lists: np.ndarray | None = None
    """[rows]: the key of each row's `list`."""
    position_bias: np.ndarray | None = None
    """The estimated effect of each row's position in its list. `outputs` exclude it."""

    @staticmethod
    def concat(answers: Answers) -> ValidationScores:
        shares = [each for each in answers if isinstance(each, ValidationScores)]

        def joined(name: str) -> Any:
            arrays = [getattr(each, name) for each in shares]
            if arrays[0] is None:
                return None
            return np.concatenate(arrays, dtype=np.float64 if "outputs" in name else None)

        return ValidationScores(*(joined(each.name) for each in fields(ValidationScores)))


@dataclass(frozen=True)
class ValidationRankings:
    """One worker's validation users, each with a ranking of the catalogue."""

    top: np.ndarray
    """[users, k] positions, padded with -1."""
    wanted: Bags
    """Each user's validation items."""
    item_count: int
    popular: np.ndarray
    """What `top` would be by the items' training counts alone."""


Answers = Sequence[ValidationScores | ValidationRankings]
"""Each worker's results for its share of the validation rows."""


class Objective(Protocol):
    """A family's training on one worker. All workers call each method at the same point."""

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        """Yield the batches of an epoch, without the first `skip`."""

    def loss(self, batch: Any, pooled: Tensor, epoch: int) -> Tensor:
        """Return this worker's part of the summed loss. `pooled` is the lookup of `batch.bags`."""

    def validate(self, read: TableReader) -> ValidationScores | ValidationRankings:
        """Return the model's scores or rankings for this worker's share of the validation rows."""


class WorkerContext(Protocol):
    """What an objective gets from its worker: prepared data, and worker-independent randomness."""

    spec: JobSpec
    hyperparameters: Hyperparameters
    vocabulary: Vocabulary
    workers: int
    steps_an_epoch: int
    train_rows: int
    weight_mean: float

    def training_rows(
        self,
        rows_type: type[RowsType],
        slots: Sequence[Slot],
        epoch: int,
        skip: int,
        prepare: Callable[[RowsType], RowsType] | None = None,
    ) -> Iterator[WorkerRows[RowsType]]:
        """Yield this worker's share of each batch of a shuffled epoch, with id dropout in `slots`.

        `prepare` transforms the rows first, about a shard at a time.
        """

    def validation_rows(
        self, rows_type: type[RowsType], batch_size: int
    ) -> Iterator[WorkerRows[RowsType]]: ...

    def drop_ids(
        self, rows: EncodedRows, slots: Sequence[Slot], names: np.ndarray, salt: int
    ) -> tuple[dict[str, Bags], np.ndarray]:
        """Return the bags with some ids replaced by the fallback row, and `WorkerRows.rarity`.

        Which ids are dropped depends only on the seed, `salt` and `names`, int64 [rows], which
        identify the rows.
        """

    def dropout(self, values: Tensor, places: np.ndarray, epoch: int) -> Tensor:
        """Apply dropout to [rows, width] values, whose `WorkerRows.places` are consecutive.

        Two calls with the same width, places and epoch get the same mask.
        """

    def token_dropout(
        self, names: np.ndarray, width: int, epoch: int, step: int
    ) -> Callable[[Tensor], Tensor]:
        """Return a dropout function for [tokens, width] values, with a new mask at each call.

        `names`, int64 [tokens], identify the tokens within a step.
        """

    def tensor(self, values: np.ndarray) -> Tensor:
        """Return the values as a tensor on the worker's device."""

    def histories(self) -> Histories:
        """Return the users' histories. The job must have a user and an item."""

    def catalogue(self) -> Catalogue:
        """Return the item catalogue. The job must have a user and an item."""

    def items(self) -> ItemRows:
        """Return the features of all items. The task must be retrieval."""

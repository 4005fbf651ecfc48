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

# Pools bags by slot name, padded to a size, and changes no table: [size, sum of the slots' dims].
TableReader = Callable[[Mapping[str, Bags], int], "Tensor"]


@dataclass(frozen=True)
class WorkerRows(Generic[RowsType]):
    """One worker's share of a global batch. Its bags hold table rows, not keys."""

    rows: RowsType
    places: np.ndarray
    """[rows]: each one's number in the epoch's order. Noise follows from it, never from a rank."""
    rarity: np.ndarray
    """[rows, slots]: one over the count of a slot's id, or 0 for a slot of lists."""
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
    """The same on every worker."""
    decay: np.ndarray
    """[rows, slots]: the L2 coefficient of each looked-up vector."""


@dataclass(frozen=True)
class ValidationScores:
    """Validation rows, scored. Each array is [rows, targets]."""

    outputs: np.ndarray
    """The network's: logits, or standardised labels."""
    linear_outputs: np.ndarray | None
    labels: np.ndarray
    users: np.ndarray
    """[rows]: equal for the rows of one user, and `MISSING_KEY` for a row without one."""
    live_outputs: np.ndarray | None = None
    """For a model with a history: `outputs`, if each row's earlier rows had been sent live."""
    lists: np.ndarray | None = None
    """[rows]: the key of each one's `list`."""
    position_bias: np.ndarray | None = None
    """What each row's place in its list has added to the label. `outputs` are without it."""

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
"""Each worker's, for its share of the validation rows."""


class Objective(Protocol):
    """A family's training on one worker. All workers call each method at the same point."""

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        """Those of an epoch, without the first `skip`."""

    def loss(self, batch: Any, pooled: Tensor, epoch: int) -> Tensor:
        """This worker's part of the summed loss. `pooled` is the lookup of the batch's bags."""

    def validate(self, read: TableReader) -> ValidationScores | ValidationRankings:
        """The model's answers for this worker's share of the validation rows."""


class WorkerContext(Protocol):
    """What a worker offers an objective: the prepared data, and noise that no rank affects."""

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
        """A shuffled epoch, with id dropout in `slots`. `prepare` gets a shard's worth at once."""

    def validation_rows(
        self, rows_type: type[RowsType], batch_size: int
    ) -> Iterator[WorkerRows[RowsType]]: ...

    def drop_ids(
        self, rows: EncodedRows, slots: Sequence[Slot], names: np.ndarray, salt: int
    ) -> tuple[dict[str, Bags], np.ndarray]:
        """The bags with some ids replaced by the fallback row, and their `WorkerRows.rarity`.

        The choice follows from `salt` and from `names`, int64 [rows], which tell the rows apart.
        """

    def dropout(self, values: Tensor, places: np.ndarray, epoch: int) -> Tensor:
        """Of [rows, width] values, for rows with these consecutive `WorkerRows.places`.

        Two calls with the same width, places and epoch get the same mask.
        """

    def token_dropout(
        self, names: np.ndarray, width: int, epoch: int, step: int
    ) -> Callable[[Tensor], Tensor]:
        """Dropout for [tokens, width] values, with a new mask at each call.

        `names`, int64 [tokens], tell the tokens of a step apart.
        """

    def tensor(self, values: np.ndarray) -> Tensor:
        """On the worker's device."""

    def histories(self) -> Histories:
        """For a job with a user and an item, as is the next one."""

    def catalogue(self) -> Catalogue:
        """Its positions name the items."""

    def items(self) -> ItemRows:
        """For the retrieval task."""

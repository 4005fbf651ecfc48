"""What the training loop needs of a task, and what the two tasks share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from embeddings.bags import Bags
from embeddings.tables import Slot
from embeddings.train.sharded import ShardedTables
from recommender.data.rows import EncodedRows
from recommender.store import layout
from training.evaluate.metrics import Evaluation
from training.fit.dropout import drop_ids, dropout_mask
from training.fit.run import TrainingRun
from training.fit.stream import PLACE, Stream
from training.prepare.prepared import KEPT, Prepared
from training.prepare.vocabulary import Vocabulary
from training.settings import Recipe

Part = TypeVar("Part")


@dataclass(frozen=True)
class Batch:
    bags: dict[str, Bags]
    size: int
    """The same on every worker."""
    decay: np.ndarray
    """[rows, slots]: the L2 coefficient of each looked-up vector."""
    rows: EncodedRows


class Objective(Protocol):
    def batches(self, epoch: int, skip: int) -> Iterator[Batch]: ...

    def loss(self, batch: Batch, pooled: Tensor, epoch: int) -> Tensor:
        """This worker's part of the sum over the global batch."""

    def validate(self, tables: ShardedTables) -> Evaluation | None:
        """Over all validation rows, on every worker."""


class Setting:
    """One worker's view of a run."""

    def __init__(self, run: TrainingRun, device: torch.device) -> None:
        self.run, self.device, self.seed = run, device, run.spec.train.seed
        self.rank, self.workers = dist.get_rank(), dist.get_world_size()
        self.prepared = Prepared.read(run.prepared)
        self.schema = self.prepared.model
        self.recipe = Recipe.of(run.spec, self.prepared.rows_ever)
        self.vocabulary = Vocabulary(run.prepared / KEPT / layout.VOCABULARY)
        self.train = self.stream("train", self.prepared.examples_a_batch)
        self.network: nn.Module

    def stream(self, part: str, batch: int) -> Stream:
        sizes = self.prepared.shards[part]
        return Stream(self.run.prepared / part, sizes, batch, self.rank, self.workers)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def with_id_dropout(
        self, rows: EncodedRows, slots: list[Slot], names: np.ndarray, salt: int
    ) -> tuple[dict[str, Bags], np.ndarray]:
        """The bags, and for each single id one over its count, or else 0: [rows, slots].

        A pull of l2 / count at each lookup adds up to weight decay on the whole table over an
        epoch, and touches only a batch's rows. FBGEMM's own decay does nothing on CPU.
        """
        bags, rarity = {}, np.zeros((rows.size, len(slots)), np.float32)
        for number, slot in enumerate(slots):
            own = rows.bags[slot.name]
            counts = self.vocabulary.counts(slot.table)[own.ids]
            own_salt = (self.seed * 1_000_003 + salt) * 1009 + number
            bags[slot.name] = own = drop_ids(own, counts, names, own_salt)
            if own.offsets is None:
                rarity[:, number] = 1 / np.maximum(counts, 1, dtype=np.float32)
        return bags, rarity

    def with_dropout(self, values: Tensor, rows: EncodedRows, epoch: int) -> Tensor:
        if not (self.recipe.dropout and rows.size):
            return values
        first = int(rows[PLACE][0])
        mask = dropout_mask(
            [self.seed, epoch], first, rows.size, values.shape[1], self.recipe.dropout
        )
        return values * mask.to(self.device)

    def gathered(self, own: Part) -> list[Part]:
        parts = [own] * self.workers
        if self.workers > 1:
            dist.all_gather_object(parts, own)
        return parts

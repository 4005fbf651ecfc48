"""One worker's view of a run: the `WorkerContext` that a family's objective is given."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embeddings.bags import Bags
from embeddings.tables import Slot
from recommender.data.rows import EncodedRows, RowsType
from recommender.log.histories import Histories
from recommender.models.neural.batches import ItemRows
from recommender.models.neural.objective import WorkerRows
from recommender.store.catalogue import Catalogue
from recommender.store.vocabulary import Vocabulary
from training.fit.dropout import RowDropout, TokenDropout, drop_ids
from training.fit.run import TrainingRun
from training.fit.stream import ShardStream

Value = TypeVar("Value")
_VALIDATED_ROWS = 1_000_000  # rows validated per epoch. The final report uses all rows.


class Worker:
    """One rank of an initialised process group. `WorkerContext` documents its methods."""

    def __init__(self, run: TrainingRun, device: torch.device) -> None:
        self.run = run
        self.spec = run.spec
        self.device = device
        self.rank = dist.get_rank()
        self.workers = dist.get_world_size()
        self.is_leader = self.rank == 0

        self.prepared = run.folder.prepared
        summary = self.prepared.summary
        self.family = self.prepared.neural_family
        self.hyperparameters = self.prepared.hyperparameters(run.spec)
        self.vocabulary = Vocabulary(self.prepared.vocabulary_file)
        self.train_rows = summary.rows.train
        self.weight_mean = summary.weight_mean
        self._training_stream = self._stream("train", summary.examples_a_batch)
        self.steps_an_epoch = self._training_stream.steps

    def training_rows(
        self,
        rows_type: type[RowsType],
        slots: Sequence[Slot],
        epoch: int,
        skip: int,
        prepare: Callable[[RowsType], RowsType] | None = None,
    ) -> Iterator[WorkerRows[RowsType]]:
        def with_id_dropout(share: WorkerRows[RowsType]) -> WorkerRows[RowsType]:
            bags, rarity = self.drop_ids(share.rows, slots, share.places, epoch)
            rows = replace(share.rows, bags=bags)
            return replace(share, rows=prepare(rows) if prepare else rows, rarity=rarity)

        shuffle_seed = [self.spec.train.seed, epoch]
        return self._training_stream.batches(rows_type, shuffle_seed, skip, with_id_dropout)

    def validation_rows(
        self, rows_type: type[RowsType], batch_size: int
    ) -> Iterator[WorkerRows[RowsType]]:
        return self._stream("valid", batch_size).batches(rows_type)

    def _stream(self, part: str, batch_size: int) -> ShardStream:
        summary = self.prepared.summary
        paths = self.prepared.shard_files(part, summary)
        sizes = summary.shards[part]
        if part == "valid":  # the shards are shuffled, so the first ones are a fair sample
            sizes = sizes[: bisect_left(list(accumulate(sizes)), _VALIDATED_ROWS) + 1]
        return ShardStream(paths, sizes, batch_size, self.rank, self.workers)

    def drop_ids(
        self, rows: EncodedRows, slots: Sequence[Slot], names: np.ndarray, salt: int
    ) -> tuple[dict[str, Bags], np.ndarray]:
        bags = {}
        rarity = np.zeros((rows.size, len(slots)), np.float32)
        for number, slot in enumerate(slots):
            slot_bags = rows.bags[slot.name]
            counts = self.vocabulary.counts(slot.table)[slot_bags.ids]
            slot_salt = (self.spec.train.seed * 1_000_003 + salt) * 1009 + number
            rare = self.hyperparameters.rare_id_dropout
            bags[slot.name] = drop_ids(slot_bags, counts, names, slot_salt, rare)
            if slot_bags.offsets is None:
                rarity[:, number] = 1 / np.maximum(counts, 1, dtype=np.float32)
        return bags, rarity

    def dropout(self, values: Tensor, places: np.ndarray, epoch: int) -> Tensor:
        if not self.hyperparameters.dropout or not len(places):
            return values
        return self._row_dropout(values, int(places[0]), epoch)

    @cached_property
    def _row_dropout(self) -> RowDropout:
        return RowDropout(self.spec.train.seed, self.hyperparameters.dropout, self.device)

    def token_dropout(
        self, names: np.ndarray, width: int, epoch: int, step: int
    ) -> Callable[[Tensor], Tensor]:
        rate = self.hyperparameters.dropout
        if not rate:
            return lambda values: values
        return TokenDropout([self.spec.train.seed, epoch, step], names, width, rate, self.device)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def histories(self) -> Histories:
        return self.prepared.histories()

    def catalogue(self) -> Catalogue:
        return self.prepared.catalogue()

    def items(self) -> ItemRows:
        return ItemRows.load(self.prepared.items_file)

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        values = [value] * self.workers
        if self.workers > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: Value) -> Value:
        """Return the leader's value. Paths in it are rewritten to this rank's copy of the files."""
        if self.workers == 1:
            return value
        workspace = self.run.folder.workspace
        pickled = [workspace.dumps(value)]
        dist.broadcast_object_list(pickled)
        return cast(Value, workspace.loads(pickled[0]))

    def at_leader(self, value: Value) -> list[Value]:
        """Return every rank's value on the leader, and an empty list on the others."""
        values = [value] * self.workers if self.is_leader else []
        if self.workers > 1:
            dist.gather_object(value, values or None)
        return values

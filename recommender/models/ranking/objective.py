"""The ranking family's loss: log loss for a binary label, and squared error for a number."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recommender.data.rows import LabelledRows
from recommender.features.encoder import slots_of
from recommender.features.encoding import NumberScaler
from recommender.features.schema import Schema
from recommender.models.neural.objective import Batch, TableReader, ValidationScores, WorkerContext
from recommender.models.neural.serving import to_scores
from recommender.models.ranking.family import VALIDATION_BATCH


@dataclass(frozen=True)
class RankingBatch(Batch):
    """A step's labelled rows. Their numbers are already scaled for the network."""

    rows: LabelledRows
    places: np.ndarray


class RankingObjective:
    """The `Objective` of the binary and regression tasks."""

    def __init__(self, schema: Schema, worker: WorkerContext, network: nn.Module) -> None:
        self._schema = schema
        self._worker = worker
        self._network = network
        self._scaler = NumberScaler(schema.features)

    def batches(self, epoch: int, skip: int) -> Iterator[RankingBatch]:
        slots = slots_of(self._schema.features)
        for share in self._worker.training_rows(LabelledRows, slots, epoch, skip, self._scaled):
            decay = share.rarity * self._worker.hyperparameters.l2
            yield RankingBatch(share.rows.bags, share.padded_size, decay, share.rows, share.places)

    def _scaled(self, rows: LabelledRows) -> LabelledRows:
        return replace(rows, numbers=self._scaler(rows.numbers))

    def loss(self, batch: RankingBatch, pooled: Tensor, epoch: int) -> Tensor:
        worker = self._worker
        rows = batch.rows
        if rows.size < batch.size:
            pooled = pooled[: rows.size]
        pooled = worker.dropout(pooled, batch.places, epoch)
        outputs = self._network(pooled, worker.tensor(rows.numbers))
        losses = self._row_losses(outputs, worker.tensor(rows.label))
        if rows.weight is not None:
            losses = losses * (worker.tensor(rows.weight) / worker.weight_mean)
        return losses.sum()

    def _row_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._schema.task == "binary":
            return binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        standardised = (labels - self._schema.label_mean) / self._schema.label_deviation
        # At about the curvature of log loss, one set of rates and penalties fits both.
        return (outputs - standardised) ** 2 / 4

    @torch.no_grad()
    def validate(self, read: TableReader) -> ValidationScores:
        scores = []
        labels = []
        for share in self._worker.validation_rows(LabelledRows, VALIDATION_BATCH):
            rows = self._scaled(share.rows)
            pooled = read(rows.bags, share.padded_size)[: rows.size]
            outputs = self._network(pooled, self._worker.tensor(rows.numbers))
            scores.append(to_scores(self._schema, outputs))
            labels.append(rows.label)
        return ValidationScores(np.concatenate(scores), np.concatenate(labels))

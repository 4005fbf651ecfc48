"""The ranking family's loss: log loss for a binary label, and squared error for a number."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, KeyIndex, mix
from embeddings.tables import Slot
from recommender.data.rows import LabelledRows
from recommender.features.encoder import slots_of
from recommender.features.encoding import NumberScaler
from recommender.features.schema import Schema
from recommender.log.histories import SplitPart
from recommender.log.recent_events import recent_entries, stored_events
from recommender.models.neural.objective import (
    Batch,
    TableReader,
    ValidationScores,
    WorkerContext,
    WorkerRows,
)
from recommender.models.ranking.model import RankingModel
from recommender.models.ranking.shape import VALIDATION_BATCH

_LONGEST_LAG = 0.2  # as a share of the time that the log covers
_SAMPLED_TIMES = 1 << 16


@dataclass(frozen=True)
class StepHistories:
    """The earlier events of a step's rows. See `HistoryAttention` for the shapes."""

    bags: dict[str, Bags]
    """A slot for each place in the history, so that the fused tables look them up unpooled."""
    signals: np.ndarray
    is_same: np.ndarray


@dataclass(frozen=True)
class RankingBatch(Batch):
    """A step's labelled rows. Their numbers are already scaled for the network."""

    rows: LabelledRows
    places: np.ndarray
    histories: StepHistories | None


class HistoryReader:
    """Finds the events of each row's user before that row, in the job's histories.

    One version must serve both a site that sends every event immediately and one that sends none.
    So half of the training rows see all earlier events, and the others see an older snapshot.
    """

    def __init__(self, schema: Schema, history_slots: list[Slot], worker: WorkerContext) -> None:
        self._slots = history_slots
        self._has_clock = schema.events.has_clock
        self._histories = worker.histories()
        self._item_keys = worker.catalogue().keys
        table_keys = worker.vocabulary.keys(self._slots[0].table)
        self._table_rows = KeyIndex(table_keys).find(self._item_keys).clip(0).astype(np.int32)
        self._marks_stored = schema.events.marks_stored_events
        assert self._histories.times is not None
        times = self._histories.times[:: 1 + len(self._histories.times) // _SAMPLED_TIMES]
        span = np.ptp(np.quantile(times, [0.01, 0.99])) if len(times) else 0.0
        self._longest_lag = _LONGEST_LAG * span

    def __call__(
        self, rows: LabelledRows, last: SplitPart, noise: np.ndarray | None = None
    ) -> StepHistories:
        """Return each row's earlier events, from the split parts up to `last`.

        Validation events stand in for live events. In training, `noise`, uint64 [rows], decides how
        stale each row's history is.
        """
        assert rows.user is not None and rows.item is not None and rows.time is not None
        histories = self._histories
        length = len(self._slots)
        before = rows.time
        skipped = np.zeros(rows.size, np.int64)
        live_events = np.full(rows.size, length if last == SplitPart.VALID else 0)
        if noise is not None:
            is_stale = noise % 2 == 1
            lag = (noise >> 11) / 2**53
            if self._has_clock:
                before = before - is_stale * lag * self._longest_lag
            else:  # the snapshot is some events old
                skipped = (is_stale * lag * length).astype(np.int64)
                live_events = ~is_stale * (1 + (lag * length).astype(np.int64))
        users = histories.find(rows.user)
        entries = recent_entries(histories, users, before, length, last, skipped)
        events = stored_events(histories, self._item_keys, entries)
        events.is_stored[np.arange(length) < live_events[:, None]] = False
        ages = events.nominal_ages if self._marks_stored else None
        table_rows = np.zeros(entries.shape, np.int32)
        table_rows[entries >= 0] = self._table_rows[histories.items[entries[entries >= 0]]]
        by_place = zip(self._slots, table_rows.T.copy(), strict=True)
        return StepHistories(
            {slot.name: Bags(ids) for slot, ids in by_place},
            events.signals(rows.time[:, None] - events.times if self._has_clock else ages),
            (events.items == rows.item[:, None]).astype(np.float32),
        )


class RankingObjective:
    """The `Objective` of the binary and regression tasks. The targets' losses add up."""

    def __init__(
        self,
        schema: Schema,
        history_slots: list[Slot],
        worker: WorkerContext,
        network: RankingModel,
    ) -> None:
        self._targets = schema.targets
        self._user = schema.user
        self._slots = slots_of(schema.features)
        self._history_slots = history_slots
        self._feature_width = sum(slot.dim for slot in self._slots)
        self._worker = worker
        self._network = network
        self._scaler = NumberScaler(schema.features)
        self._read_histories = (
            HistoryReader(schema, history_slots, worker) if history_slots else None
        )

    def batches(self, epoch: int, skip: int) -> Iterator[RankingBatch]:
        worker = self._worker
        for share in worker.training_rows(LabelledRows, self._slots, epoch, skip, self._scaled):
            rows = share.rows
            bags, histories = self._lookups(rows, SplitPart.PAST, mix(share.places, epoch))
            decay = share.rarity * worker.hyperparameters.l2
            if histories:
                decay = np.pad(decay, ((0, 0), (0, len(self._history_slots))))
            yield RankingBatch(bags, share.padded_size, decay, rows, share.places, histories)

    def _scaled(self, rows: LabelledRows) -> LabelledRows:
        return replace(rows, numbers=self._scaler(rows.numbers))

    def _lookups(
        self, rows: LabelledRows, last: SplitPart, noise: np.ndarray | None = None
    ) -> tuple[dict[str, Bags], StepHistories | None]:
        if self._read_histories is None:
            return rows.bags, None
        histories = self._read_histories(rows, last, noise)
        return rows.bags | histories.bags, histories

    def _with_history(self, looked_up: Tensor, histories: StepHistories | None) -> Tensor:
        if histories is None:
            return looked_up
        length = len(self._history_slots)
        dim = self._history_slots[0].dim
        pooled, items = looked_up.split([self._feature_width, length * dim], 1)
        return self._network.with_history(
            pooled,
            items.reshape(len(items), length, dim),
            self._worker.tensor(histories.signals),
            self._worker.tensor(histories.is_same),
        )

    def loss(self, batch: RankingBatch, pooled: Tensor, epoch: int) -> Tensor:
        worker = self._worker
        rows = batch.rows
        if rows.size < batch.size:
            pooled = pooled[: rows.size]
        pooled = worker.dropout(self._with_history(pooled, batch.histories), batch.places, epoch)
        outputs = self._network(pooled, worker.tensor(rows.numbers))

        if rows.position is not None:
            outputs = outputs + self._network.position_bias(worker.tensor(rows.position))
        losses = []
        for number, target in enumerate(self._targets):
            labels = target.standardised(rows.label[:, number])
            weights = (~np.isnan(labels)).astype(np.float32)
            if rows.weight is not None:
                weights *= rows.weight / worker.weight_mean
            wanted = worker.tensor(np.nan_to_num(labels))
            row_losses = _row_losses(target.task, outputs[:, number], wanted)
            losses.append(row_losses @ worker.tensor(weights))
        return sum(losses[1:], losses[0])

    @torch.no_grad()
    def validate(self, read: TableReader) -> ValidationScores:
        """Score this worker's share of the validation rows.

        The best epoch is chosen by the scores without live events, so that the model does not
        depend on them.
        """
        shares = self._worker.validation_rows(LabelledRows, VALIDATION_BATCH)
        return ValidationScores.concat([self._validate(read, share) for share in shares])

    def _validate(self, read: TableReader, share: WorkerRows[LabelledRows]) -> ValidationScores:
        rows, network = self._scaled(share.rows), self._network
        numbers = self._worker.tensor(rows.numbers)

        def pooled_up_to(last: SplitPart) -> Tensor:
            bags, histories = self._lookups(rows, last)
            return self._with_history(read(bags, share.padded_size)[: rows.size], histories)

        pooled = pooled_up_to(SplitPart.PAST)
        linear = network.linear_outputs(pooled, numbers)
        live = network(pooled_up_to(SplitPart.VALID), numbers) if self._history_slots else None
        bias = None
        if rows.position is not None:
            bias = network.position_bias(self._worker.tensor(rows.position))
        # Identify a user by their table row. Each row that reads the fallback row counts as a
        # separate user.
        table_rows = rows.bags[self._user].ids if self._user else np.zeros(rows.size, np.int64)
        return ValidationScores(
            network(pooled, numbers).cpu().numpy(),
            _as_array(linear),
            rows.label,
            np.where(table_rows > 0, table_rows, MISSING_KEY),
            _as_array(live),
            rows.lists,
            _as_array(bias),
        )


def _as_array(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else values.cpu().numpy()


def _row_losses(task: str, outputs: Tensor, wanted: Tensor) -> Tensor:
    if task == "binary":
        return binary_cross_entropy_with_logits(outputs, wanted, reduction="none")
    # Dividing by 4 gives about the curvature of log loss, so the same rates and penalties suit
    # both.
    return (outputs - wanted) ** 2 / 4

"""Training the sequence model: a sampled softmax at every position, with shared negatives.

A step has U windows, with T events in all. It looks up each of C items once: the N negatives first,
and then the windows' other items. See `LookupLayout`.

    states [T, dim] @ items [N, dim].T  ->  logits [T, N]  ->  a loss for each target
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from embeddings.bags import Bags
from embeddings.keys import distinct, is_among, mix
from recommender.features.schema import Schema
from recommender.log.histories import Events
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.objective import (
    Batch,
    TableReader,
    WorkerContext,
    WorkerRows,
)
from recommender.models.neural.onednn import padded, product, weight_gradient
from recommender.models.neural.vector_objective import VectorObjective
from recommender.models.sequence.examples import NEGATIVES, SequenceExamples, Windows, draw_windows
from recommender.models.sequence.marks import marks_of_entries, marks_of_events
from recommender.models.sequence.network import SequenceModel

_MASKED = -1e9
# One window in 8 has its gaps and types hidden, to train for a request's `history`, which has none.
_UNMARKED_WINDOWS = 8


class _LogSumExp(torch.autograd.Function):
    """A log-sum-exp that allocates the [queries, negatives] matrix once, and works in place.

    That matrix is most of a step's work.
    """

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        negatives: Tensor,
        bias: Tensor,
        rows: Tensor,
        columns: Tensor,
    ) -> Tensor:
        logits = product(queries, negatives, bias)
        logits.index_put_((rows, columns), logits.new_tensor(_MASKED))
        highest = logits.amax(1, keepdim=True)
        # The floor keeps the exponentials from becoming denormal, which is very slow.
        odds = logits.sub_(highest).clamp_(min=-50).exp_()
        totals = odds.sum(1, keepdim=True)
        context.save_for_backward(queries, negatives, odds, totals)
        return (totals.log() + highest).squeeze(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, negatives, odds, totals = context.saved_tensors
        scale = gradients[0][:, None] / totals
        of_negatives = weight_gradient(odds, queries * scale)
        return product(odds, negatives.T) * scale, of_negatives, None, None, None


def log_sum_exp(
    queries: Tensor, negatives: Tensor, log_q: Tensor, masked: tuple[Tensor, Tensor]
) -> Tensor:
    """Return [queries]: the log of the sum over the negatives of exp(query . negative) / q.

    q is a negative's probability of being drawn, so this is the logQ correction. `masked` has the
    (query, negative) index pairs to leave out.
    """
    # Padding makes the products' shapes recur, so that oneDNN can reuse its kernels.
    rows, columns = padded(queries), padded(negatives)
    bias = nn.functional.pad(-log_q, (0, len(columns) - len(negatives)), value=_MASKED)
    result: Tensor = _LogSumExp.apply(rows, columns, bias, *masked)
    return result[: len(queries)]


@dataclass(frozen=True)
class SequenceBatch(Batch):
    """One step. A column is an item's place among the C that are looked up."""

    step: int
    user_numbers: np.ndarray
    item_numbers: np.ndarray
    """[U, ...] and [C, ...], scaled for the towers."""
    log_q: np.ndarray
    """[N]: the log of each negative's probability of being drawn."""
    inputs: Bags
    """The item columns of each non-empty window, without its last event."""
    marks: np.ndarray
    """[inputs.ids]"""
    example_of_token: np.ndarray
    target_columns: np.ndarray
    target_weights: np.ndarray
    token_names: np.ndarray
    """The four arrays above are [T]. A token's name is an id that is unique within the epoch."""
    masked: tuple[np.ndarray, np.ndarray]
    """The (token, column) pairs that must not be used as negatives."""


class SequenceObjective(VectorObjective):
    """The `Objective` of the sequence model."""

    example_type = SequenceExamples
    negatives_a_step = NEGATIVES

    def __init__(self, schema: Schema, worker: WorkerContext, network: nn.Module) -> None:
        super().__init__(schema, worker)
        assert isinstance(network, SequenceModel)
        self._network = network

    def _batch(self, share: WorkerRows[SequenceExamples], epoch: int, step: int) -> SequenceBatch:
        worker = self._worker
        max_length = self._network.max_length
        hashes = mix(share.places, worker.spec.train.seed * 1_000_003 + epoch)
        windows = draw_windows(share.rows, self._histories, hashes, max_length)
        events = self._histories.items_of(windows.entries)
        assert events.offsets is not None
        example_of_token = events.owners
        step_in_window = np.arange(len(events.ids)) - events.offsets[example_of_token]

        negatives, chances = self._negatives.draw(epoch, step)
        others = distinct(events.ids)
        positions = np.append(negatives, others[~is_among(others, negatives)])
        by_position = np.argsort(positions)
        columns = by_position[positions.searchsorted(events.ids, sorter=by_position)]
        # Id dropout is seeded by an item's position, so that all workers drop the same items.
        items = self._items.take(positions)
        item_bags, item_rarity = worker.drop_ids(
            items, self._layout.item_slots, positions, epoch << 32 | step
        )

        inputs = events.with_ids(columns).where(windows.inputs)
        marks = marks_of_entries(self._histories, windows.entries)
        marks[(mix(hashes, 1) % np.uint64(_UNMARKED_WINDOWS) == 0)[example_of_token]] = 0
        most_items = min(self._items.size, NEGATIVES + share.padded_size * (max_length + 1))
        if worker.workers == 1:  # a single worker needs no padding to a common size
            most_items = len(positions)
        targets_by_example = np.bincount(example_of_token, windows.is_target, share.rows.size)
        targets_by_column = np.bincount(columns, windows.is_target, len(positions))
        # Over an epoch, each id's coefficients add up to about `l2`.
        decay = self._layout.decay(
            share.rarity * targets_by_example[:, None], item_rarity * targets_by_column[:, None]
        )
        return SequenceBatch(
            bags=self._layout.bags(share.rows, item_bags),
            size=share.padded_size + most_items,
            decay=decay * np.float32(worker.hyperparameters.l2),
            step=step,
            user_numbers=self._layout.scale_user_numbers(share.rows.numbers),
            item_numbers=self._layout.scale_item_numbers(items.numbers),
            log_q=np.log(chances).astype(np.float32),
            inputs=inputs.take(np.flatnonzero(events.lengths)),
            marks=marks[windows.inputs],
            example_of_token=example_of_token,
            target_columns=columns,
            target_weights=self._target_weights(windows),
            token_names=share.places[example_of_token] * (max_length + 1) + step_in_window,
            masked=self._masked(columns, step_in_window, events, len(negatives)),
        )

    def _target_weights(self, windows: Windows) -> np.ndarray:
        weights = windows.is_target.astype(np.float32)
        if self._histories.weights is not None:
            weights *= self._histories.weights[windows.entries.ids] / self._worker.weight_mean
        return weights

    def _masked(
        self, columns: np.ndarray, step_in_window: np.ndarray, events: Bags, negatives: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (token, column) pairs that must not be used as negatives.

        An item is masked at the token whose target it is. Without `repeats`, it is also masked at
        all later tokens of the window.
        """
        tokens = np.flatnonzero(columns < negatives)
        if self._schema.events.repeats:
            return tokens, columns[tokens]
        left_in_window = events.lengths[events.owners] - step_in_window
        later_tokens = Bags.ranges(tokens, left_in_window[tokens])
        return later_tokens.ids, columns[tokens][later_tokens.owners]

    def loss(self, batch: SequenceBatch, pooled: Tensor, epoch: int) -> Tensor:
        tensor = self._worker.tensor
        network = self._network
        user_count = len(batch.user_numbers)
        width = network.context_width
        contexts = network.contexts(pooled[:user_count, :width], tensor(batch.user_numbers))
        item_rows = pooled[user_count : user_count + len(batch.item_numbers), width:]
        items = network.item(item_rows, tensor(batch.item_numbers))

        dropout = self._worker.token_dropout(batch.token_names, network.dim, epoch, batch.step)
        queries = network.states(items, batch.inputs, batch.marks, dropout)
        queries = queries + contexts.index_select(0, tensor(batch.example_of_token))
        targets = items.index_select(0, tensor(batch.target_columns))
        masked_tokens, masked_columns = batch.masked
        negatives = log_sum_exp(
            queries,
            items[: len(batch.log_q)],
            tensor(batch.log_q),
            masked=(tensor(masked_tokens), tensor(masked_columns)),
        )
        # -log(e^t / (e^t + sum of e^n)) = softplus(logsumexp(n) - t)
        return softplus(negatives - (queries * targets).sum(1)) @ tensor(batch.target_weights)

    def _encode_users(
        self, read: TableReader, rows: ValidationUsers, history: Events, size: int
    ) -> Tensor:
        network = self._network
        history = history.last(network.max_length)
        positions, columns = np.unique(history.items.ids, return_inverse=True)
        items = self._items.take(positions)
        most_items = min(self._items.size, size * network.max_length)
        pooled = read(self._layout.bags(rows, items.bags), size + most_items)
        vectors = self._item_vectors(pooled[rows.size : rows.size + items.size], items)
        numbers = self._worker.tensor(self._layout.scale_user_numbers(rows.numbers))
        contexts = network.contexts(pooled[: rows.size, : network.context_width], numbers)
        return contexts + network.last_states(
            vectors, history.items.with_ids(columns), marks_of_events(history)
        )

    def _encode_items(self, read: TableReader, items: ItemRows) -> Tensor:
        bags = self._layout.bags(self._layout.no_users, items.bags)
        return self._item_vectors(read(bags, items.size), items)

    def _item_vectors(self, pooled: Tensor, items: ItemRows) -> Tensor:
        numbers = self._worker.tensor(self._layout.scale_item_numbers(items.numbers))
        vectors: Tensor = self._network.item(pooled[:, self._network.context_width :], numbers)
        return vectors

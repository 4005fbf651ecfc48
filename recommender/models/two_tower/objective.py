"""Training the two towers: a sampled softmax with shared negatives and logQ correction.

A step has U examples, each of one user, who may recur. It has C candidate items: the negatives, and
the targets that are not among them. See `LookupLayout`: the history is one more slot of
the context.

    users [U, dim] @ items [C, dim].T  ->  logits [U, C]  ->  a loss for each of T targets

An item has three indexes here: its position in the catalogue, its row in the item table, and its
column among the step's candidates. An entry is an event's index in the stored histories.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.log.histories import Events, SplitPart
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.objective import (
    Batch,
    TableReader,
    WorkerContext,
    WorkerRows,
)
from recommender.models.neural.vector_objective import VectorObjective
from recommender.models.two_tower.network import TwoTower
from recommender.models.two_tower.retrieval_examples import MAX_TARGETS, TwoTowerExamples
from recommender.models.two_tower.sampling import NEGATIVES, mask_histories
from recommender.models.two_tower.slots import history_slot

# A target's weight is (history size / mean history size)^-0.25, because the metrics weigh all users
# equally.
_ACTIVITY_POWER = 0.25
# If there are context features, this share of the examples has its history hidden. The features
# alone must then predict the items, as they must for a cold-start user.
_HISTORY_DROPOUT = 0.15
_MASKED = -1e9


@dataclass(frozen=True)
class TwoTowerBatch(Batch):
    """One step. An index pair is an array of examples and an array of candidate columns."""

    places: np.ndarray
    """[U]: each example's index in the epoch."""
    user_numbers: np.ndarray
    item_numbers: np.ndarray
    """[U, ...] and [C, ...], scaled for the towers."""
    log_q: np.ndarray
    """[C]: the log of each negative's sampling probability. Infinity for an undrawn target."""
    known: tuple[np.ndarray, np.ndarray]
    """The candidates that each user has interacted with. They are not that user's negatives."""
    targets: tuple[np.ndarray, np.ndarray]
    target_weights: np.ndarray
    """[T]"""


class TwoTowerObjective(VectorObjective):
    """The `Objective` of the two-tower model."""

    example_type = TwoTowerExamples
    negatives_a_step = NEGATIVES

    def __init__(self, schema: Schema, worker: WorkerContext, network: nn.Module) -> None:
        super().__init__(schema, worker)
        assert isinstance(network, TwoTower)
        self._towers = network
        self._history_slot = history_slot(schema)
        self._table_row_of_item = self._items.bags[str(schema.item)].ids
        first_parts = self._histories.parts[self._histories.offsets[:-1]]
        trained_users = int((first_parts == SplitPart.TRAIN).sum())
        self._mean_history_size = worker.train_rows / trained_users

    def _batch(self, share: WorkerRows[TwoTowerExamples], epoch: int, step: int) -> TwoTowerBatch:
        examples = share.rows
        salt = self._worker.spec.train.seed * 1_000_003 + epoch
        masked = mask_histories(examples, share.places, salt)
        is_shown = masked.is_shown & self._histories.is_positive(masked.history.ids)
        if len(self._schema.context_features) > 1:  # more than the user's id
            keeps_history = mix(share.places, -salt - 1) / 2**64 >= _HISTORY_DROPOUT
            is_shown &= keeps_history[masked.history.owners]
        targets = masked.targets.with_ids(self._histories.items[masked.targets.ids])
        history = masked.history.with_ids(self._histories.items[masked.history.ids])

        negatives, chances = self._negatives.draw(epoch, step)
        candidates = negatives
        if len(negatives) < len(self._negatives.trained_items):
            candidates = np.union1d(negatives, targets.ids)
        column_of_item = np.full(self._items.size, -1, np.int32)
        column_of_item[candidates] = np.arange(len(candidates))
        log_q = np.full(len(candidates), np.inf, np.float32)
        log_q[column_of_item[negatives]] = np.log(chances)

        # Id dropout is seeded by an item's key, so that all workers drop the same items.
        items = self._items.take(candidates)
        table_keys = self._worker.vocabulary.keys(self._history_slot.table)
        item_keys = table_keys[self._table_row_of_item[candidates]]
        item_bags, item_rarity = self._worker.drop_ids(
            items, self._layout.item_slots, item_keys, epoch << 32 | step
        )

        target_users = targets.owners
        target_columns = column_of_item[targets.ids]
        history_columns = column_of_item[history.ids]
        # An item that was seen without a positive event stays a negative.
        is_candidate = (history_columns >= 0) & self._histories.is_positive(masked.history.ids)
        known_users = np.append(history.owners[is_candidate], target_users)
        known_columns = np.append(history_columns[is_candidate], target_columns)

        most_candidates = NEGATIVES + share.padded_size * MAX_TARGETS
        return TwoTowerBatch(
            bags=self._lookup_bags(examples, history.where(is_shown), item_bags),
            size=share.padded_size + min(len(self._negatives.trained_items), most_candidates),
            decay=self._decay(share, item_rarity, items.count, log_q),
            places=share.places,
            user_numbers=self._layout.scale_user_numbers(examples.numbers),
            item_numbers=self._layout.scale_item_numbers(items.numbers),
            log_q=log_q,
            known=(known_users, known_columns),
            targets=(target_users, target_columns),
            target_weights=self._target_weights(examples, masked.targets),
        )

    def _lookup_bags(
        self, users: EncodedRows, history: Bags, items: dict[str, Bags]
    ) -> dict[str, Bags]:
        """Return the bags of one lookup, by slot. `history` holds catalogue positions."""
        history = history.with_ids(self._table_row_of_item[history.ids])
        return self._layout.bags(users, items) | {self._history_slot.name: history.or_else(0)}

    def _decay(
        self,
        share: WorkerRows[TwoTowerExamples],
        item_rarity: np.ndarray,
        item_counts: np.ndarray,
        log_q: np.ndarray,
    ) -> np.ndarray:
        """Return the L2 coefficients, [U + C, slots]. They total about `l2` per id and epoch."""
        worker = self._worker
        l2 = worker.hyperparameters.l2
        # An example stands for as many rows of the log as it has targets.
        of_users = share.rarity * share.rows.targets[:, None].astype(np.float32) * l2
        of_history = np.zeros((share.rows.size, 1), np.float32)
        # Spread an item's count over the steps that draw it, and over all workers, since they draw
        # the same negatives.
        share_of_draws = np.exp(-log_q) / (worker.steps_an_epoch * worker.workers)
        item_rows = (item_counts * share_of_draws)[:, None]
        return self._layout.decay(np.hstack([of_users, of_history]), item_rarity * item_rows * l2)

    def _target_weights(self, examples: TwoTowerExamples, target_entries: Bags) -> np.ndarray:
        activity = examples.history_size / self._mean_history_size
        weights: np.ndarray = activity[target_entries.owners] ** -_ACTIVITY_POWER
        if self._histories.weights is not None:
            entry_weights = np.maximum(self._histories.weights[target_entries.ids], 0)
            weights *= entry_weights / self._worker.weight_mean
        return weights.astype(np.float32)

    def loss(self, batch: TwoTowerBatch, pooled: Tensor, epoch: int) -> Tensor:
        tensor = self._worker.tensor
        user_count = len(batch.places)
        users = self._user_vectors(pooled, batch.user_numbers)
        users = self._worker.dropout(users, batch.places, epoch)
        item_rows = pooled[user_count : user_count + len(batch.log_q), self._towers.user_width :]
        items = self._towers.item(item_rows, tensor(batch.item_numbers))

        known_users, known_columns = batch.known
        target_users, target_columns = batch.targets
        losses = sampled_softmax(
            users @ items.T,
            tensor(batch.log_q),
            known=(tensor(known_users), tensor(known_columns)),
            targets=(tensor(target_users), tensor(target_columns)),
            hardest=self._worker.spec.train.hard_negatives,
        )
        return losses @ tensor(batch.target_weights)

    def _user_vectors(self, pooled: Tensor, numbers: np.ndarray) -> Tensor:
        """Return the user vectors, [U, dim], from the first U rows of a lookup."""
        user_rows = pooled[: len(numbers), : self._towers.user_width]
        user_rows = self._towers.with_unit_history(user_rows)
        return self._towers.users(user_rows, self._worker.tensor(numbers))

    def _encode_users(
        self, read: TableReader, rows: ValidationUsers, history: Events, size: int
    ) -> Tensor:
        items = Bags(history.items.ids, history.items.offsets)
        pooled = read(self._lookup_bags(rows, items, self._items.slice(0, 0).bags), size)
        return self._user_vectors(pooled, self._layout.scale_user_numbers(rows.numbers))

    def _encode_items(self, read: TableReader, items: ItemRows) -> Tensor:
        pooled = read(self._lookup_bags(self._layout.no_users, Bags.of([]), items.bags), items.size)
        numbers = self._worker.tensor(self._layout.scale_item_numbers(items.numbers))
        vectors: Tensor = self._towers.item(pooled[:, self._towers.user_width :], numbers)
        return vectors


def sampled_softmax(
    logits: Tensor,
    log_q: Tensor,
    known: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    hardest: int | None = None,
) -> Tensor:
    """Return the cross-entropy of each target against its user's negatives, [targets].

    `logits` is [users, candidates]. `log_q`, [candidates], is the log of each one's probability of
    being drawn as a negative, or infinity if it was not drawn. Subtracting it is the logQ
    correction, without which popular items would be pushed down for being drawn often.

    `known` and `targets` are (user, candidate) index pairs. The `known` pairs are not used as
    negatives. With `hardest`, only that many top-scoring negatives per user enter the loss.
    """
    negatives = logits - log_q.clamp(max=-_MASKED)
    negatives.index_put_(known, logits.new_tensor(_MASKED))
    if hardest is not None and hardest < negatives.shape[1]:
        negatives = negatives.topk(hardest, dim=1).values
    target_users, _ = targets
    # -log(e^t / (e^t + sum of e^n)) = softplus(logsumexp(n) - t)
    return softplus(torch.logsumexp(negatives, 1)[target_users] - logits[targets])

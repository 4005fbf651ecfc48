"""Training code shared by the families that retrieve by inner product."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.serve.topk import BLOCK, exact_top_k
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.log.event_log import EventLog
from recommender.log.histories import Events, SplitPart
from recommender.log.questions import HeldOutPart, evaluated_users
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.lookup_layout import LookupLayout
from recommender.models.neural.negatives import NegativeSampler
from recommender.models.neural.objective import (
    Batch,
    TableReader,
    ValidationRankings,
    WorkerContext,
    WorkerRows,
)
from recommender.models.sources import PopularityOrder
from recommender.store.result import METRIC_CUTOFF

_USERS_AT_ONCE = 1024
_VALIDATED_USERS = 8192  # after each epoch. The final report evaluates more users.


class VectorObjective(ABC):
    """An `Objective` with sampled negatives, which validates by ranking the whole catalogue."""

    example_type: ClassVar[type[EncodedRows]]
    negatives_a_step: ClassVar[int]

    def __init__(self, schema: Schema, worker: WorkerContext) -> None:
        self._schema = schema
        self._worker = worker
        self._layout = LookupLayout(schema)
        self._histories = worker.histories()
        self._items = worker.items()
        seed = worker.spec.train.seed
        self._negatives = NegativeSampler(self._items.count, seed, self.negatives_a_step)

    @abstractmethod
    def _batch(self, share: WorkerRows[Any], epoch: int, step: int) -> Batch: ...

    @abstractmethod
    def _encode_users(
        self, read: TableReader, rows: ValidationUsers, history: Events, size: int
    ) -> Tensor:
        """Return the user vectors, [users, dim]. `size` is the largest share of any worker."""

    @abstractmethod
    def _encode_items(self, read: TableReader, items: ItemRows) -> Tensor: ...

    def batches(self, epoch: int, skip: int) -> Iterator[Batch]:
        slots = self._layout.context_slots
        shares = self._worker.training_rows(self.example_type, slots, epoch, skip)
        for step, share in enumerate(shares, skip):
            yield self._batch(share, epoch, step)

    @torch.no_grad()
    def validate(self, read: TableReader) -> ValidationRankings:
        """Rank every item for this worker's share of the validation users."""
        histories, items = self._histories, self._items
        held_out = HeldOutPart(histories, SplitPart.VALID, self._schema.events)
        log = EventLog(
            self._schema.events, histories, self._worker.catalogue(), last=SplitPart.PAST
        )
        counts_repeats = self._schema.events.counts_repeats
        most_users = min(_VALIDATED_USERS, evaluated_users(items.size))
        vectors, excluded, wanted = [], [], []
        shares = self._worker.validation_rows(ValidationUsers, _USERS_AT_ONCE)
        for share in islice(shares, math.ceil(most_users / _USERS_AT_ONCE)):
            rows = share.rows.slice(0, int((share.places < most_users).sum()))
            users = histories.find(rows.user)
            questions = held_out.questions(users)
            answers = questions.wanted if counts_repeats else questions.wanted_new
            asked = np.flatnonzero(answers.lengths)
            earlier = log.histories(rows.user)
            liked = log.followed_by(earlier.events, questions.shown)
            seen = earlier.seen.joined(questions.shown).take(asked)
            encoded = self._encode_users(read, rows, liked, share.padded_size)
            vectors.append(encoded.cpu().numpy()[asked])
            excluded.append(Bags.empty(len(asked)) if counts_repeats else seen)
            wanted.append(answers.take(asked))

        # Block by block, so that no worker holds the vectors of the whole catalogue.
        positions = np.flatnonzero(items.part <= SplitPart.VALID)
        blocks = (
            (block, self._encode_items(read, items.take(block)).cpu().numpy())
            for block in np.split(positions, range(BLOCK, len(positions), BLOCK))
        )
        seen = Bags.concat(excluded)
        top, _ = exact_top_k(np.concatenate(vectors), blocks, METRIC_CUTOFF, seen)
        popular = PopularityOrder(items.count).best_of_each(METRIC_CUTOFF, seen, None)
        return ValidationRankings(top, Bags.concat(wanted), len(positions), popular)

"""Serves a sequence model. Its tokens are the stored, quantized item vectors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from recommender.data.rows import EncodedRows, SharedBags
from recommender.log.histories import Events
from recommender.models.neural.family import history_name
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import ServedWeights
from recommender.models.neural.vector_scorer import VectorScorer
from recommender.models.protocols import GivenVector
from recommender.models.sequence.marks import marks_of_events
from recommender.models.sequence.network import SequenceModel
from recommender.store.version_data import VersionData

_HISTORIES_AT_ONCE = 256


class SequenceScorer(VectorScorer):
    """Runs the transformer once for each distinct history of a request."""

    def __init__(self, weights: ServedWeights, data: VersionData) -> None:
        assert isinstance(weights.network, SequenceModel)
        self.network = weights.network
        self._history_name = history_name(data.schema.item)
        pooler = FeaturePooler(weights.tables, data.schema.context_features)
        super().__init__(weights, data, pooler, self.network.item)

    def with_histories(
        self, context: EncodedRows, events: Events, user_of_row: np.ndarray | None = None
    ) -> EncodedRows:
        """Return the context with a history slot, whose ids are mark << 32 | item position.

        A mark encodes an event's time gap and type. See `marks.py`.
        """
        recent = events.last(self.network.max_length)
        tokens = Bags(marks_of_events(recent) << 32 | recent.items.ids, recent.items.offsets)
        return context.with_slot(self._history_name, SharedBags(tokens, user_of_row))

    def user_input(self, rows: EncodedRows, given: Sequence[GivenVector]) -> NetworkInput:
        """Return an input whose `pooled` has the context's slots, then the network's last state."""
        inputs = self.pooler(rows, given)
        histories = rows.bags[self._history_name]
        starts = range(0, max(1, len(histories)), _HISTORIES_AT_ONCE)
        states = torch.cat(
            [self._states(histories.slice(at, at + _HISTORIES_AT_ONCE)) for at in starts]
        )
        if self._history_name in rows.bag_of_row:
            states = states[torch.from_numpy(rows.bag_of_row[self._history_name]).to(states.device)]
        inputs.pooled = torch.cat([inputs.pooled, states.expand(rows.size, -1)], 1)
        return inputs

    def user_vectors(self, inputs: NetworkInput) -> Tensor:
        return self.network.users(inputs.pooled, inputs.numbers)

    def user_columns(self) -> dict[str, list[int]]:
        state = list(range(self.pooler.width, self.pooler.width + self.dim))
        return super().user_columns() | {self._history_name: state}

    def _states(self, histories: Bags) -> Tensor:
        assert self.weights.item_vectors is not None
        vectors = torch.from_numpy(self.weights.item_vectors.at(histories.ids & 0xFFFFFFFF))
        rows = histories.with_ids(np.arange(len(histories.ids)))
        return self.network.last_states(
            vectors.to(self.weights.tables.device), rows, histories.ids >> 32
        )

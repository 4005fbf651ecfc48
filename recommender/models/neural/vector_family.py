"""The base of neural families that retrieve by the inner product of user and item vectors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from embeddings.tensorfile import chunks
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.features.encoder import number_count
from recommender.models.neural.family import NeuralFamily, history_name
from recommender.models.protocols import LiveUpdate, ServedComponent, ServingWork
from recommender.store.version_data import VersionData

if TYPE_CHECKING:
    from recommender.models.neural.serving import ServedWeights
    from recommender.models.neural.vector_scorer import VectorScorer

_INPUT_COPIES = 12  # of a pooled value: lookup, dropout, projections, and their gradients


class VectorFamily(NeuralFamily):
    """Export stores a vector for each item, and serving searches those."""

    tasks = ("retrieval",)
    takes_new_items = True

    def check(self, spec: JobSpec) -> None:
        name = history_name(self.schema.item)
        if name in self.schema.by_name:
            message = "is the name of the user's history. Rename the column."
            raise InputError(message, f"features.{name}")

    def _tower_activations(self) -> int:
        """Return the towers' floats per row at the peak of the backward pass."""
        width, layers = self._input_width(), self.options.layers
        return _INPUT_COPIES * width + sum(layers) + 3 * max([width, *layers])

    def _input_width(self) -> int:
        """Return the total input width of both towers."""
        return sum(slot.dim for slot in self.slots) + 2 * number_count(self.schema.features)

    @abstractmethod
    def scorer(self, weights: ServedWeights, data: VersionData) -> VectorScorer: ...

    @abstractmethod
    def serving_work(self, weights: ServedWeights, data: VersionData) -> ServingWork: ...

    @property
    def item_vector_dim(self) -> int:
        return self.options.dim

    def item_vectors(
        self, weights: ServedWeights, data: VersionData, positions: np.ndarray
    ) -> np.ndarray:
        return self.scorer(weights, data).run_item_tower(positions)

    def serve(self, weights: ServedWeights, data: VersionData) -> ServedComponent:
        from recommender.models.neural.vector_retriever import VectorRetriever

        scorer = self.scorer(weights, data)
        retriever = VectorRetriever(scorer)
        return ServedComponent(scorer, retriever, self.serving_work(weights, data), retriever)

    def follow(
        self, served: ServedComponent, update: LiveUpdate, earlier: Mapping[str, ServedComponent]
    ) -> ServedComponent:
        """Return the component with new vectors for the items that were added or changed."""
        from embeddings.serve.patched import PatchedVectors
        from recommender.models.neural.vector_retriever import VectorRetriever

        assert isinstance(served.retriever, VectorRetriever)
        weights = served.retriever.scorer.weights.without_users(self.schema, update.forgotten)
        positions = update.described
        if len(positions):
            assert weights.item_vectors is not None
            pieces = [positions[rows] for rows in chunks(len(positions), 1024)]
            vectors = [self.item_vectors(weights, update.data, piece) for piece in pieces]
            patched = PatchedVectors(weights.item_vectors, positions, np.concatenate(vectors))
            weights = replace(weights, item_vectors=patched)
        scorer = self.scorer(weights, update.data)
        retriever = served.retriever.with_scorer(scorer)
        return ServedComponent(scorer, retriever, served.work, retriever)

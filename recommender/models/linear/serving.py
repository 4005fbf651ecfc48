"""A linear model in use: a user's items, weighted, times a matrix of item-to-item weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.models.protocols import Proposal, TopItems, UserBatch
from recommender.models.simple_rules import step_decays, time_decays
from recommender.models.sources import ItemMatrix, PopularityOrder, SourceRetriever, SparseScores
from recommender.store.histories import Events

SETS = "sets"
SEQUENCES = "sequences"
LONGEST_HISTORY = 1000
_FILE = "weights.safetensors"
_HALF_LIVES_READ = 6  # an event that is further back has under 2% of its weight left


class Query(BaseModel):
    """One way to weigh a user's items against one matrix. With no half-life, all count alike."""

    matrix: str
    half_life_events: float | None = None
    half_life_seconds: float | None = None

    def weights(self, events: Events) -> np.ndarray:
        weights = events.items.weights_or_ones
        if self.half_life_events:
            return np.asarray(weights * step_decays(events, [self.half_life_events])[0])
        if self.half_life_seconds:
            return np.asarray(weights * time_decays(events, [self.half_life_seconds])[0])
        return weights

    @property
    def events_read(self) -> int:
        if self.half_life_events:
            return int(_HALF_LIVES_READ * self.half_life_events) + 1
        return LONGEST_HISTORY


class LinearChoices(BaseModel):
    """What validation has chosen. It is stored with the weights."""

    l2: dict[str, float]
    """By matrix."""
    activity_power: float = 0.0
    queries: list[Query]
    """The first is the model's own score. A blend reads them all."""


@dataclass(frozen=True)
class LinearWeights:
    """The content of the component's file."""

    choices: LinearChoices
    matrices: dict[str, ItemMatrix]

    @staticmethod
    def open(folder: Path) -> LinearWeights:
        file = TensorFile(folder / _FILE)
        choices = LinearChoices.model_validate(file.notes)
        return LinearWeights(
            choices, {name: ItemMatrix.from_tensors(file, name) for name in choices.l2}
        )

    def save(self, folder: Path) -> None:
        tensors: dict[str, np.ndarray] = {}
        for name, matrix in self.matrices.items():
            tensors |= matrix.tensors(name)
        save_tensors(folder / _FILE, tensors, self.choices.model_dump())


class LinearSource:
    """The `CandidateSource`. A query gives its score, that over the highest, and its logarithm."""

    def __init__(self, matrices: dict[str, ItemMatrix], queries: list[Query]) -> None:
        self._matrices = matrices
        self._queries: dict[str, list[Query]] = {}
        for query in queries:
            self._queries.setdefault(query.matrix, []).append(query)
        self.priors: dict[str, float] = {}
        for name, of_matrix in self._queries.items():
            numbers = range(len(of_matrix))
            self.priors |= {f"{name} {number}": 0.0 for number in numbers}
            self.priors |= {f"{name} {number} relative": 4 / len(queries) for number in numbers}
            self.priors |= {f"{name} {number} logarithm": 0.0 for number in numbers}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        for user in range(len(users)):
            events = users.history.of_user(user)
            scores = [self._scores(name, events) for name in self._queries]
            candidates = []
            wanted = count  # of the model's own query, and half as many of each other one
            for of_matrix, rows in zip(self._queries.values(), scores, strict=True):
                counts = [wanted] + [count // 2 + 1] * (len(of_matrix) - 1)
                candidates.append(rows.best(counts, excluded.ids_of(user), allowed))
                wanted = count // 2 + 1
            yield Proposal(np.concatenate(candidates), partial(self._signals, scores))

    def _scores(self, name: str, events: Events) -> SparseScores:
        queries = self._queries[name]
        read = max(query.events_read for query in queries)
        items = events.items.ids[-read:]
        weights = [query.weights(events)[-read:] for query in queries]
        if name == SETS:  # as in fitting, repeats count for less and less
            items, inverse = np.unique(items, return_inverse=True)
            weights = [np.log2(1 + np.bincount(inverse, row, len(items))) for row in weights]
        return self._matrices[name].product(items, weights)

    @staticmethod
    def _signals(scores: list[SparseScores], positions: np.ndarray) -> list[np.ndarray]:
        signals = []
        for rows in scores:
            values = rows.at(positions)
            relative = values / rows.highest
            signals += [*values, *relative, *np.arcsinh(20 * relative)]
        return signals


class LinearRetriever(SourceRetriever):
    """The `Retriever`. Where the weights reach too few items, popular ones follow them."""

    def __init__(self, weights: LinearWeights, popular: PopularityOrder) -> None:
        self.weights = weights
        self._query = weights.choices.queries[0]
        super().__init__(LinearSource(weights.matrices, [self._query]), popular)

    def knows(self, users: UserBatch) -> np.ndarray:
        items = users.history.items
        return items.any(self.weights.matrices[self._query.matrix].has_row(items.ids))

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """By the weights of sets, which have no direction in time."""
        matrix = self.weights.matrices[SETS]
        if not matrix.has_row(np.array([item]))[0]:
            return None
        positions, weights = matrix.neighbours(item, k, excluded, allowed)
        return self._popular.padded(positions, weights, k, excluded.ids, allowed)

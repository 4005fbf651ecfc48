"""Serves a linear model: scores are a user's weighted items times an item-to-item matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from embeddings.bags import Bags
from embeddings.keys import mix
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.log.histories import Events
from recommender.models.protocols import Proposal, TopItems, UserBatch, top_items
from recommender.models.simple_rules import step_decays, time_decays
from recommender.models.sources import (
    ItemMatrix,
    PopularityOrder,
    SourceRetriever,
    strongest_links,
)
from recommender.models.sparse_scores import SparseScores

SETS = "sets"
SEQUENCES = "sequences"
LONGEST_HISTORY = 1000
_FILE = "weights.safetensors"
_SKETCH_WIDTH = 512
_HALF_LIVES_READ = 6  # an event that is further back has under 2% of its weight left


class Query(BaseModel):
    """A matrix, and the decay of the user's items. Without a half-life, nothing decays."""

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
    """The settings that were tuned on the validation rows. They are stored with the weights."""

    l2: dict[str, float]
    """The ridge penalty of each matrix."""
    activity_power: float = 0.0
    kept: dict[str, float] = {}
    """The share of each matrix's weights that pruning has kept."""
    queries: list[Query]
    """The queries, best first. The first gives the model's own score. A blend uses them all."""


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
    """The linear model's `CandidateSource`.

    Each query gives three signals: its score, relative = score / the user's highest score, and
    arcsinh(20 * relative).
    """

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
    ) -> Proposal:
        events = users.history
        scores = [
            users.once((self, name), partial(self.scores, name, events)) for name in self._queries
        ]
        candidates = []
        wanted = count  # for the model's own query; every other query gets half as many
        for of_matrix, rows in zip(self._queries.values(), scores, strict=True):
            counts = [wanted] + [count // 2 + 1] * (len(of_matrix) - 1)
            candidates.append(rows.best(counts, excluded, allowed))
            wanted = count // 2 + 1
        signals = partial(self._signals, scores)
        return Proposal(np.hstack(candidates), signals, partial(self._behind, events))

    def _behind(self, events: Events, positions: np.ndarray) -> np.ndarray:
        """Return for each position the history item that contributes most to it, or -1.

        It uses the first query of each matrix. Each matrix's terms are divided by their maximum, to
        make the matrices comparable.
        """
        parts = []
        for name, (query, *_) in self._queries.items():
            items = events.items.ids[-query.events_read :]
            weights = query.weights(events)[-query.events_read :]
            sources, targets, terms = self._matrices[name].links(items, weights)
            parts.append((sources, targets, terms / terms.max(initial=1e-12)))
        return strongest_links(positions, *map(np.concatenate, zip(*parts, strict=True)))

    def scores(self, name: str, events: Events) -> SparseScores:
        """Return one row of scores for each query of the named matrix."""
        queries, matrix = self._queries[name], self._matrices[name]
        events = events.last(max(query.events_read for query in queries))
        items, weights = events.items, [query.weights(events) for query in queries]
        if name == SETS:  # as in fitting, an item's total weight w becomes log2(1 + w)
            sums = SparseScores.of_terms(len(matrix.offsets) - 1, items, weights)
            items = sums.positions
            weights = list(np.log2(1 + sums.scores[:, : len(items.ids)]))
        return matrix.product(items, weights)

    @staticmethod
    def _signals(scores: list[SparseScores], positions: Bags) -> list[np.ndarray]:
        signals = []
        for rows in scores:
            values, relative = rows.relative_at(positions)
            signals += [*values, *relative, *np.arcsinh(20 * relative)]
        return signals


class LinearRetriever(SourceRetriever):
    """The linear model's `Retriever`. A list that is too short is padded with popular items."""

    def __init__(self, weights: LinearWeights, popular: PopularityOrder) -> None:
        self.weights = weights
        self._query = weights.choices.queries[0]
        self._linear = LinearSource(weights.matrices, [self._query])
        super().__init__(self._linear, popular)

    def knows(self, users: UserBatch) -> np.ndarray:
        items = users.history.items
        return items.any(self.weights.matrices[self._query.matrix].has_row(items.ids))

    def _top(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        scores = users.once(self, partial(self._linear.scores, self._query.matrix, users.history))
        return scores.top(k, excluded, allowed)

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        """Return the item's neighbours in the sets matrix, which ignores the order of events."""
        matrix = self.weights.matrices[SETS]
        if not matrix.has_row(np.array([item]))[0]:
            return None
        top = top_items(*matrix.neighbours(item, k, excluded, allowed), k)
        return self._popular.padded(top, excluded, allowed)

    def item_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return a unit-length count sketch of each item's positive weights, [positions, 512].

        Each item also gets a weight to itself, equal to its largest weight.
        """
        rows = self.weights.matrices[SETS].rows(positions)
        weights = rows.weights_or_ones.clip(0)
        own_weights = np.full(len(positions), 1e-9)
        np.maximum.at(own_weights, rows.owners, weights)
        owners = np.append(rows.owners, np.arange(len(positions)))
        hashes = (mix(np.append(rows.ids, positions)) >> np.uint64(1)).astype(np.int64)
        terms = np.append(weights, own_weights) * (1 - 2 * (hashes // _SKETCH_WIDTH % 2))
        cells = owners * _SKETCH_WIDTH + hashes % _SKETCH_WIDTH
        sketches = np.bincount(cells, terms, len(positions) * _SKETCH_WIDTH)
        sketches = sketches.reshape(len(positions), _SKETCH_WIDTH)
        return np.asarray(sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(1e-12))

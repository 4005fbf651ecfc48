"""Fits the linear model, and tunes its settings on the validation rows."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from recommender.models.closed_form import FitInputs
from recommender.models.linear import compress, solver
from recommender.models.linear.equations import SavedEquations, sum_equations
from recommender.models.linear.serving import (
    SEQUENCES,
    SETS,
    LinearChoices,
    LinearRetriever,
    LinearWeights,
    Query,
)
from recommender.models.sources import ItemMatrix, PopularityOrder
from recommender.models.sparse_rows import as_item_matrix

# The search for `l2` starts at this value times sqrt(mean count of the head items), and each step
# multiplies or divides it by `_L2_FACTOR`.
_FIRST_L2 = {SETS: 25.0, SEQUENCES: 12.0}
_L2_FACTOR = 2.5
_MOST_L2_STEPS = 4
_ACTIVITY_POWER = 0.5
_SEQUENCE_HALF_LIVES = (1.5, 0.4, 6.0)  # in events; the first is used while tuning
_SET_HALF_LIFE = 10.0
_SEARCHED_HEAD = 1536  # head items in the search for `l2`; its result holds for a larger head too
# The fewest weights that pruning leaves per item. Sets keep more because `similar` reads them.
_LEAST_NEIGHBOURS = {SETS: 10, SEQUENCES: 3}


@dataclass(frozen=True)
class _Solution:
    """One matrix's settings, and how they did on the validation rows."""

    l2: float
    power: float
    quality: float


class LinearFitter:
    """Solves each matrix in a task of its own. Without validation rows, it uses the defaults."""

    def __init__(self, inputs: FitInputs, l2: float | None, neighbours: int) -> None:
        # In a blend, another source handles repeats, so this one is tuned on new items only. Tuning
        # on repeats would reward memorising.
        self._is_in_blend = bool(inputs.earlier())
        self._inputs = replace(inputs, earlier=dict, replays=tuple)
        self._given_l2 = l2
        self._neighbours = neighbours
        self._counts = inputs.log.counts.rows[0]
        self._popular = PopularityOrder(self._counts)

    def fit(self) -> LinearWeights:
        inputs = self._inputs
        if inputs.validated:
            choices = LinearWeights.open(inputs.validated).choices
            given = [
                (name, self._equations(name, choices.activity_power if name == SETS else 0))
                for name in choices.l2
            ]
            folders = inputs.tasks.map("fit linear", partial(self._solve_given, choices), given)
            return LinearWeights(choices, _matrices(map(LinearWeights.open, folders)))

        rivals = []
        for name in dict.fromkeys(query.matrix for query in self._queries):
            powers = [0.0, _ACTIVITY_POWER] if name == SETS and inputs.validation else [0.0]
            rivals.append((name, {power: self._equations(name, power) for power in powers}))
        found = inputs.tasks.map("fit linear", self._search, rivals)
        parts = [LinearWeights.open(folder) for folder, _ in found]
        queries = [query for part in parts for query in part.choices.queries]
        order = np.argsort(-np.concatenate([qualities for _, qualities in found]), kind="stable")
        choices = LinearChoices(
            l2={name: l2 for part in parts for name, l2 in part.choices.l2.items()},
            activity_power=max(part.choices.activity_power for part in parts),
            kept={name: share for part in parts for name, share in part.choices.kept.items()},
            queries=[queries[place] for place in order],
        )
        return LinearWeights(choices, _matrices(parts))

    @property
    def _queries(self) -> list[Query]:
        if not self._inputs.data.schema.events.is_ordered:
            return [Query(matrix=SETS)]
        queries = [Query(matrix=SEQUENCES, half_life_events=life) for life in _SEQUENCE_HALF_LIVES]
        queries += [Query(matrix=SETS), Query(matrix=SETS, half_life_events=_SET_HALF_LIFE)]
        longest = self._inputs.log.half_lives.habits[:1]
        return queries + [Query(matrix=SETS, half_life_seconds=life) for life in longest]

    def _equations(self, name: str, activity_power: float) -> SavedEquations:
        return sum_equations(self._inputs, name, activity_power, self._neighbours)

    def _solve_given(self, choices: LinearChoices, given: tuple[str, SavedEquations]) -> Path:
        name, equations = given
        matrix = as_item_matrix(solver.solve(equations.load(), choices.l2[name], self._neighbours))
        keep = self._inputs.export.keep
        matrix = self._compressor(name, matrix)(
            choices.kept.get(name, 1) if keep == "auto" else keep
        )
        return self._saved(LinearChoices(l2={name: choices.l2[name]}, queries=[]), matrix)

    def _search(self, rivals: tuple[str, dict[float, SavedEquations]]) -> tuple[Path, list[float]]:
        """Tune one matrix's `l2`, activity power and pruning, and save the matrix.

        Return its folder, and the validation metric of each of its queries.
        """
        name, by_power = rivals
        first, *_ = queries = [query for query in self._queries if query.matrix == name]
        loaded = {power: saved.load() for power, saved in by_power.items()}

        def attempt(l2: float, power: float = 0.0) -> _Solution:
            rough = solver.solve(loaded[power].with_head(_SEARCHED_HEAD), l2, self._neighbours)
            return _Solution(l2, power, self._quality(first, as_item_matrix(rough)))

        first_guess = _FIRST_L2[name] * float(self._counts[loaded[0].head].mean()) ** 0.5
        best = _Solution(self._given_l2 or first_guess, 0.0, 0.0)
        if self._inputs.validation:
            best = attempt(best.l2) if self._given_l2 else _climb(first_guess, attempt)
            damped = [attempt(best.l2, power) for power in loaded if power]
            best = max([best, *damped], key=attrgetter("quality"))

        whole = as_item_matrix(solver.solve(loaded[best.power], best.l2, self._neighbours))
        compressed = self._compressor(name, whole)
        share = self._inputs.share_to_keep(
            len(whole.weights),
            lambda share: self._retriever(first, compressed(share)),
            self._is_in_blend,
        )
        matrix = compressed(share)
        # A warm start inherits only a share that the validation rows have chosen.
        kept = {name: share} if self._inputs.export.keep == "auto" else {}
        choices = LinearChoices(
            l2={name: best.l2}, activity_power=best.power, kept=kept, queries=queries
        )
        return self._saved(choices, matrix), [self._quality(query, matrix) for query in queries]

    def _compressor(self, name: str, whole: ItemMatrix) -> Callable[[float], ItemMatrix]:
        """Return a function from the share of weights to keep to the matrix as it is served."""
        saliency = compress.saliencies(whole, self._counts, _LEAST_NEIGHBOURS[name])

        def compressed(share: float) -> ItemMatrix:
            matrix = compress.pruned(whole, saliency, share)
            return matrix if self._inputs.export.bits in (16, 32) else compress.quantized(matrix)

        return compressed

    def _saved(self, choices: LinearChoices, matrix: ItemMatrix) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._inputs.scratch))
        LinearWeights(choices, dict.fromkeys(choices.l2, matrix)).save(folder)
        return folder

    def _quality(self, query: Query, matrix: ItemMatrix) -> float:
        if self._inputs.validation is None:
            return 0.0
        return self._inputs.validation.quality(self._retriever(query, matrix), self._is_in_blend)

    def _retriever(self, query: Query, matrix: ItemMatrix) -> LinearRetriever:
        weights = LinearWeights(LinearChoices(l2={}, queries=[query]), {query.matrix: matrix})
        return LinearRetriever(weights, self._popular)


def _matrices(parts: Iterable[LinearWeights]) -> dict[str, ItemMatrix]:
    return {name: matrix for part in parts for name, matrix in part.matrices.items()}


def _climb(first_l2: float, attempt: Callable[[float], _Solution]) -> _Solution:
    """Search for `l2` by hill climbing on a log scale: upwards, or else downwards."""
    best = attempt(first_l2)
    for factor in (_L2_FACTOR, 1 / _L2_FACTOR):
        for _ in range(_MOST_L2_STEPS):
            best, before = max(best, attempt(best.l2 * factor), key=attrgetter("quality")), best.l2
            if best.l2 == before:
                break
        if best.l2 != first_l2:
            break
    return best

"""Fits the linear model, and makes its choices on the validation rows."""

from collections.abc import Callable
from dataclasses import dataclass

from recommender.models.closed_form import FitInputs
from recommender.models.linear import solver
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

# The search starts at these times the root of the head's mean count, and goes by this factor.
_FIRST_L2 = {SETS: 25.0, SEQUENCES: 12.0}
_L2_FACTOR = 2.5
_MOST_L2_STEPS = 4
_ACTIVITY_POWER = 0.5
_SEQUENCE_HALF_LIVES = (1.5, 0.4, 6.0)  # in events; the first serves until validation has chosen
_SET_HALF_LIFE = 10.0


@dataclass(frozen=True)
class _Solution:
    """One matrix, and how it did on the validation rows."""

    matrix: ItemMatrix
    l2: float
    quality: float


class LinearFitter:
    """Without validation rows, the first guesses stand. In a refit, the earlier choices do."""

    def __init__(self, inputs: FitInputs, l2: float | None, neighbours: int) -> None:
        self._inputs = inputs
        self._given_l2 = l2
        self._neighbours = neighbours
        self._counts = inputs.interactions.decayed_counts()[0]
        self._popular = PopularityOrder(self._counts)

    def fit(self) -> LinearWeights:
        if self._inputs.validated:
            choices = LinearWeights.open(self._inputs.validated).choices
            matrices = {
                name: self._solve(self._equations(name, choices.activity_power), l2)
                for name, l2 in choices.l2.items()
            }
            return LinearWeights(choices, matrices)

        queries = self._queries()
        solutions = {}
        for query in queries:
            if query.matrix not in solutions:
                solutions[query.matrix] = self._search(
                    query, self._equations(query.matrix, 0), None
                )
        activity_power = 0.0
        if self._inputs.validation:
            equations = self._equations(SETS, _ACTIVITY_POWER)
            damped = self._search(Query(matrix=SETS), equations, solutions[SETS])
            if damped is not solutions[SETS]:
                solutions[SETS] = damped
                activity_power = _ACTIVITY_POWER

        matrices = {name: solution.matrix for name, solution in solutions.items()}
        if len(queries) > 1:
            queries.sort(key=lambda query: -self._quality(query, matrices[query.matrix]))
        l2 = {name: solution.l2 for name, solution in solutions.items()}
        choices = LinearChoices(l2=l2, activity_power=activity_power, queries=queries)
        return LinearWeights(choices, matrices)

    def _queries(self) -> list[Query]:
        if not self._inputs.data.schema.events.is_ordered:
            return [Query(matrix=SETS)]
        queries = [Query(matrix=SEQUENCES, half_life_events=life) for life in _SEQUENCE_HALF_LIVES]
        queries += [Query(matrix=SETS), Query(matrix=SETS, half_life_events=_SET_HALF_LIFE)]
        longest = self._inputs.interactions.half_lives[-1:]
        return queries + [Query(matrix=SETS, half_life_seconds=life) for life in longest]

    def _equations(self, name: str, activity_power: float) -> solver.NormalEquations:
        users = self._inputs.interactions.blocks()
        if name == SETS:
            return solver.set_equations(users, self._counts, activity_power, self._neighbours)
        return solver.sequence_equations(users, self._counts, self._neighbours)

    def _solve(self, equations: solver.NormalEquations, l2: float) -> ItemMatrix:
        return as_item_matrix(solver.solve(equations, l2, self._neighbours))

    def _search(
        self, query: Query, equations: solver.NormalEquations, rival: _Solution | None
    ) -> _Solution:
        """Returns `rival` if these equations do not beat it at its own `l2`."""

        def attempt(l2: float) -> _Solution:
            matrix = self._solve(equations, l2)
            return _Solution(matrix, l2, self._quality(query, matrix))

        first_guess = _FIRST_L2[query.matrix] * float(self._counts[equations.head].mean()) ** 0.5
        first = attempt(self._given_l2 or (rival.l2 if rival else first_guess))
        if rival:
            return first if first.quality > rival.quality else rival
        if self._given_l2 or not self._inputs.validation:
            return first
        return _climb(first, attempt)

    def _quality(self, query: Query, matrix: ItemMatrix) -> float:
        if self._inputs.validation is None:
            return 0.0
        weights = LinearWeights(LinearChoices(l2={}, queries=[query]), {query.matrix: matrix})
        # In a blend, repeats have a source of their own. Tuned on them, this one would memorise.
        is_in_blend = bool(self._inputs.earlier)
        return self._inputs.validation.quality(LinearRetriever(weights, self._popular), is_in_blend)


def _climb(first: _Solution, attempt: Callable[[float], _Solution]) -> _Solution:
    """Hill climbing on the logarithm of `l2`: upwards, or if that gains nothing, downwards."""
    best = first
    for factor in (_L2_FACTOR, 1 / _L2_FACTOR):
        for _ in range(_MOST_L2_STEPS):
            tried = attempt(best.l2 * factor)
            if tried.quality <= best.quality:
                break
            best = tried
        if best is not first:
            break
    return best

"""The `predict` call: a request's rows through a model's scorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.inference.cost import CostModel
from recommender.inference.requests import RequestReader, Row
from recommender.inference.served import ServedModel
from recommender.models.protocols import GivenVector, RowScores, Scorer

ROWS_AT_ONCE = 8192


@dataclass(frozen=True, slots=True)
class Prediction:
    """For each row, its score and the features that fell back: see `RowScores`."""

    scores: list[float]
    unknown: list[list[str]]
    pruned: list[list[str]]


class Predictor:
    """Reads raw rows, refuses the first bad value by name, and scores the rest."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.schema = served.schema
        self.reader = RequestReader(served.schema)

    def for_live(self, served: ServedModel) -> "Predictor":
        """For the same version with live data. Its estimates of cost carry over."""
        predictor = Predictor(served)
        predictor.cost = self.cost
        return predictor

    @cached_property
    def cost(self) -> CostModel:
        return CostModel(self.served)

    def predict(self, rows: Sequence[Row], context: Row | None = None) -> Prediction:
        scorer = self.served.scorer
        encoded, given = self.encode(scorer, rows or [{}], context)
        if not rows:  # the context has been checked all the same
            return Prediction([], [], [])
        return self.prediction(scorer.score(encoded, given))

    def encode(
        self, scorer: Scorer, rows: Sequence[Row], context: Row | None
    ) -> tuple[EncodedRows, list[GivenVector]]:
        frame, given = self.reader.frame(rows, context)
        encoded = scorer.encode(frame, given)
        self.reader.check(frame, rows, context)
        return encoded, given

    def prediction(self, scored: RowScores) -> Prediction:
        size = len(scored.scores)
        unknown = self._names_by_row(scored.unknown, size)
        return Prediction(scored.scores.tolist(), unknown, self._names_by_row(scored.pruned, size))

    def _names_by_row(self, flags: dict[str, np.ndarray], size: int) -> list[list[str]]:
        names: list[list[str]] = [[] for _ in range(size)]
        for feature in self.schema.features:
            if feature.name in flags:
                for row in flags[feature.name].nonzero()[0].tolist():
                    names[row].append(feature.name)
        return names

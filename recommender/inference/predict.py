"""The `predict` call: a request's rows through a model's scorer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.inference.cost import CostModel
from recommender.inference.drift import DriftMonitor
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
    outputs: dict[str, list[float]]
    """By name, the scores of each of the job's `labels`, if it has that."""

    def of_rows(self, rows: slice) -> "Prediction":
        outputs = {name: scores[rows] for name, scores in self.outputs.items()}
        return Prediction(self.scores[rows], self.unknown[rows], self.pruned[rows], outputs)

    def extend(self, later: "Prediction") -> None:
        self.scores.extend(later.scores)
        self.unknown.extend(later.unknown)
        self.pruned.extend(later.pruned)
        for name, scores in later.outputs.items():
            self.outputs[name].extend(scores)

    def as_json(self) -> dict[str, object]:
        """The fields of the route's reply."""
        fields: dict[str, object] = {
            "scores": self.scores,
            "unknown": self.unknown,
            "pruned": self.pruned,
        }
        return fields | {"outputs": self.outputs} if self.outputs else fields


class Predictor:
    """Reads raw rows, refuses the first bad value by name, and scores the rest."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.schema = served.schema
        self.reader = RequestReader(served.schema, served.input_columns)
        self.monitor: DriftMonitor | None = None
        """Is shown what `predict` scores. A server sets it."""

    def for_live(self, served: ServedModel) -> "Predictor":
        """Return one for the same version with live data, whose items count towards costs."""
        predictor = Predictor(served)
        predictor.cost = self.cost.with_items(len(served.data.catalogue or ()))
        predictor.monitor = self.monitor
        return predictor

    @cached_property
    def cost(self) -> CostModel:
        return CostModel(self.served)

    def predict(self, rows: Sequence[Row], context: Row | None = None) -> Prediction:
        scorer = self.served.scorer
        encoded, given = self.encode(scorer, rows or [{}], context)
        if not rows:  # the context has been checked all the same
            return Prediction([], [], [], {name: [] for name in self.schema.label_names})
        scored = scorer.score(encoded, given)
        if self.monitor:
            self.monitor.observe(encoded, scored.scores)
        return self.prediction(scored)

    def encode(
        self,
        scorer: Scorer,
        rows: Sequence[Row],
        context: Row | None,
        just_had: np.ndarray | None = None,
    ) -> tuple[EncodedRows, list[GivenVector]]:
        """`just_had` has the keys of the items in a request's `history`."""
        frame, given = self.reader.frame(rows, context)
        encoded = self.served.with_counts(scorer.encode(frame, given), frame)
        encoded = self.served.with_history(encoded, frame, just_had=just_had)
        self.reader.check(frame, rows, context)
        return encoded, given

    def prediction(self, scored: RowScores) -> Prediction:
        size = len(scored.scores)
        unknown = self._names_by_row(scored.unknown, size)
        pruned = self._names_by_row(scored.pruned, size)
        outputs = {name: scores.tolist() for name, scores in self.outputs(scored).items()}
        return Prediction(scored.scores.tolist(), unknown, pruned, outputs)

    def outputs(self, scored: RowScores) -> dict[str, np.ndarray]:
        """By the names in the job's `labels`."""
        if scored.by_target is None:
            return {}
        return dict(zip(self.schema.label_names, scored.by_target.T, strict=False))

    def _names_by_row(self, flags: dict[str, np.ndarray], size: int) -> list[list[str]]:
        names: list[list[str]] = [[]] * size  # rows share lists, so none is changed in place
        for feature in self.schema.features:
            if feature.name in flags:
                for row in flags[feature.name].nonzero()[0].tolist():
                    names[row] = [*names[row], feature.name]
        return names

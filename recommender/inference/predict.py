"""The `predict` call: scores a request's rows with a model's scorer."""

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
    """Each row's score, and its features that used the fallback row: see `RowScores`."""

    scores: list[float]
    unknown: list[list[str]]
    pruned: list[list[str]]
    outputs: dict[str, list[float]]
    """The scores of each label by name, if the job has `labels`."""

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
        """Return the fields of the route's reply."""
        fields: dict[str, object] = {
            "scores": self.scores,
            "unknown": self.unknown,
            "pruned": self.pruned,
        }
        return fields | {"outputs": self.outputs} if self.outputs else fields


class Predictor:
    """Scores raw rows. The first bad value raises an InputError that names its field."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.schema = served.schema
        self.reader = RequestReader(served.schema, served.input_columns)
        self.monitor: DriftMonitor | None = None
        """Observes the rows that `predict` scores. A server sets it."""

    def for_live(self, served: ServedModel) -> "Predictor":
        """Return a predictor for this version with live data. Its costs include the added items."""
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
        if not rows:  # an empty row was encoded above, to validate the context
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
        """Validate and encode the rows. `just_had` holds the item keys of a request's `history`."""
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
        """Return the scores of each label, by its name in the job's `labels`."""
        if scored.by_target is None:
            return {}
        return dict(zip(self.schema.label_names, scored.by_target.T, strict=False))

    def _names_by_row(self, flags: dict[str, np.ndarray], size: int) -> list[list[str]]:
        names: list[list[str]] = [[]] * size  # rows share one list, so never modify a list in place
        for feature in self.schema.features:
            if feature.name in flags:
                for row in flags[feature.name].nonzero()[0].tolist():
                    names[row] = [*names[row], feature.name]
        return names

"""Evaluates a model on a version's held-out rows, through the `Scorer` or `Retriever` that serves.

The rows may be another version's than the model, as when a new version is compared with the live
one. They are stored as text for that reason, and each model encodes them in its own way.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.conditions import labels
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.store import layout
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import VersionData
from training.evaluate.held_out import held_out_tables, model_frame
from training.evaluate.metrics import Evaluation, evaluate_scores
from training.evaluate.retrieval import RetrieverEvaluator


class Evaluator(Protocol):
    """One part of the held-out rows, encoded once for all compressions of one model."""

    def __call__(self, model: ServedModel) -> Evaluation: ...

    def encoded_rows(self) -> Iterator[EncodedRows]:
        """With `history_keys`, all that an evaluation looks up."""

    def history_keys(self) -> np.ndarray: ...


def evaluator_for(
    folder: Path, data: VersionData, part: str, model: ServedModel, scratch: Path
) -> Evaluator | None:
    """On the rows that the version in `folder`, with this `data`, has held out. None for none."""
    held_out = folder / layout.held_out(part)
    if not held_out.exists():
        return None
    if data.schema.has_label:
        return ScorerEvaluator(held_out, data, model, scratch)
    evaluator = RetrieverEvaluator(held_out, data, part, model)
    return evaluator if evaluator.user_count else None


class ScorerEvaluator:
    """Scores labelled rows. Their encoded form is kept on disk."""

    def __init__(
        self, held_out: Path, data: VersionData, model: ServedModel, scratch: Path
    ) -> None:
        schema = data.schema
        assert schema.label is not None
        self._task = schema.task
        self._files: list[tuple[type[EncodedRows], Path]] = []
        join = SideJoiner(schema, data.sides, [schema.label.column])
        label_blocks = []
        for table in held_out_tables(held_out):
            label_blocks.append(labels(schema, join(Frame.of(table, list(join.wanted)))))
            rows = model.scorer.encode(model_frame(table, model.schema)).filled_out()
            path = scratch / f"rows-{uuid.uuid4().hex}"
            rows.save(path)
            self._files.append((type(rows), path))
        self._labels = np.concatenate(label_blocks)

    def __call__(self, model: ServedModel) -> Evaluation:
        scores = []
        for rows in self.encoded_rows():
            for start in range(0, rows.size, ROWS_AT_ONCE):
                scores.append(model.scorer.score(rows.slice(start, start + ROWS_AT_ONCE)).scores)
        return evaluate_scores(self._task, np.concatenate(scores), self._labels)

    def encoded_rows(self) -> Iterator[EncodedRows]:
        return (rows_type.load(path) for rows_type, path in self._files)

    def history_keys(self) -> np.ndarray:
        return np.empty(0, np.int64)

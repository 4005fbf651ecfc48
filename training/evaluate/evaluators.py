"""Evaluates a model on a version's held-out rows, through the `Scorer` or `Retriever` that serves.

The rows may be another version's than the model, as when a new version is compared with the live
one. They are stored as text for that reason, and each model encodes them in its own way.
"""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.conditions import labels
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.store import layout
from recommender.store.histories import HELD_OUT, SplitPart
from recommender.store.recent_events import HistoryRows
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import VersionData
from training.evaluate.held_out import held_out_tables, model_frame
from training.evaluate.metrics import Evaluation, evaluate_targets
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
        return ScorerEvaluator(held_out, data, HELD_OUT[part], model, scratch)
    evaluator = RetrieverEvaluator(held_out, data, part, model)
    return evaluator if evaluator.user_count else None


class ScorerEvaluator:
    """Scores labelled rows. Their encoded form is kept on disk."""

    def __init__(
        self,
        held_out: Path,
        data: VersionData,
        part: SplitPart,
        model: ServedModel,
        scratch: Path,
        with_events: bool = True,
    ) -> None:
        """`with_events`, a row's history has the part's earlier rows, as if they were sent live."""
        self._opened_with = (held_out, data, part, model, scratch)
        last = part if with_events else SplitPart(part - 1)
        schema = data.schema
        self._targets = schema.targets
        self._files: list[tuple[type[EncodedRows], Path]] = []
        join = SideJoiner(schema, data.sides, [*schema.label_columns, str(schema.user)])
        label_blocks = []
        user_blocks = []
        for table in held_out_tables(held_out):
            frame = join(Frame.of(table, list(join.wanted)))
            label_blocks.append(labels(schema, frame))
            user_blocks.append(frame.role_keys(schema.user))
            rows = model.encode(model_frame(table, model.schema), last, with_events).filled_out()
            path = scratch / f"rows-{uuid.uuid4().hex}"
            rows.save(path)
            self._files.append((type(rows), path))
        self.labels = np.concatenate(label_blocks)
        """[rows, targets]"""
        self.users = np.concatenate(user_blocks)

    def without_events(self) -> "ScorerEvaluator":
        return ScorerEvaluator(*self._opened_with, with_events=False)

    def __call__(self, model: ServedModel) -> Evaluation:
        return self.evaluate(self.scores(model))

    def scores(self, model: ServedModel) -> np.ndarray:
        return np.concatenate([target_scores(model, rows) for rows in self.encoded_rows()])

    def evaluate(self, scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Evaluation:
        """Another version may have fewer targets. Only its main one is then of any meaning."""
        targets = self._targets[: scores.shape[1]]
        return evaluate_targets(targets, scores[rows], self.labels[rows], self.users[rows])

    def sample(self, most: int) -> tuple[EncodedRows, np.ndarray]:
        """Return some rows, and bool [rows] that says which they are."""
        count = len(self.labels)
        is_chosen = np.random.default_rng(0).permutation(count) < most
        parts = []
        start = 0
        for rows in self.encoded_rows():
            parts.append(rows.take(np.flatnonzero(is_chosen[start : start + rows.size])))
            start += rows.size
        return EncodedRows.concat(parts), is_chosen

    def encoded_rows(self) -> Iterator[EncodedRows]:
        return (rows_type.load(path) for rows_type, path in self._files)

    def history_keys(self) -> np.ndarray:
        blocks = [rows for rows in self.encoded_rows() if isinstance(rows, HistoryRows)]
        keys = [np.unique(rows.history_items) for rows in blocks]
        return np.concatenate([np.empty(0, np.int64), *keys])


class WithAndWithoutEvents:
    """Evaluates a model that has a history both ways, as each relies on other weights."""

    def __init__(self, with_events: ScorerEvaluator) -> None:
        self._both = (with_events, with_events.without_events())

    def __call__(self, model: ServedModel) -> Evaluation:
        live, stale = (evaluator(model) for evaluator in self._both)
        return replace(live, without_events=stale)

    def encoded_rows(self) -> Iterator[EncodedRows]:
        return self._both[0].encoded_rows()

    def history_keys(self) -> np.ndarray:
        return np.concatenate([evaluator.history_keys() for evaluator in self._both])


def target_scores(model: ServedModel, rows: EncodedRows) -> np.ndarray:
    """[rows, targets]"""
    blocks = []
    for start in range(0, rows.size, ROWS_AT_ONCE):
        scored = model.scorer.score(rows.slice(start, start + ROWS_AT_ONCE))
        blocks.append(scored.scores[:, None] if scored.by_target is None else scored.by_target)
    return np.concatenate(blocks)

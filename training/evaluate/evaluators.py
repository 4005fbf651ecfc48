"""Evaluates a model on a version's held-out rows, through the `Scorer` or `Retriever` that serves.

The rows may be another version's than the model, as when a new version is compared with the live
one. They are stored as text for that reason, and each model encodes them in its own way.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np

from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_number
from recommender.features.conditions import labels
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.log.histories import SplitPart
from recommender.log.recent_events import HistoryRows
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import VersionData
from recommender.tasks import HERE, Tasks, in_shares
from training.evaluate.held_out import file_tables, model_frame
from training.evaluate.metrics import Evaluation, evaluate_targets

_SavedRows = tuple[type[EncodedRows], Path]


class Evaluator(Protocol):
    """One part of the held-out rows, encoded once for all compressions of one model."""

    def __call__(self, model: ServedModel) -> Evaluation: ...

    def encoded_rows(self) -> Iterator[EncodedRows]:
        """With `history_keys`, all that an evaluation looks up."""

    def history_keys(self) -> np.ndarray: ...


class ScorerEvaluator:
    """Scores labelled rows. Their encoded form is kept on disk."""

    def __init__(
        self,
        held_out: Path,
        data: VersionData,
        part: SplitPart,
        model: ServedModel,
        scratch: Path,
        tasks: Tasks = HERE,
        with_events: bool = True,
        with_counts: bool = True,
    ) -> None:
        """The last two say whether histories and counts have the part's earlier rows."""
        self._opened_with = (held_out, data, part, model, scratch, tasks)
        self._tasks = tasks
        self._targets = data.schema.targets
        last, last_counted = (SplitPart(part - (not each)) for each in (with_events, with_counts))
        encode = partial(_encode, data, model, last, with_events, last_counted, scratch)
        blocks = chain.from_iterable(tasks.map("encode", encode, sorted(held_out.iterdir())))
        self._files, *columns = zip(*blocks, strict=True)
        # Labels are [rows, targets]. Users and lists are keys.
        self.labels, self.users, self.lists, self.positions = map(np.concatenate, columns)

    def without_events(self, counted_too: bool = False) -> "ScorerEvaluator":
        """A user may have no live events where others do, so counts stay unless `counted_too`."""
        return ScorerEvaluator(*self._opened_with, with_events=False, with_counts=not counted_too)

    def __call__(self, model: ServedModel) -> Evaluation:
        return self.evaluate(self.scores(model))

    def scores(self, model: ServedModel) -> np.ndarray:
        shares = in_shares(self._files, self._tasks.slots)
        return np.concatenate(self._tasks.map("evaluate", partial(_scores, model), shares))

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


def _encode(
    data: VersionData,
    model: ServedModel,
    last: SplitPart,
    with_events: bool,
    last_counted: SplitPart,
    scratch: Path,
    file: Path,
) -> list[tuple[_SavedRows, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Save held-out rows, encoded. Return their labels, users, lists and positions too."""
    schema = data.schema
    roles = filter(None, [schema.user, schema.list_column, schema.position])
    join = SideJoiner(schema, data.sides, [*schema.label_columns, *roles])
    blocks = []
    for table in file_tables(file):
        frame = join(Frame.of(table, list(join.wanted)))
        rows = model.encode(
            model_frame(table, model.schema), last, with_events, last_counted
        ).filled_out()
        path = scratch / f"rows-{uuid.uuid4().hex}"
        rows.save(path)
        users, lists = frame.role_keys(schema.user), frame.role_keys(schema.list_column)
        positions = frame.numbers(schema.position or "", parse_number)
        blocks.append(((type(rows), path), labels(schema, frame), users, lists, positions))
    return blocks


def _scores(model: ServedModel, files: Sequence[_SavedRows]) -> np.ndarray:
    return np.concatenate([target_scores(model, rows_type.load(path)) for rows_type, path in files])


def target_scores(model: ServedModel, rows: EncodedRows) -> np.ndarray:
    """[rows, targets]"""
    blocks = []
    for start in range(0, rows.size, ROWS_AT_ONCE):
        scored = model.scorer.score(rows.slice(start, start + ROWS_AT_ONCE))
        blocks.append(scored.scores[:, None] if scored.by_target is None else scored.by_target)
    return np.concatenate(blocks)

"""Evaluates a model on a version's held-out rows, through its serving `Scorer` or `Retriever`.

The rows may belong to a different version than the model, as when a new version is compared with
the live one. So they are stored as text, and each model encodes them in its own way.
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
    """Evaluates on one held-out part, which is encoded once for all compressions of a model."""

    def __call__(self, model: ServedModel) -> Evaluation: ...

    def encoded_rows(self) -> Iterator[EncodedRows]:
        """Yield the encoded rows. They and `history_keys` hold every id that is looked up."""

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
        """Encode the held-out rows for `model`.

        `with_events` and `with_counts` say whether histories and `count` features include the
        earlier rows of the same held-out part, as they would with live events.
        """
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
        """Return an evaluator whose histories leave out this part's events.

        `count` features still include them unless `counted_too` is set, because one user may have
        no live events while others do.
        """
        return ScorerEvaluator(*self._opened_with, with_events=False, with_counts=not counted_too)

    def __call__(self, model: ServedModel) -> Evaluation:
        return self.evaluate(self.scores(model))

    def scores(self, model: ServedModel) -> np.ndarray:
        shares = in_shares(self._files, self._tasks.slots)
        return np.concatenate(self._tasks.map("evaluate", partial(_scores, model), shares))

    def evaluate(self, scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Evaluation:
        """Evaluate `scores`, [rows, targets], on the selected `rows`.

        Scores from another version may have fewer targets. Only the main one is then meaningful.
        """
        targets = self._targets[: scores.shape[1]]
        return evaluate_targets(targets, scores[rows], self.labels[rows], self.users[rows])

    def sample(self, most: int) -> tuple[EncodedRows, np.ndarray]:
        """Return up to `most` random rows, and a bool [rows] mask of those that were chosen."""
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
    """Evaluates a model with and without live events, as each case relies on different weights."""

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
    """Encode and save one file's held-out rows.

    Return (saved rows, labels, users, lists, positions) for each block of rows.
    """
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
    """Return the model's scores, [rows, targets]."""
    blocks = []
    for start in range(0, rows.size, ROWS_AT_ONCE):
        scored = model.scorer.score(rows.slice(start, start + ROWS_AT_ONCE))
        blocks.append(scored.scores[:, None] if scored.by_target is None else scored.by_target)
    return np.concatenate(blocks)

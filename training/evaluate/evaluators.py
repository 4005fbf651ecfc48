"""Evaluates a model on a version's held-out rows, through the `Scorer` or `Retriever` that serves.

The rows may be another version's than the model, as when a new version is compared with the live
one. They are stored as text for that reason, and each model encodes them in its own way.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.bags import Bags
from embeddings.serve.topk import exact_top_k
from recommender.data.frame import Frame, fold
from recommender.data.rows import EncodedRows
from recommender.features.conditions import labels
from recommender.features.schema import Schema
from recommender.inference.predict import ROWS_AT_ONCE
from recommender.inference.served import ServedModel
from recommender.models.protocols import UserBatch
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.histories import HELD_OUT, Histories
from recommender.store.result import EVALUATED_USERS, METRIC_CUTOFF
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import VersionData
from training.evaluate.metrics import Evaluation, evaluate_rankings, evaluate_scores

_USERS_AT_ONCE = 2048


class Evaluator(Protocol):
    """One part of the held-out rows, encoded once for all compressions of one model."""

    def __call__(self, model: ServedModel) -> Evaluation: ...

    def encoded_rows(self) -> Iterator[EncodedRows]:
        """With `history_keys`, all that an evaluation looks up."""

    def history_keys(self) -> np.ndarray: ...

    def baselines(self) -> dict[str, Evaluation]:
        """By name, the simple things that a user would do instead of a model."""

    def notes(self) -> list[str]: ...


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


def _tables(held_out: Path) -> Iterator[pa.Table]:
    for path in sorted(held_out.iterdir()):
        for batch in pq.ParquetFile(path).iter_batches(1 << 16, use_threads=False):
            yield pa.Table.from_batches([batch])


def _frame(table: pa.Table, schema: Schema) -> Frame:
    """Under the model's own spellings of the columns."""
    spellings = {fold(name): name for name in schema.all_columns}
    names = [spellings.get(fold(name), name) for name in table.column_names]
    return Frame.of(table.rename_columns(names))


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
        for table in _tables(held_out):
            label_blocks.append(labels(schema, join(Frame.of(table, list(join.wanted)))))
            rows = model.scorer.encode(_frame(table, model.schema)).filled_out()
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

    def baselines(self) -> dict[str, Evaluation]:
        return {}

    def notes(self) -> list[str]:
        return []


class RetrieverEvaluator:
    """Ranks the whole catalogue for each user, who is known only by the parts before this one."""

    def __init__(self, held_out: Path, data: VersionData, part: str, model: ServedModel) -> None:
        assert data.catalogue is not None and data.histories is not None
        self._part = HELD_OUT[part]
        self._catalogue = data.catalogue
        users, context = self._context_rows(held_out, data.schema, data.histories)
        self.user_count = len(users)
        self._context = model.data.encode_context(_frame(context, model.schema)).filled_out()
        # As keys, because the model may have another catalogue.
        self._seen = self._as_keys(data.histories.of(users, last=self._part - 1))
        self._wanted = self._as_keys(data.histories.of(users, self._part, self._part))

    def _context_rows(
        self, held_out: Path, schema: Schema, histories: Histories
    ) -> tuple[np.ndarray, pa.Table]:
        """The users who have something to find, and for each the row of their first such item."""
        entries = np.flatnonzero(histories.parts == self._part)
        user_of_entry = histories.offsets.searchsorted(entries, "right") - 1
        users, firsts = np.unique(user_of_entry, return_index=True)
        first_items = histories.items[entries[firsts[:EVALUATED_USERS]]]
        first_item_key = np.zeros(len(histories.users) + 1, np.int64)  # the last is for user -1
        first_item_key[users[:EVALUATED_USERS]] = self._catalogue.keys[first_items]

        user_column = str(schema.user)
        item_column = str(schema.item)
        tables = []
        user_blocks = []
        for table in _tables(held_out):
            frame = Frame.of(table, [user_column, item_column])
            user_of_row = histories.find(frame.keys(user_column))
            is_chosen = first_item_key[user_of_row] == frame.keys(item_column)
            tables.append(table.filter(is_chosen))
            user_blocks.append(user_of_row[is_chosen])
        users, firsts = np.unique(np.concatenate(user_blocks), return_index=True)
        return users, pa.concat_tables(tables).take(firsts)

    def _as_keys(self, positions: Bags) -> Bags:
        return positions.with_ids(self._catalogue.keys[positions.ids])

    def __call__(self, model: ServedModel) -> Evaluation:
        catalogue = model.data.catalogue
        assert catalogue is not None
        allowed = self._allowed(catalogue)
        tops = []
        for start in range(0, self.user_count, _USERS_AT_ONCE):
            seen = _as_positions(self._seen.slice(start, start + _USERS_AT_ONCE), catalogue)
            seen = seen.where(seen.ids >= 0)
            users = UserBatch(self._context.slice(start, start + _USERS_AT_ONCE), seen)
            top, _ = model.retriever.retrieve(users, METRIC_CUTOFF, seen, allowed)
            tops.append(top)
        return self._evaluate(np.concatenate(tops), catalogue)

    def baselines(self) -> dict[str, Evaluation]:
        """Popularity: the items with the most training rows, less each user's own."""
        counts = self._catalogue.train_counts.astype(np.float32)
        enough = METRIC_CUTOFF + int(self._seen.lengths.max())
        popular = np.sort(np.argsort(-counts, kind="stable")[:enough])
        # As a search in one dimension, where every user's vector is 1.
        users = np.ones((self.user_count, 1), np.float32)
        seen = _as_positions(self._seen, self._catalogue)
        top, _ = exact_top_k(users, [(popular, counts[popular, None])], METRIC_CUTOFF, seen)
        return {"popularity": self._evaluate(top, self._catalogue)}

    def _allowed(self, catalogue: Catalogue) -> np.ndarray | None:
        """Items that only test rows name play no part in validation."""
        known = self._catalogue.known_at(self._part)
        if known is None:
            return None
        later_keys = np.delete(self._catalogue.keys, known)
        return np.flatnonzero(~np.isin(catalogue.keys, later_keys))

    def _evaluate(self, top: np.ndarray, catalogue: Catalogue) -> Evaluation:
        allowed = self._allowed(catalogue)
        item_count = len(catalogue) if allowed is None else len(allowed)
        return evaluate_rankings(top, _as_positions(self._wanted, catalogue), item_count)

    def encoded_rows(self) -> Iterator[EncodedRows]:
        yield self._context

    def history_keys(self) -> np.ndarray:
        return self._seen.ids

    def notes(self) -> list[str]:
        if self.user_count < EVALUATED_USERS:
            return []
        return [f"Metrics are over a sample of {EVALUATED_USERS:,} users."]


def _as_positions(keys: Bags, catalogue: Catalogue) -> Bags:
    """-1 for an item that the catalogue lacks."""
    return keys.with_ids(catalogue.find(keys.ids))

"""Scores held-out rows through the serving predictor."""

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
from recommender.inference.predict import ROWS_AT_ONCE, Predictor
from recommender.models.two_tower.retrieval_examples import EVALUATED_USERS
from recommender.store import layout
from recommender.store.catalogue import HELD_OUT, TRAIN_COUNT, Catalogue, Histories
from recommender.store.side_tables import SideJoiner, SideTable
from training.evaluate.metrics import TOP, Evaluation, evaluate_rankings, evaluate_scores
from training.prepare.stats import KeyCounts

_USERS_AT_ONCE = 2048


class Judge(Protocol):
    def __call__(self, predictor: Predictor) -> Evaluation: ...

    def keys(self) -> dict[str, np.ndarray]:
        """By table, every key that judging asks for."""


def evaluator_for(
    folder: Path, owner: Schema, part: str, encoder: Predictor, scratch: Path
) -> Judge | None:
    """On the rows held out in `folder`, for predictors that encode as `encoder` does."""
    if not (folder / layout.held_out(part)).exists():
        return None
    if owner.task != "retrieval":
        return ScoreJudge(folder, owner, part, encoder, scratch)
    judge = RankJudge(folder, owner, part, encoder)
    return judge if judge.users else None


def _tables(folder: Path, part: str) -> Iterator[pa.Table]:
    for path in sorted((folder / layout.held_out(part)).iterdir()):
        for batch in pq.ParquetFile(path).iter_batches(1 << 16, use_threads=False):
            yield pa.Table.from_batches([batch])


def _frame(table: pa.Table, schema: Schema) -> Frame:
    spellings = {fold(name): name for name in schema.all_columns}
    return Frame.of(table.rename_columns([spellings.get(fold(n), n) for n in table.column_names]))


def _keys(schema: Schema, parts: Iterator[EncodedRows]) -> dict[str, np.ndarray]:
    counts = {table: KeyCounts() for table in schema.table_dims}
    for rows in parts:
        for slot in schema.slots:
            if slot.name in rows.bags:
                counts[slot.table].add(rows.bags[slot.name].ids)
    return {table: own.totals()[0] for table, own in counts.items()}


class ScoreJudge:
    """Encodes the rows once, to disk."""

    def __init__(
        self, folder: Path, owner: Schema, part: str, encoder: Predictor, scratch: Path
    ) -> None:
        assert owner.label is not None
        sides = [SideTable.load(folder / layout.side(n)) for n in range(len(owner.sides))]
        join = SideJoiner(owner, sides, [owner.label.column])
        self._schema, self._paths, truths = encoder.schema, list[Path](), []
        for table in _tables(folder, part):
            truths.append(labels(owner, join(Frame.of(table, list(join.wanted)))))
            self._paths.append(scratch / f"{part}-{id(self)}-{len(self._paths)}")
            encoder.encode(_frame(table, encoder.schema)).filled_out().save(self._paths[-1])
        self._labels = np.concatenate(truths)

    def __call__(self, predictor: Predictor) -> Evaluation:
        scores = [
            predictor.scores(
                predictor.pooler(predictor.bundle.tables, rows.slice(at, at + ROWS_AT_ONCE))
            )
            for rows in map(EncodedRows.load, self._paths)
            for at in range(0, rows.size, ROWS_AT_ONCE)
        ]
        return evaluate_scores(self._schema.task, np.concatenate(scores), self._labels)

    def keys(self) -> dict[str, np.ndarray]:
        return _keys(self._schema, map(EncodedRows.load, self._paths))


class RankJudge:
    """Ranks the whole catalogue for each user, who is known only by the parts before this one."""

    def __init__(self, folder: Path, owner: Schema, part: str, encoder: Predictor) -> None:
        self._schema, self._part = encoder.schema, HELD_OUT[part]
        self._catalogue = catalogue = Catalogue.load(folder / layout.CATALOGUE)
        histories = Histories(folder / layout.HISTORIES)
        users, table = self._one_row_each(folder, owner, part, histories)
        self.users = len(users)
        self._rows = encoder.encode(_frame(table, encoder.schema)).filled_out()
        seen, wanted = (
            histories.of(users, last=self._part - 1),
            histories.of(users, self._part, self._part),
        )
        self._seen, self._wanted = (
            bags.with_ids(catalogue.keys[bags.ids]) for bags in (seen, wanted)
        )

    def _one_row_each(
        self, folder: Path, owner: Schema, part: str, histories: Histories
    ) -> tuple[np.ndarray, pa.Table]:
        """Users with something to find, and for each the row that gives their context."""
        places = np.flatnonzero(histories.parts == self._part)
        owners = histories.offsets.searchsorted(places, "right") - 1
        users, firsts = (found[:EVALUATED_USERS] for found in np.unique(owners, return_index=True))
        items = np.zeros(len(histories.users) + 1, np.int64)
        items[users] = self._catalogue.keys[histories.items[places[firsts]]]
        tables, numbers = [], []
        for table in _tables(folder, part):
            frame = Frame.of(table, [str(owner.user), str(owner.item)])
            own = histories.find(frame.keys(str(owner.user)))
            chosen = items[own] == frame.keys(str(owner.item))
            tables.append(table.filter(chosen))
            numbers.append(own[chosen])
        users, firsts = np.unique(np.concatenate(numbers), return_index=True)
        return users, pa.concat_tables(tables).take(firsts)

    def __call__(self, predictor: Predictor) -> Evaluation:
        catalogue, vectors = predictor.bundle.catalogue, predictor.bundle.vectors
        assert catalogue and vectors
        allowed, tops = self._allowed(catalogue), []
        for start in range(0, self.users, _USERS_AT_ONCE):
            rows = self._rows.slice(start, start + _USERS_AT_ONCE)
            seen = self._seen.slice(start, start + _USERS_AT_ONCE)
            excluded = seen.with_ids(catalogue.find(seen.ids))
            queries = predictor.user_vectors(rows, seen.where(excluded.ids >= 0))
            tops.append(vectors.search(queries, TOP, excluded, allowed)[0])
        return self._verdict(np.concatenate(tops), catalogue)

    def popularity(self) -> Evaluation:
        catalogue = self._catalogue
        counts = catalogue.counts(TRAIN_COUNT).astype(np.float32)
        top = np.sort(np.argsort(-counts, kind="stable")[: TOP + int(self._seen.lengths.max())])
        seen = self._seen.with_ids(catalogue.find(self._seen.ids))
        found, _ = exact_top_k(
            np.ones((self.users, 1), np.float32), [(top, counts[top, None])], TOP, seen
        )
        return self._verdict(found, catalogue)

    def _allowed(self, catalogue: Catalogue) -> np.ndarray | None:
        """Items that only test rows name play no part in validation."""
        known = self._catalogue.known_at(self._part)
        if known is None:
            return None
        return np.flatnonzero(~np.isin(catalogue.keys, np.delete(self._catalogue.keys, known)))

    def _verdict(self, top: np.ndarray, catalogue: Catalogue) -> Evaluation:
        allowed = self._allowed(catalogue)
        wanted = self._wanted.with_ids(catalogue.find(self._wanted.ids))
        return evaluate_rankings(top, wanted, len(catalogue if allowed is None else allowed))

    def keys(self) -> dict[str, np.ndarray]:
        history: dict[str, Bags] = {self._schema.history_slot.name: self._seen}
        return _keys(self._schema, iter([EncodedRows(self.users, self._rows.bags | history)]))

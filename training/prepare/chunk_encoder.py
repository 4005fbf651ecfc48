"""Joins, filters and encodes one chunk of the log."""

from dataclasses import dataclass

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_weight
from recommender.features.conditions import labels, passes
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.store.side_tables import SideJoiner, SideTable
from training.prepare.inputs import named_columns
from training.read.chunk import BadRow, Chunk


@dataclass(frozen=True)
class EncodedChunk:
    """All rows of a chunk, of which `is_kept` picks those that count. Every array is [rows]."""

    logged: Frame
    joined: Frame
    """With the side tables' columns."""
    rows: EncodedRows
    """All features of a labelled row. Of an interaction, only the context features."""
    users: np.ndarray
    items: np.ndarray
    """Keys, which are `MISSING_KEY` throughout for a model that has no catalogue."""
    labels: np.ndarray | None
    weights: np.ndarray | None
    times: np.ndarray | None
    """For a split by time."""
    is_kept: np.ndarray
    filtered: int
    bad: list[BadRow]

    @property
    def kept_times(self) -> np.ndarray:
        assert self.times is not None
        times: np.ndarray = self.times[self.is_kept]
        return times


class ChunkEncoder:
    """A row is kept, or filtered out, or bad: wanted, but with a value that cannot be read."""

    def __init__(self, spec: JobSpec, schema: Schema, sides: list[SideTable]) -> None:
        self._spec = spec
        self._schema = schema
        self._join = SideJoiner(schema, sides, named_columns(spec, schema))

    def __call__(self, chunk: Chunk, is_train: bool) -> EncodedChunk:
        """`is_train` is for a chunk of the training files, whatever the split makes of its rows."""
        schema = self._schema
        logged = Frame.of(chunk.table)
        frame = self._join(Frame(logged.size, dict(logged.columns)))
        is_wanted = self._passes_filters(frame)
        users = self._keys(frame, schema.user)
        items = self._keys(frame, schema.item)

        rows = encode(schema, schema.features, frame)
        row_labels = None
        if schema.has_label:
            row_labels = labels(schema, frame)
        else:
            # The item's features have been checked. Training takes them from the catalogue.
            rows = encode(schema, schema.context_features, frame)
            is_wanted &= (users != MISSING_KEY) & (items != MISSING_KEY)
        weights = self._weights(frame, is_train)
        times = self._times(frame) if is_train else None

        problems = {row: problem for row, problem in frame.problems.items() if is_wanted[row]}
        is_kept = is_wanted.copy()
        is_kept[list(problems)] = False
        return EncodedChunk(
            logged=logged,
            joined=frame,
            rows=rows.filled_out(),
            users=users,
            items=items,
            labels=row_labels,
            weights=weights,
            times=times,
            is_kept=is_kept,
            filtered=int((~is_wanted).sum()),
            bad=chunk.bad_rows(problems),
        )

    def _passes_filters(self, frame: Frame) -> np.ndarray:
        passes_all = np.ones(frame.size, bool)
        for condition in self._spec.data.filter:
            passing = passes(self._schema, condition, frame)
            passing[list(frame.problems)] = True  # what cannot be read is bad, not filtered
            passes_all &= passing
        return passes_all

    def _keys(self, frame: Frame, column: str | None) -> np.ndarray:
        if column is None or not self._schema.has_catalogue:
            return np.broadcast_to(np.int64(MISSING_KEY), frame.size)
        return np.broadcast_to(frame.keys(column), frame.size)

    def _weights(self, frame: Frame, is_train: bool) -> np.ndarray | None:
        if self._spec.weight is None:
            return None
        if not is_train:  # such files need not have the column
            return np.ones(frame.size, np.float32)
        return frame.numbers(self._spec.weight.column, parse_weight).astype(np.float32)

    def _times(self, frame: Frame) -> np.ndarray | None:
        column = self._spec.data.split.column
        if column is None:
            return None
        times = frame.numbers(column, self._schema.time_reader(column))
        for row in np.flatnonzero(np.isnan(times)).tolist():
            frame.problems.setdefault(row, (column, "the time is missing, and the split needs it"))
        return times

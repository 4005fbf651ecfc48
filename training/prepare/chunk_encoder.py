"""Joins, filters and encodes one chunk of the log."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from embeddings.keys import MISSING_KEY, canonical_id
from recommender.config.job import JobSpec
from recommender.data.frame import Column, Frame
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_time, time_zone
from recommender.errors import quoted
from recommender.features.conditions import labels, passes
from recommender.features.encoding import encode
from recommender.features.from_job import earliest_timezone
from recommender.features.schema import Schema
from recommender.store.forgotten import ForgottenUsers
from recommender.store.side_tables import SideJoiner, SideTable
from training.prepare.events import EventColumns, EventReader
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
    """[rows, targets]"""
    events: EventColumns
    is_kept: np.ndarray
    dropped: Counter[str]
    """The filtered rows, by reason."""
    placeholders: set[str]
    """The user ids that were taken for no user."""
    bad: list[BadRow]

    @property
    def filtered(self) -> int:
        return self.dropped.total()


class _WantedRows:
    """A row that is dropped counts under the first reason for it."""

    def __init__(self, size: int) -> None:
        self.mask = np.ones(size, bool)
        self.dropped: Counter[str] = Counter()

    def drop(self, is_unwanted: np.ndarray, reason: str) -> None:
        self.dropped[reason] += int((self.mask & is_unwanted).sum())
        self.mask &= ~is_unwanted


class ChunkEncoder:
    """A row is kept, or filtered out, or bad: wanted, but with a value that cannot be read."""

    def __init__(
        self, spec: JobSpec, schema: Schema, sides: list[SideTable], forgotten: ForgottenUsers
    ) -> None:
        self._forgotten = forgotten
        self._spec = spec
        self._schema = schema
        self._join = SideJoiner(schema, sides, named_columns(spec, schema))
        self._logged_item_features = [
            feature
            for feature in schema.item_features
            if not any(
                set(feature.columns) <= set(side.joined) - set(schema.columns)
                for side in schema.sides
            )
        ]
        self._read_events = EventReader(spec, schema)

    def __call__(self, chunk: Chunk, file_number: int, is_train: bool) -> EncodedChunk:
        """`is_train` is for a chunk of the training files, whatever the split makes of its rows."""
        schema = self._schema
        logged = Frame.of(chunk.table)
        frame = Frame(logged.size, dict(logged.columns))
        placeholders = self._blank_placeholders(frame)
        frame = self._join(frame)
        if schema.user in schema.joined_columns:
            placeholders |= self._blank_placeholders(frame)
        wanted = _WantedRows(frame.size)
        self._apply_filters(wanted, frame, chunk.is_recorded)
        users = frame.role_keys(schema.user if schema.has_catalogue else None)
        items = frame.role_keys(schema.item if schema.has_catalogue else None)

        row_labels = None
        if schema.has_label:
            rows = encode(schema, schema.features, frame)
            row_labels = labels(schema, frame)
            is_unlabelled = np.isnan(row_labels).all(axis=1)
            is_unlabelled[list(frame.problems)] = False  # such a row is bad, not filtered
            wanted.drop(is_unlabelled, "every label is blank")
        else:
            # Training takes the item's features from the catalogue. Here they are only checked,
            # unless their side table has been.
            encode(schema, self._logged_item_features, frame)
            rows = encode(schema, schema.context_features, frame)
            for id, is_theirs in placeholders.items():
                wanted.drop(is_theirs, f"{quoted(schema.user)} is the placeholder {quoted(id)}")
            wanted.drop(users == MISSING_KEY, f"{quoted(schema.user)} is missing")
            wanted.drop(items == MISSING_KEY, f"{quoted(schema.item)} is missing")
        events = self._read_events(frame, file_number, chunk.positions, is_train)
        if chunk.is_recorded:  # nobody can mend the log, so what cannot be read is no bad row
            is_unreadable = np.isin(np.arange(frame.size), list(frame.problems))
            wanted.drop(is_unreadable, "a recorded event lacks a usable value")
        else:  # the log has erased its own
            wanted.drop(self._is_forgotten(frame), "the user has been forgotten")

        problems = {row: problem for row, problem in frame.problems.items() if wanted.mask[row]}
        is_kept = wanted.mask.copy()
        is_kept[list(problems)] = False
        return EncodedChunk(
            logged=logged,
            joined=frame,
            rows=rows.filled_out(),
            users=users,
            items=items,
            labels=row_labels,
            events=events,
            is_kept=is_kept,
            dropped=wanted.dropped,
            placeholders=set(placeholders),
            bad=chunk.bad_rows(problems),
        )

    def _blank_placeholders(self, frame: Frame) -> dict[str, np.ndarray]:
        """Blank the user ids that stand for no one person, and return bool [rows] for each."""
        name = str(self._schema.user)
        column = frame.column(name)
        values = list(column.values)
        rows: dict[str, np.ndarray] = {}
        for place, value in enumerate(values):
            if self._schema.is_placeholder(value):
                id = str(canonical_id(value))
                rows[id] = rows.get(id, False) | (column.positions(frame.size) == place)
                values[place] = None
        if rows:
            frame.set(name, Column(values, column.index))
        return rows

    def _is_forgotten(self, frame: Frame) -> np.ndarray:
        """Return bool [rows]: whether each may be from before its user was erased."""
        users = frame.role_keys(self._schema.user)
        is_theirs = self._forgotten.had_rows(users, None)
        column = self._schema.events.order_column
        if not (column and self._schema.events.has_clock and is_theirs.any()):
            return is_theirs
        zone = time_zone(earliest_timezone(self._spec))
        read = partial(parse_time, form=self._schema.time_formats.get(column), zone=zone)
        times = Frame(frame.size, frame.columns).numbers(column, read)
        return self._forgotten.had_rows(users, times)

    def _apply_filters(self, wanted: _WantedRows, frame: Frame, is_recorded: bool) -> None:
        """A recorded event is not tested on the columns that it lacks, or on its made-up weight."""
        testable = set(frame.columns)
        if is_recorded and self._spec.weight:
            testable.discard(self._spec.weight.column)
        for number, condition in enumerate(self._spec.data.filter):
            if condition.column not in testable:
                continue
            passing = passes(self._schema, condition, frame)
            passing[list(frame.problems)] = True  # what cannot be read is bad, not filtered
            wanted.drop(~passing, f"{quoted(condition.column)} fails data.filter[{number}]")

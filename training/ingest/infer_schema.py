"""Completes the schema from the data: time formats, side tables, and what describes the item."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from recommender.config.job import JobSpec
from recommender.data.frame import Frame
from recommender.errors import InputError
from recommender.features.encoder import Feature
from recommender.features.encoding import encode
from recommender.features.schema import Schema, SideInfo
from recommender.store.item_times import read_item_time
from recommender.store.side_tables import SideTable
from recommender.tasks import Tasks
from training.ingest.feature_subjects import with_subjects
from training.ingest.fill_down import fill_down
from training.ingest.inputs import JobInputs, time_columns
from training.ingest.live_fields import LiveFieldMerger
from training.ingest.side_tables import last_values, read_side, upsert
from training.parent import ParentVersion
from training.read.chunk import BadRow, Chunk
from training.read.source import FileSource
from training.read.times import time_formats


@dataclass(frozen=True)
class InferredSchema:
    """The schema, with the side tables that were read for it and the bad rows that they have."""

    schema: Schema
    sides: list[SideTable]
    bad: list[BadRow]


def infer_schema(
    tasks: Tasks,
    spec: JobSpec,
    inputs: JobInputs,
    parent: ParentVersion | None,
    live: LiveFieldMerger,
) -> InferredSchema:
    files = [each for part in inputs.logs.values() for each in part if isinstance(each, FileSource)]
    fill_down(tasks, files, spec.data.fill_down, [spec.item, spec.event_id])
    for join, sources in zip(spec.data.joins, inputs.sides, strict=True):
        fill_down(tasks, sources, join.fill_down, [join.keys[1]])
    schema = _with_settled_features(inputs, parent)
    unstated = time_columns(spec, schema) - set(schema.time_formats)
    earlier_formats = parent.schema.time_formats if parent else None

    def with_time_formats(schema: Schema, chunks: Iterable[Chunk], columns: list[str]) -> Schema:
        inferred = time_formats(chunks, unstated & set(columns), earlier_formats)
        return replace(schema, time_formats=inferred | schema.time_formats)

    schema = with_time_formats(schema, inputs.chunks(), schema.columns)
    timezone = schema.events.timezone or "UTC"
    item_table_times = []
    sides = []
    bad: list[BadRow] = []
    for number, (join, info) in enumerate(zip(spec.data.joins, schema.sides, strict=True)):
        field = f"data.joins[{number}]"
        side, chunks, unread = read_side(join, field, inputs.sides[number], info.columns, timezone)
        schema = with_time_formats(schema, chunks, info.columns)
        bad += unread
        if info.key == schema.item:
            item_table_times.append(side.updated(side.keys).max(initial=0.0).item())
        for chunk in chunks:
            bad += _rows_with_bad_values(schema, chunk)
        if len(bad) > spec.data.max_bad_rows:
            raise too_many_bad_rows(bad, spec.data.max_bad_rows)
        if bad:
            side = _without_bad_values(schema, side)
        sides.append(_completed(schema, side, info, parent, live))

    if item_table_times and schema.has_catalogue and spec.catalogue != "all":
        schema = replace(schema, listed_at=max(item_table_times))

    schema = with_subjects(spec, schema, inputs.chunks("train"), parent)
    for feature in _logged_user_features(spec, schema):
        # It goes first, because a user's value may be the key of a join.
        info = SideInfo(str(schema.user), str(schema.user), list(feature.columns))
        side = _without_bad_values(schema, last_values(tasks, inputs.logs["train"], info))
        sides.insert(0, _completed(schema, side, info, parent, live))
        schema = replace(schema, sides=[info, *schema.sides])
    return InferredSchema(_with_context_columns(schema), sides, bad)


def _with_context_columns(schema: Schema) -> Schema:
    counted = [name for count in schema.counts for name in count.sources]
    kept = counted if schema.has_label else schema.columns
    names = [each.name for each in schema.context_features if each.value_kind == "id"]
    names = [name for name in names if name in kept and name != schema.user]
    return replace(schema, events=replace(schema.events, context_columns=names))


def _completed(
    schema: Schema,
    side: SideTable,
    info: SideInfo,
    parent: ParentVersion | None,
    live: LiveFieldMerger,
) -> SideTable:
    """Return this job's side table, plus the parent's other rows, with live fields merged in."""
    old_side = parent.side(info) if parent else None
    if old_side:
        side = SideTable(upsert(side.table, old_side.table))
    merged = live.merged(info, side)
    return side if merged is side else _without_bad_values(schema, merged)


def _logged_user_features(spec: JobSpec, schema: Schema) -> list[Feature]:
    """Return the `of: user` features that no side table has. Each gets a table from the log."""
    given = {schema.user, *schema.joined_columns}
    names = [name for name, options in spec.features.items() if options.of == "user"]
    return [schema.by_name[name] for name in names if name not in given]


def _with_settled_features(inputs: JobInputs, parent: ParentVersion | None) -> Schema:
    def values(column: str) -> Iterator[str]:
        for source in chain(*inputs.sides, inputs.logs["train"]):
            if column in source.columns:
                for chunk in source.chunks():
                    yield from filter(None, chunk.table[column].to_pylist())

    def find_folder(name: str) -> Path | None:
        path = inputs.root.inside(inputs.root.folder / name, name, "features")
        return path if os.path.isdir(path) else None

    schema = inputs.family.schema
    features = schema.features
    if parent:
        features = [each.continuing(parent.schema.by_name[each.name]) for each in features]
    features = [feature.settled(values(feature.name), find_folder) for feature in features]
    return replace(schema, features=features)


def too_many_bad_rows(bad: list[BadRow], limit: int) -> InputError:
    if not limit:
        return InputError(f"{bad[0].message} Fix it, or allow bad rows with `data.max_bad_rows`.")
    return InputError(
        f"more than {limit} rows are bad. The first is {bad[0].message}", "data.max_bad_rows"
    )


def _features_within(schema: Schema, columns: Iterable[str]) -> list[Feature]:
    present = set(columns)
    return [feature for feature in schema.features if set() < set(feature.columns) <= present]


def _rows_with_bad_values(schema: Schema, chunk: Chunk) -> list[BadRow]:
    """Return the rows of a side table's chunk that have an unreadable value.

    They are reported here, where their line is known, and not for each log row that joins them.
    """
    frame = Frame.of(chunk.table, [*schema.feature_columns, *filter(None, [schema.item_time])])
    read_item_time(schema, frame)
    encode(schema, _features_within(schema, frame.columns), frame)
    return replace(chunk, unreadable=[]).bad_rows(frame.problems)


def _without_bad_values(schema: Schema, side: SideTable) -> SideTable:
    """Replace the table's unreadable values with null, for both training and serving."""
    table = side.table
    for feature in _features_within(schema, side.columns):
        frame = Frame.of(table, list(feature.columns))
        encode(schema, [feature], frame)
        is_bad = np.isin(np.arange(len(table)), list(frame.problems))
        for name in feature.columns:
            column = pc.if_else(is_bad, None, table[name])
            table = table.set_column(table.column_names.index(name), name, column)
    return SideTable(table)

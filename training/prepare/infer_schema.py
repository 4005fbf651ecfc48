"""Completes the schema from the data: time formats, side tables, and what describes the item."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.data.frame import Column, Frame, is_blank
from recommender.errors import InputError
from recommender.features.encoder import Feature
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.store.side_tables import SideTable
from training.prepare.inputs import JobInputs, time_columns
from training.prepare.joins import read_from_log_alone
from training.prepare.parent import ParentVersion
from training.prepare.side_tables import read_side, upsert
from training.read.chunk import BadRow, Chunk
from training.read.times import time_formats

_SAMPLE_ROWS = 100_000
_AGREEMENT = 0.95
# Below this agreement, over at least this many pairs of rows, a value is not about the item.
_UNRELATED = 0.2
_ENOUGH_PAIRS = 100


@dataclass(frozen=True)
class InferredSchema:
    """The schema, with the side tables that were read for it and the bad rows that they have."""

    schema: Schema
    sides: list[SideTable]
    bad: list[BadRow]


def infer_schema(spec: JobSpec, inputs: JobInputs, parent: ParentVersion | None) -> InferredSchema:
    schema = _with_settled_features(inputs)
    unstated = time_columns(spec, schema) - set(schema.time_formats)
    earlier_formats = parent.schema.time_formats if parent else None

    def with_time_formats(schema: Schema, chunks: Iterable[Chunk], columns: list[str]) -> Schema:
        inferred = time_formats(chunks, unstated & set(columns), earlier_formats)
        return replace(schema, time_formats=inferred | schema.time_formats)

    schema = with_time_formats(schema, inputs.chunks(), schema.columns)
    sides = []
    bad: list[BadRow] = []
    for number, (join, info) in enumerate(zip(spec.data.joins, schema.sides, strict=True)):
        field = f"data.joins[{number}]"
        side, chunks, unread = read_side(join, field, inputs.sides[number], info.columns)
        schema = with_time_formats(schema, chunks, info.columns)
        bad += unread
        for chunk in chunks:
            bad += _rows_with_bad_values(schema, chunk)
        if len(bad) > spec.data.max_bad_rows:
            raise too_many_bad_rows(bad, spec.data.max_bad_rows)
        if bad:
            side = _without_bad_values(schema, side)
        old_side = parent.side(info) if parent else None
        if old_side:
            side = SideTable(upsert(side.table, old_side.table))
        sides.append(side)

    if parent:
        in_context = {feature.name for feature in parent.schema.context_features}
        schema = parent.inherit(read_from_log_alone(schema, in_context & set(schema.columns)))
    else:
        schema = _with_logged_item_features(schema, inputs.chunks("train"))
    return InferredSchema(schema, sides, bad)


def _with_settled_features(inputs: JobInputs) -> Schema:
    def values(column: str) -> Iterator[str]:
        for source in chain(*inputs.sides, inputs.logs["train"]):
            if column in source.columns:
                for chunk in source.chunks():
                    yield from filter(None, chunk.table[column].to_pylist())

    def find_folder(name: str) -> Path | None:
        path = inputs.root.inside(inputs.root.folder / name, name, "features")
        return path if os.path.isdir(path) else None

    schema = inputs.family.schema
    features = [feature.settled(values(feature.name), find_folder) for feature in schema.features]
    return replace(schema, features=features)


def too_many_bad_rows(bad: list[BadRow], limit: int) -> InputError:
    if not limit:
        return InputError(f"{bad[0].message} Mend it, or allow bad rows with `data.max_bad_rows`.")
    return InputError(
        f"more than {limit} rows are bad. The first is {bad[0].message}", "data.max_bad_rows"
    )


def _features_within(schema: Schema, columns: Iterable[str]) -> list[Feature]:
    present = set(columns)
    return [feature for feature in schema.features if set(feature.columns) <= present]


def _rows_with_bad_values(schema: Schema, chunk: Chunk) -> list[BadRow]:
    """Bad values are noted here, where their line is known, and not in the rows that join them."""
    frame = Frame.of(chunk.table, schema.feature_columns)
    encode(schema, _features_within(schema, frame.columns), frame)
    return replace(chunk, unreadable=[]).bad_rows(frame.problems)


def _without_bad_values(schema: Schema, side: SideTable) -> SideTable:
    """A bad value has been counted. From here on, in training and serving, it is missing."""
    table = side.table
    for feature in _features_within(schema, side.columns):
        frame = Frame.of(table, list(feature.columns))
        encode(schema, [feature], frame)
        is_bad = np.isin(np.arange(len(table)), list(frame.problems))
        for name in feature.columns:
            column = pc.if_else(is_bad, None, table[name])
            table = table.set_column(table.column_names.index(name), name, column)
    return SideTable(table)


def _with_logged_item_features(schema: Schema, chunks: Iterable[Chunk]) -> Schema:
    """A feature in the log describes the item when an item's rows agree on it, as on its genre.

    One that an item's side table has too is about the item, unless its rows plainly do not agree.
    """
    logged = set(schema.columns) - {schema.user, schema.item}
    undecided = [feature for feature in schema.features if feature.name in logged]
    if not (schema.has_catalogue and undecided and schema.item in schema.columns):
        return schema
    names = [str(schema.item), str(schema.user), *(feature.name for feature in undecided)]
    frame = _sample(chunks, names)
    if frame is None:
        return schema

    # Two rows make a pair when they are neighbours in this order, with one item and two users.
    items = frame.keys(str(schema.item))
    users = np.broadcast_to(frame.keys(str(schema.user)), frame.size)
    order = np.lexsort((users, items))
    is_pair = (np.diff(items[order]) == 0) & (np.diff(users[order]) != 0)
    is_pair &= items[order][1:] != MISSING_KEY

    about_item = set()
    unrelated = set()
    for feature in undecided:
        agreement, is_judged = _kappa(frame.column(feature.name), order, is_pair)
        if agreement is None:
            continue
        if agreement >= _AGREEMENT:
            about_item.add(feature.name)
        elif feature.of_item and is_judged.sum() >= _ENOUGH_PAIRS:
            # A price may differ in each row, and yet follow its item.
            for column in feature.encode_numbers(frame):
                numbers = column.astype(np.float32)[order]
                correlation = _correlation(numbers[1:][is_judged], numbers[:-1][is_judged])
                agreement = max(agreement, correlation)
            if agreement < _UNRELATED:
                unrelated.add(feature.name)

    schema = read_from_log_alone(schema, unrelated)
    features = [
        replace(feature, of_item=feature.of_item or feature.name in about_item)
        for feature in schema.features
    ]
    return replace(schema, features=features)


def _sample(chunks: Iterable[Chunk], names: list[str]) -> Frame | None:
    tables: list[pa.Table] = []
    for chunk in chunks:
        tables.append(chunk.table)
        if sum(map(len, tables)) >= _SAMPLE_ROWS:
            break
    if not tables:
        return None
    return Frame.of(pa.concat_tables(tables, promote_options="default"), names)


def _kappa(
    column: Column, order: np.ndarray, is_pair: np.ndarray
) -> tuple[float | None, np.ndarray]:
    """Cohen's kappa: 1 when the two rows of a pair always agree, and 0 when only by chance.

    Also returns which pairs had two values to judge by. The kappa is None if they tell nothing.
    """
    values = column.positions(len(order))[order]
    has_value = ~np.fromiter(map(is_blank, column.values), bool)[values]
    is_judged = is_pair & has_value[1:] & has_value[:-1]
    shares = np.bincount(values[has_value]) / max(1, has_value.sum())
    by_chance = float(shares @ shares)
    if not is_judged.any() or by_chance == 1:
        return None, is_judged
    observed = float((np.diff(values) == 0)[is_judged].mean())
    return (observed - by_chance) / (1 - by_chance), is_judged


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    known = ~np.isnan(one + other)
    if known.sum() < 2 or not (one[known].std() and other[known].std()):
        return 0.0
    return float(np.corrcoef(one[known], other[known])[0, 1])

"""What must be known of the data before its rows can be encoded."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.data.frame import Frame, is_blank
from recommender.errors import InputError
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.store.side_tables import SideTable
from training.prepare.inputs import JobInputs, time_columns
from training.prepare.joins import read_from_log_alone
from training.prepare.parent import ParentVersion
from training.prepare.side_tables import over, read_side
from training.read.chunk import BadRow, Chunk
from training.read.times import time_formats

_SAMPLE_ROWS = 100_000
_AGREEMENT = 0.95
# Below this agreement, over at least this many pairs of rows, a value is not about the item.
_UNRELATED, _ENOUGH_PAIRS = 0.2, 100


@dataclass(frozen=True)
class Survey:
    schema: Schema
    sides: list[SideTable]
    bad: list[BadRow]


def survey(spec: JobSpec, inputs: JobInputs, parent: ParentVersion | None) -> Survey:
    schema, sides, bad = inputs.schema, [], []
    unknown = time_columns(spec) - set(schema.time_formats)
    earlier = parent.schema.time_formats if parent else None
    formats = time_formats(inputs.chunks(), unknown & set(schema.columns), earlier)
    for number, (join, info) in enumerate(zip(spec.data.joins, schema.sides, strict=True)):
        field = f"data.joins[{number}]"
        side, chunks, unread = read_side(join, field, inputs.sides[number], info.columns)
        formats = time_formats(chunks, unknown & set(info.columns), earlier) | formats
        own = schema.but(time_formats=formats | schema.time_formats)
        bad += unread + [row for chunk in chunks for row in _unreadable(own, chunk)]
        if len(bad) > spec.data.max_bad_rows:
            raise too_many(bad, spec.data.max_bad_rows)
        side = _blanked(own, side) if bad else side
        if parent and (old := parent.side(info)):
            side = SideTable(over(side.table, old.table))
        sides.append(side)
    schema = schema.but(time_formats=formats | schema.time_formats)
    if parent:
        not_of_item = {f.name for f in parent.schema.features if not f.of_item}
        schema = read_from_log_alone(schema, not_of_item & set(schema.columns))
        return Survey(parent.inherit(schema), sides, bad)
    chunks_ = chain.from_iterable(source.chunks() for source in inputs.logs["train"])
    return Survey(_with_item_columns(schema, chunks_), sides, bad)


def too_many(bad: list[BadRow], limit: int) -> InputError:
    if not limit:
        return InputError(f"{bad[0].message} Mend it, or allow bad rows with `data.max_bad_rows`.")
    return InputError(
        f"more than {limit} rows are bad. The first is {bad[0].message}", "data.max_bad_rows"
    )


def _unreadable(schema: Schema, chunk: Chunk) -> list[BadRow]:
    """Bad values are found here, where their line is known, and not in the rows that join them."""
    frame = Frame.of(chunk.table, schema.feature_columns)
    encode(schema, [f for f in schema.features if set(f.columns) <= set(frame.columns)], frame)
    return Chunk(chunk.table, chunk.file, chunk.lines, unit=chunk.unit).bad_rows(frame.problems)


def _blanked(schema: Schema, side: SideTable) -> SideTable:
    """A bad value has been counted. From here on, in training and serving, it is missing."""
    table = side.table
    for feature in (f for f in schema.features if set(f.columns) <= set(side.columns)):
        encode(schema, [feature], frame := Frame.of(table, feature.columns))
        unreadable = np.isin(np.arange(len(table)), list(frame.problems))
        for name in feature.columns:
            column = pc.if_else(unreadable, None, table[name])
            table = table.set_column(table.column_names.index(name), name, column)
    return SideTable(table)


def _with_item_columns(schema: Schema, chunks: Iterable[Chunk]) -> Schema:
    """A feature in the log describes the item when an item's rows agree on it, as on its genre.

    One that an item's side table has too is about the item, unless its rows plainly do not agree.
    """
    open_ = [
        feature
        for feature in schema.features
        if feature.name in schema.columns and feature.name not in (schema.user, schema.item)
    ]
    if not (schema.recommends and open_ and schema.item in schema.columns):
        return schema
    assert schema.item is not None
    tables: list[pa.Table] = []
    for chunk in chunks:
        tables.append(chunk.table)
        if sum(map(len, tables)) >= _SAMPLE_ROWS:
            break
    if not tables:
        return schema
    names = [schema.item, str(schema.user), *(feature.name for feature in open_)]
    frame = Frame.of(pa.concat_tables(tables, promote_options="default"), names)
    items = frame.keys(schema.item)
    users = np.broadcast_to(frame.keys(str(schema.user)), frame.size)
    order = np.lexsort((users, items))
    # Neighbours in this order that have one item and two users.
    pairs = (np.diff(items[order]) == 0) & (np.diff(users[order]) != 0)
    pairs &= items[order][1:] != MISSING_KEY
    described, unrelated = set(), set()
    for feature in open_:
        column = frame.column(feature.name)
        values = column.positions(frame.size)[order]
        blank = np.fromiter(map(is_blank, column.values), bool)[values]
        judged = pairs & ~blank[1:] & ~blank[:-1]
        shares = np.bincount(values[~blank]) / max(1, (~blank).sum())
        by_chance = float(shares @ shares)
        if not judged.any() or by_chance == 1:
            continue
        # Cohen's kappa: 1 when neighbours always agree, and 0 when they do so only by chance.
        agreement = (float((np.diff(values) == 0)[judged].mean()) - by_chance) / (1 - by_chance)
        if agreement >= _AGREEMENT:
            described.add(feature.name)
        elif feature.of_item and judged.sum() >= _ENOUGH_PAIRS:
            if feature.type == "number":  # a price may differ in each row, and yet follow its item
                numbers = encode(schema, [feature], frame)["numbers"][order, 0]
                agreement = max(agreement, _correlation(numbers[1:][judged], numbers[:-1][judged]))
            if agreement < _UNRELATED:
                unrelated.add(feature.name)
    schema = read_from_log_alone(schema, unrelated)
    features = [f.but(of_item=True) if f.name in described else f for f in schema.features]
    return schema.but(features=features)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    known = ~np.isnan(one + other)
    if known.sum() < 2 or not (one[known].std() and other[known].std()):
        return 0.0
    return float(np.corrcoef(one[known], other[known])[0, 1])

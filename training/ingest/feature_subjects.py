"""Decides whether each feature describes the item, from its `of`, its table or its values."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY
from recommender.config.job import JobSpec
from recommender.data.frame import Column, Frame, is_blank
from recommender.errors import InputError
from recommender.features.schema import Schema
from training.ingest.joins import read_from_log_alone
from training.parent import ParentVersion
from training.read.chunk import Chunk

_SAMPLE_ROWS = 100_000
_AGREEMENT = 0.95
# Below this agreement, over at least this many pairs of rows, a value is not about the item.
_UNRELATED = 0.2
_ENOUGH_PAIRS = 100


def with_subjects(
    spec: JobSpec, schema: Schema, chunks: Iterable[Chunk], parent: ParentVersion | None
) -> Schema:
    """Mark the features that describe the item. A warm start keeps its parent's marks."""
    declared = {name: options.of for name, options in spec.features.items() if options.of}
    logged = set(schema.columns) - {schema.user, schema.item}
    if parent:
        in_context = {feature.name for feature in parent.schema.context_features}
        schema = parent.inherit(read_from_log_alone(schema, in_context & set(schema.columns)))
    else:
        of_item = {name for name, subject in declared.items() if subject == "item"}
        schema = read_from_log_alone(schema, (declared.keys() - of_item) & logged)
        schema = _with_logged_item_features(schema, chunks, declared)
        schema = _marked(schema, of_item & logged)

    for name, subject in declared.items():
        is_of_item = schema.by_name[name].of_item
        if is_of_item != (subject == "item"):
            verdict = "describes" if is_of_item else "does not describe"
            reason = "in the version that `warm_start` names" if parent else "by its side table"
            raise InputError(f"{reason}, it {verdict} the item.", f"features.{name}.of")
    return schema


def _marked(schema: Schema, of_item: Collection[str]) -> Schema:
    features = [
        replace(feature, of_item=feature.of_item or feature.name in of_item)
        for feature in schema.features
    ]
    return replace(schema, features=features)


def _with_logged_item_features(
    schema: Schema, chunks: Iterable[Chunk], declared: Collection[str]
) -> Schema:
    """Mark a logged feature as describing the item if each item's rows agree on it, as on genre.

    A feature that an item side table also has keeps its mark, unless the rows clearly disagree.
    """
    logged = set(schema.columns) - {schema.user, schema.item, *declared}
    undecided = [
        feature for feature in schema.features if feature.name in logged & {*feature.columns}
    ]
    if not (schema.has_catalogue and undecided and schema.item in schema.columns):
        return schema
    names = [str(schema.item), str(schema.user), *(feature.name for feature in undecided)]
    frame = _sample(chunks, names)
    if frame is None:
        return schema

    # A pair is two adjacent rows in this order that have the same item and different users.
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
            # A price may differ in each row, and still be correlated within an item.
            for column in feature.encode_numbers(frame):
                numbers = column.astype(np.float32)[order]
                correlation = _correlation(numbers[1:][is_judged], numbers[:-1][is_judged])
                agreement = max(agreement, correlation)
            if agreement < _UNRELATED:
                unrelated.add(feature.name)

    return _marked(read_from_log_alone(schema, unrelated), about_item)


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
    """Return Cohen's kappa over the pairs, and a mask of the pairs in which both rows have values.

    Kappa is 1 if the two rows of a pair always agree, and 0 if they agree only by chance. It is
    None if no pair has values or the column is constant.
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

"""Decides which table supplies a column when the log and side tables share a column name."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from recommender.config.job import JobSpec
from recommender.errors import InputError, quoted
from recommender.features.schema import Schema


def resolve_joins(spec: JobSpec, schema: Schema, used: Collection[str]) -> Schema:
    """Resolve shared column names, and mark item features. `used` are the job's named columns."""
    schema = _with_shadowed_columns(spec, schema)
    _refuse_two_meanings(schema, used)
    return _with_item_features(schema)


def read_from_log_alone(schema: Schema, names: Collection[str]) -> Schema:
    """Return the schema with `names` read only from the log, and not from any item side table.

    This is for logged features that merely share their name with an item column.
    """
    sides = list(schema.sides)
    for number in schema.item_sides:
        side = sides[number]
        shadowed = [name for name in side.columns if name in names or name in side.shadowed]
        sides[number] = replace(side, shadowed=shadowed)
    return _with_item_features(replace(schema, sides=sides))


def _with_item_features(schema: Schema) -> Schema:
    about_item = {name for number in schema.item_sides for name in schema.sides[number].joined}
    about_item -= {str(schema.user), *(feature.name for feature in schema.derived_features)}
    features = [
        replace(feature, of_item=feature.name in about_item or feature.name == schema.item)
        for feature in schema.features
    ]
    return replace(schema, features=features)


def join_notes(spec: JobSpec, schema: Schema) -> Iterator[str]:
    made_from_the_log = len(schema.sides) - len(spec.data.joins)
    for number, side in enumerate(schema.sides[made_from_the_log:]):
        for name in side.shadowed:
            yield f"{quoted(name)} is read from the log alone, not from `data.joins[{number}]`."
        for name in side.joined:
            if name in schema.columns and name in schema.feature_columns:
                yield f"{quoted(name)} is read from the log, and `data.joins[{number}]` fills gaps."


def _with_shadowed_columns(spec: JobSpec, schema: Schema) -> Schema:
    """Hide the side table columns that have the name of one of the log's role columns.

    The user, item, label, weight, time and so on are facts about one event. A column of the same
    name in a user or item table means something else: an item's uploader, its mean rating, or its
    weight in grams.
    """
    roles = {spec.user, spec.item, spec.order_column, spec.basket, *spec.label_columns}
    roles |= {role.column for role in (spec.weight, spec.event) if role}
    logged_roles = roles & set(schema.columns)
    reached = {spec.user, spec.item}
    sides = []
    for side in schema.sides:
        if side.key in reached:
            side = replace(side, shadowed=[name for name in side.columns if name in logged_roles])
            reached |= set(side.joined)
        sides.append(side)
    return replace(schema, sides=sides)


def _refuse_two_meanings(schema: Schema, used: Collection[str]) -> None:
    """Raise InputError if a used column is in both an item side table and another side table.

    A `country` of both users and items would mean one thing in training and another in serving.
    """
    first_giver: dict[str, int] = {}
    for number, side in enumerate(schema.sides):
        for name in side.joined:
            first = first_giver.setdefault(name, number)
            if name in used and (first in schema.item_sides) != (number in schema.item_sides):
                raise InputError(
                    f"has a column {quoted(name)}, as `data.joins[{first}]` has, and only one of "
                    "the two tables is about the item. Rename one of the columns.",
                    f"data.joins[{number}]",
                )

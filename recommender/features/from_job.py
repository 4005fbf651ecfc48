"""The schema that a job file describes, before any data has been read."""

from contextlib import suppress
from dataclasses import replace

from recommender.config.job import MAX_COUNTS, FeatureOptions, JobSpec
from recommender.config.messages import not_one_of, parse
from recommender.config.section import Section, unknown_key
from recommender.data.dominance import NO_PERSON
from recommender.data.event_names import is_known
from recommender.data.values import parse_binary
from recommender.errors import InputError, quoted
from recommender.features.derived import CountEncoder, DerivedEncoder
from recommender.features.encoder import Feature
from recommender.features.registry import FEATURE_TYPES, feature_type, feature_type_names
from recommender.features.schema import EventSettings, Schema, Target


def schema_of(spec: JobSpec, default_dim: int) -> Schema:
    """Build a job's schema. Raise InputError if features' options or names conflict."""
    all_options = spec.all_features()
    tables = _table_names(all_options)
    dims = {tables[name]: options.dim for name, options in all_options.items() if options.dim}

    features = []
    for name, options in all_options.items():
        encoder = _encoder_type(name, options)
        given = _type_options(name, encoder, options).model_dump()
        given |= {"table": tables[name], "dim": dims.get(tables[name], default_dim)}
        if "timezone" in given:
            given["timezone"] = _time_setting(spec, name, "timezone") or given["timezone"]
        settings = encoder.Settings.model_validate(given)
        features.append(encoder(name, settings, of_item=name == spec.item))
        unused = options.model_fields_set & encoder.table_keys
        if unused and not features[-1].slots:
            raise InputError(
                "does not apply, as this feature has no table.", f"features.{name}.{min(unused)}"
            )
    _check_derived_names(features)
    _check_counts_and_crosses(spec, features)
    for role, column in (("user", spec.user), ("item", spec.item)):
        if column and all_options[column].type != "id":
            raise InputError(f"the {role} must have type id.", f"features.{column}")
        if column and all_options[column].of not in (None, role):
            raise InputError(f"this column is the job's `{role}`.", f"features.{column}.of")

    return Schema(
        task=spec.main_task,
        features=features,
        user=spec.user,
        item=spec.item,
        targets=_targets(spec),
        missing=spec.data.format.missing,
        decimal=spec.data.format.decimal,
        time_formats=given_time_formats(spec),
        events=_event_settings(spec),
        item_time=spec.item_time.column if spec.item_time else None,
        visitor=spec.visitor,
        variant_of=spec.variant_of,
        list_column=spec.list_column,
        position=spec.position if spec.label_conditions else None,
        placeholders=[] if "placeholder_users" in spec.data.allow else NO_PERSON,
    )


def _targets(spec: JobSpec) -> list[Target]:
    if spec.label:
        return [Target(None, "binary" if spec.task == "binary" else "regression", spec.label)]
    return [Target(name, label.task, label.condition) for name, label in spec.labels.items()]


def _event_settings(spec: JobSpec) -> EventSettings:
    label = next(iter(spec.label_conditions.values()), None)
    # With a threshold such as `at_least: 4`, a negative is not an impression: the user interacted
    # with the item and gave it a low rating.
    is_rating = label is not None and label.has_bounds and label.at_least != 1
    settings = EventSettings(
        repeats=spec.repeats,
        weights=spec.event.weights if spec.event else {},
        negatives_are_impressions=spec.main_task == "binary" and not is_rating,
        marks_stored_events=spec.order is not None,
    )
    if not spec.has_time_or_order and (spec.data.valid or spec.data.test):
        return settings  # `split.column` is read only in the training files, not in the others
    return replace(
        settings,
        order_column=spec.order_column,
        timezone=clock_timezone(spec),
        keeps_repeats=spec.has_time_or_order,
    )


def clock_timezone(spec: JobSpec) -> str | None:
    """Return the time zone of the job's timestamps, or None if its rows have no timestamps."""
    if spec.order or not spec.order_column:
        return None
    return _time_setting(spec, spec.order_column, "timezone") or "UTC"


def earliest_timezone(spec: JobSpec | None) -> str:
    """Return the time zone in which a timestamp without an offset is the earliest instant.

    Unless the job states a zone, its times may be local ones, up to 14 hours ahead of UTC.
    """
    stated = spec and spec.order_column and _time_setting(spec, spec.order_column, "timezone")
    return stated or "Etc/GMT-14"  # these names have the opposite sign


def _time_setting(spec: JobSpec, column: str, key: str) -> str | None:
    """Return a column's time `format` or `timezone`, from the job's `time` or from its feature.

    A column may be both the job's `time` and a `time` feature. A setting in either applies to both.
    """
    given = set()
    if spec.time and spec.time.column == column and key in spec.time.model_fields_set:
        given.add(getattr(spec.time, key))
    if column in spec.features:
        given.add(spec.features[column].other_keys.get(key))
    given.discard(None)
    if len(given) > 1:
        raise InputError(f"differs from `features.{column}.{key}`.", f"time.{key}")
    return given.pop() if given else None


def given_time_formats(spec: JobSpec) -> dict[str, str]:
    """Return the time formats that the job file gives, by column. The others are inferred."""
    columns = [*spec.features, *([spec.time.column] if spec.time else [])]
    formats = {name: _time_setting(spec, name, "format") for name in columns}
    if spec.item_time and spec.item_time.format:
        formats[spec.item_time.column] = spec.item_time.format
    return {name: form for name, form in formats.items() if form}


def _encoder_type(name: str, options: FeatureOptions) -> type[Feature]:
    if options.type not in FEATURE_TYPES and options.type not in feature_type_names():
        raise InputError(not_one_of(options.type, feature_type_names()), f"features.{name}.type")
    return feature_type(options.type)


def _type_options(name: str, encoder: type[Feature], options: FeatureOptions) -> Section:
    field = f"features.{name}"
    applicable = {"type", "of", *encoder.table_keys, *encoder.Options.model_fields}
    known = [*FeatureOptions.model_fields, *encoder.Options.model_fields]
    known += [key for other in FEATURE_TYPES.values() for key in other.Options.model_fields]
    for key in options.other_keys:
        if key not in known:
            raise InputError(unknown_key(key, known), field)
    given = options.model_dump(exclude_unset=True, exclude_none=True)
    inapplicable = given.keys() - applicable
    if inapplicable:
        message = f"{min(inapplicable)!r} does not apply to a feature of type {options.type}."
        raise InputError(message, field)
    type_keys = {key: value for key, value in given.items() if key in options.other_keys}
    return parse(encoder.Options, type_keys, field)


def _table_names(features: dict[str, FeatureOptions]) -> dict[str, str]:
    """Return each feature's table name. A `table` that names a feature is followed to its table."""
    named = {name: options.table or name for name, options in features.items()}
    tables: dict[str, str] = {}
    for name in features:
        chain: dict[str, None] = {}
        link = name
        while link in named and link not in chain and link not in tables:
            chain[link] = None
            link = named[link]
        # Features that name one another in a cycle take the name at which the cycle closed.
        tables |= dict.fromkeys(chain, tables.get(link, link))
    return tables


def _check_counts_and_crosses(spec: JobSpec, features: list[Feature]) -> None:
    types = {feature.name: feature.type_name for feature in features}
    if sum(isinstance(feature, CountEncoder) for feature in features) > MAX_COUNTS:
        raise InputError(f"may have at most {MAX_COUNTS} of type count.", "features")
    for feature in features:
        if not isinstance(feature, DerivedEncoder):
            continue
        field = f"features.{feature.name}"
        if spec.main_task == "retrieval":
            raise InputError(f"a {feature.type_name} applies only to a job with a label.", field)
        if spec.features[feature.name].of:
            raise InputError(f"does not apply to a {feature.type_name}.", f"{field}.of")
        for name in feature.sources:
            if types[name] != "id":
                message = f"reads only ids, and {quoted(name)} is of type {types[name]}."
                raise InputError(message, field)
        if isinstance(feature, CountEncoder):
            if not (spec.user and spec.item and spec.time):
                raise InputError("a count needs the job's `user`, `item` and `time`.", field)
            if feature.settings.event and spec.main_task != "binary":
                raise InputError("needs a binary label, whose values it names.", f"{field}.event")
            if spec.reads_types_as_labels:
                _check_event_names(feature.settings.event, spec.label_columns[0], f"{field}.event")


def _check_event_names(names: list[str], label: str, field: str) -> None:
    """Refuse unknown event names for a 0/1 label, where they would count the positive rows."""
    for name in names:
        with suppress(ValueError):
            parse_binary(name)
            continue
        if name != label and not is_known(name):
            message = (
                f"{quoted(name)} is no value of a label of 0 and 1. Use 1, 0, click or impression."
            )
            raise InputError(message, field)


def _check_derived_names(features: list[Feature]) -> None:
    """Refuse a feature whose name clashes with another feature's slot, such as `at.hour`."""
    derived = {}
    plain = []
    for feature in features:
        for slot in feature.slots:
            if slot.name == feature.name:
                plain.append(slot)
            else:
                derived[slot.name] = (feature, slot.dim)

    for slot in plain:
        field = f"features.{slot.name}"
        if slot.name in derived:
            owner, _ = derived[slot.name]
            part = f"a part of the {owner.type_name} feature {quoted(owner.name)}"
            raise InputError(f"is the name of {part}. Rename the column.", field)
        if slot.table in derived:
            _, dim = derived[slot.table]
            if dim != slot.dim:
                message = f"must be {dim}, as that of the table {quoted(slot.table)} is."
                raise InputError(message, f"{field}.dim")

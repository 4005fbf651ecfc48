"""Opens a job's files, and checks that they have the columns that it names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recommender.config.filters import alternatives, conditions_in
from recommender.config.job import JobSpec, Query
from recommender.data.frame import fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import compares_times
from recommender.features.schema import Schema, SideInfo
from recommender.models.family import AnyFamily
from recommender.models.registry import family_of
from training.ingest.joins import resolve_joins
from training.ingest.live_snapshot import LiveSnapshot
from training.ingest.recorded_events import LogSource, RecordedEvents
from training.read.chunk import Chunk
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.staging import Staging, headers_only
from training.read.unnest import Unnester
from training.table_options import table_options

_SENT_WITH_EVENTS = {"features", "label", "labels", "weight", "value", "position"}
_SENT_WITH_EVENTS |= {"item_time", "variant_of", "list"}
PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class JobInputs:
    """A job's model family and its open files. The schema holds only what the headers reveal."""

    family: AnyFamily
    logs: dict[str, list[LogSource]]
    """The sources of each part: train, valid and test. Recorded events come last in train."""
    sides: list[list[FileSource]]
    root: DataRoot
    live: LiveSnapshot | None
    """The snapshot of the live log, or None if the job is only being checked."""

    def chunks(self, part: str | None = None) -> Iterator[Chunk]:
        """Yield the chunks of one part's sources, or by default those of all parts."""
        for name in [part] if part else self.logs:
            for source in self.logs[name]:
                yield from source.chunks()


def named_columns(spec: JobSpec, schema: Schema) -> dict[str, str]:
    """Return each column that the job needs, with the first job file key that names it."""
    mentions = [(spec.user, "user"), (spec.item, "item")]
    mentions += [(spec.visitor, "visitor"), (spec.variant_of, "variant_of")]
    mentions += [(label.column, key) for key, label in spec.label_conditions.items()]
    if spec.weight:
        mentions.append((spec.weight.column, "weight"))
    for name in spec.features:
        mentions += schema.by_name[name].columns.items()
    for feature in schema.derived_features:
        mentions += [(name, f"features.{feature.name}") for name in feature.sources]
    if spec.data.unnest:
        mentions += [(name, "data.unnest.columns") for name in spec.data.unnest.columns]
        mentions.append((spec.data.unnest.chosen, "data.unnest.chosen"))
    for number, clause in enumerate(spec.data.filter):
        mentions += [
            (each.column, f"data.filter[{number}].column") for each in alternatives(clause)
        ]
    for number, join in enumerate(spec.data.joins):
        log_key, _ = join.keys
        mentions.append((log_key, f"data.joins[{number}].key"))
    mentions += event_columns(spec)

    named: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for column, key in mentions:
        if column and column not in named:
            twin = spellings.setdefault(fold(column), column)
            if twin != column:
                raise InputError(f"{quoted(column)} is spelt {quoted(twin)} in {named[twin]}.", key)
            named[column] = key
    return named


def event_columns(spec: JobSpec) -> list[tuple[str | None, str]]:
    """Return the columns that say when an event happened and what it was, with their job keys."""
    return [
        (spec.time.column if spec.time else None, "time"),
        (spec.order, "order"),
        (spec.data.split.column, "data.split.column"),
        (spec.basket, "basket"),
        (spec.event_id, "event_id"),
        (spec.item_time.column if spec.item_time else None, "item_time"),
        (spec.value, "value"),
        (spec.position, "position"),
        (spec.list_column, "list"),
        (spec.data.fill_down, "data.fill_down"),
        (spec.event.column if spec.event else None, "event.column"),
    ]


def time_columns(spec: JobSpec, schema: Schema) -> set[str]:
    columns = {feature.name for feature in schema.features if feature.value_kind == "time"}
    for condition in [*conditions_in(spec.data.filter), *spec.label_conditions.values()]:
        if compares_times(condition):
            columns.add(condition.column)
    if spec.order_column and not spec.order:
        columns.add(spec.order_column)
    return columns | ({schema.item_time} if schema.item_time else set())


def numeric_columns(spec: JobSpec, schema: Schema) -> set[str]:
    """Return the columns that are read as numbers, in which a comma may be a decimal mark."""
    columns = {each.column for each in conditions_in(spec.data.filter) if each.has_bounds}
    columns.update(spec.label_columns)
    if spec.weight:
        columns.add(spec.weight.column)
    if spec.order:
        columns.add(spec.order)
    columns -= set(schema.by_name)
    columns |= {feature.name for feature in schema.features if feature.value_kind == "number"}
    return columns - time_columns(spec, schema)


def check_job(spec: JobSpec) -> AnyFamily:
    """Run every check of a job that needs no data, and return its model family."""
    family = family_of(spec.check())
    _require_distinct_roles(spec)
    table_options(spec, family)
    named_columns(spec, family.schema)
    return family


def _require_distinct_roles(spec: JobSpec) -> None:
    """Refuse an id as the time or the weight. Numeric ids would be read without any error."""
    ids = {spec.user: "user", spec.item: "item"}
    labels = dict.fromkeys(spec.label_columns, "label")
    roles = [
        ("time", spec.time and spec.time.column, ids | labels),
        ("order", spec.order, ids | labels),
        ("event.column", spec.event and spec.event.column, ids),
        ("weight", spec.weight and spec.weight.column, ids),
    ]
    for key, column, taken in roles:
        if column and column in taken:
            raise InputError(f"must be another column than `{taken[column]}`.", key)


def check_inputs(spec: JobSpec, root: DataRoot) -> None:
    """Check the job against its files' headers, and raise InputError for any mistake."""
    with headers_only(root) as staging:
        open_inputs(spec, staging)


def open_inputs(spec: JobSpec, staging: Staging, live: LiveSnapshot | None = None) -> JobInputs:
    """Open and check the job's sources. They can be read until `staging` exits."""
    family = check_job(spec)
    named = named_columns(spec, family.schema)
    options = ReadOptions(spellings=list(named), numeric=numeric_columns(spec, family.schema))
    side_sources, side_infos = _open_sides(spec, staging, options)
    if spec.catalogue == "table" and not any(side.key == spec.item for side in side_infos):
        raise InputError("`table` needs a join whose key is the job's `item`.", "catalogue")
    logs = _open_logs(spec, staging, options, named, side_infos, live)
    staging.end_snapshots()
    schema = replace(family.schema, columns=_union(logs["train"]), sides=side_infos)
    family = family.with_schema(resolve_joins(spec, schema, named))
    return JobInputs(family, logs, side_sources, staging.root, live)


def _open_sides(
    spec: JobSpec, staging: Staging, options: ReadOptions
) -> tuple[list[list[FileSource]], list[SideInfo]]:
    side_sources = []
    infos = []
    for number, join in enumerate(spec.data.joins):
        log_key, side_key = join.keys
        needed = {side_key: f"data.joins[{number}].key"}
        if join.updated:
            needed[join.updated.column] = f"data.joins[{number}].updated"
        if join.fill_down:
            needed[join.fill_down] = f"data.joins[{number}].fill_down"
        options = replace(options, format=join.format, columns=join.columns, expected=needed)
        sources = _sources(staging, join.path, options, f"data.joins[{number}].path")
        for source in sources:
            _require(source, needed, [])
        columns = [name for name in _union(sources) if name not in (side_key, log_key)]
        side_sources.append(sources)
        infos.append(SideInfo(log_key, side_key, columns))
    return side_sources, infos


def _open_logs(
    spec: JobSpec,
    staging: Staging,
    options: ReadOptions,
    named: dict[str, str],
    sides: list[SideInfo],
    live: LiveSnapshot | None,
) -> dict[str, list[LogSource]]:
    # A join's key column must exist before the join: in the log, or in an earlier side table.
    joined: list[str] = []
    keys_from_log = set()
    for side in sides:
        if side.key not in joined:
            keys_from_log.add(side.key)
        joined += side.columns
    needed = {
        name: key for name, key in named.items() if name not in joined or name in keys_from_log
    }

    options = replace(
        options,
        format=spec.data.format,
        columns=spec.data.columns,
        expected=needed,
        unnester=Unnester.of(spec),
    )
    logs: dict[str, list[FileSource]] = {"train": []}
    for part in PARTS:
        paths = getattr(spec.data, part)
        if not paths:
            continue
        logs[part] = _sources(staging, paths, options, f"data.{part}")
        options = replace(options, spellings=[*_union(logs["train"]), *named])
        required = dict(needed)
        if spec.weight and part != "train":
            required.pop(spec.weight.column, None)
        for source in logs[part]:
            _require(source, required, joined)
    _refuse_overlap(logs)
    recorded = []
    if spec.data.events:
        # A filter or a join on a column that events lack does not apply to them.
        sent = [name for name, key in needed.items() if key.split(".")[0] in _SENT_WITH_EVENTS]
        recorded.append(RecordedEvents(spec, live.events_file if live else None, sent))
    if not logs["train"]:
        _require_of_events(recorded[0], needed)
    return {part: [*files, *(recorded if part == "train" else ())] for part, files in logs.items()}


def _require_of_events(events: RecordedEvents, names: dict[str, str]) -> None:
    sent = set(events.columns) - events.never_sent()
    for name, key in names.items():
        if name not in sent and key not in ("event_id", "visitor", "list"):
            message = f"recorded events have no {quoted(name)}, and no file or side table gives it."
            raise InputError(message, key)


def _sources(
    staging: Staging, paths: list[str | Query], options: ReadOptions, key: str
) -> list[FileSource]:
    sources = []
    for file in staging.files(paths, key, options.format.sheet, options.expected):
        source = FileSource(file, options)
        if source.columns:  # an empty file, such as a day without events, is not an error
            sources.append(source)
            options = replace(options, spellings=list({*source.columns, *options.spellings}))
    if not sources:
        raise InputError(f"{quoted(paths[0])} is empty.", key)
    return sources


def _union(sources: Sequence[LogSource]) -> list[str]:
    return list(dict.fromkeys(name for source in sources for name in source.columns))


def _require(source: FileSource, names: dict[str, str], others: list[str]) -> None:
    """Raise InputError if the file lacks one of `names`. `others` are extra names to suggest."""
    for name, key in names.items():
        if name not in source.columns:
            hint = suggest(name, [*source.columns, *source.other_paths, *others])
            if not set(names) & set(source.columns) and not hint.endswith("?"):
                hint += " If the file has no header, name its `columns`."
            raise InputError(f"{source.file.name} has no column {quoted(name)}. {hint}", key)


def _refuse_overlap(logs: dict[str, list[FileSource]]) -> None:
    trained = {source.file.identity for source in logs["train"]}
    for part in ("valid", "test"):
        for source in logs.get(part, []):
            if source.file.identity in trained:
                raise InputError(f"{source.file.name} is a training file too.", f"data.{part}")

"""Opens a job's files, and checks that they have the columns that it names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from recommender.config.job import JobSpec
from recommender.data.frame import fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import compares_times
from recommender.features.schema import Schema, SideInfo
from training.prepare.joins import resolve_joins
from training.read.chunk import Chunk
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.settings import table_options

PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class JobInputs:
    schema: Schema
    logs: dict[str, list[FileSource]]
    sides: list[list[FileSource]]

    def chunks(self) -> Iterator[Chunk]:
        for source in chain(*self.logs.values()):
            yield from source.chunks()


def named_columns(spec: JobSpec) -> dict[str, str]:
    """Each column that the job needs, with the first key that names it."""
    pairs: list[tuple[str | None, str]] = [(spec.user, "user"), (spec.item, "item")]
    pairs += [(spec.label.column, "label")] if spec.label else []
    pairs += [(spec.weight.column, "weight")] if spec.weight else []
    for own, options in spec.features.items():
        pairs += [(own, f"features.{own}"), (options.weights, f"features.{own}.weights")]
    pairs += [(c.column, f"data.filter[{n}].column") for n, c in enumerate(spec.data.filter)]
    pairs += [(join.keys[0], f"data.joins[{n}].key") for n, join in enumerate(spec.data.joins)]
    pairs += [(spec.data.split.column, "data.split.column")]
    named: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for name, key in pairs:
        if name and name not in named:
            twin = spellings.setdefault(fold(name), name)
            if twin != name:
                raise InputError(f"{quoted(name)} is spelt {quoted(twin)} in {named[twin]}.", key)
            named[name] = key
    return named


def time_columns(spec: JobSpec) -> set[str]:
    conditions = [*spec.data.filter, *([spec.label] if spec.label else [])]
    columns = {name for name, options in spec.features.items() if options.type == "time"}
    columns |= {condition.column for condition in conditions if compares_times(condition)}
    return columns | ({spec.data.split.column} if spec.data.split.column else set())


def numeric_columns(spec: JobSpec) -> set[str]:
    features = spec.all_features()
    columns = {c.column for c in spec.data.filter if (c.at_least, c.at_most) != (None, None)}
    columns |= {role.column for role in (spec.label, spec.weight) if role}
    columns = (columns - set(features)) | {n for n, o in features.items() if o.type == "number"}
    return columns - time_columns(spec)


def open_inputs(spec: JobSpec, root: DataRoot) -> JobInputs:
    """Reads no more than headers."""
    schema, named = Schema.of(spec), named_columns(spec)
    schema.check_names()
    table_options(spec, schema)
    general = ReadOptions(spellings=list(named), numeric=numeric_columns(spec))
    sides, infos = [], list[SideInfo]()
    for number, join in enumerate(spec.data.joins):
        key, own_key = join.keys
        reading = replace(general, format=join.format, columns=join.columns, expected=[own_key])
        sources = _sources(root, join.path, reading, f"data.joins[{number}].path")
        for source in sources:
            _require(source, {own_key: f"data.joins[{number}].key"}, [])
        columns = [name for name in _union(sources) if name not in (own_key, key)]
        sides.append(sources)
        infos.append(SideInfo(key=key, own_key=own_key, columns=columns))
    joined = [name for info in infos for name in info.columns]
    # A join's key must be there before the join: in the log, or in an earlier side table.
    keys = {i.key for n, i in enumerate(infos) if all(i.key not in e.columns for e in infos[:n])}
    needed = {name: key for name, key in named.items() if name not in joined or name in keys}
    reading = replace(general, format=spec.data.format, columns=spec.data.columns, expected=needed)
    logs: dict[str, list[FileSource]] = {}
    for part in PARTS:
        if paths := getattr(spec.data, part):
            logs[part] = _sources(root, paths, reading, f"data.{part}")
            reading = replace(reading, spellings=[*_union(logs["train"]), *named])
            optional = [spec.weight.column] if spec.weight and part != "train" else []
            for source in logs[part]:
                _require(source, {k: v for k, v in needed.items() if k not in optional}, joined)
    _refuse_overlap(logs)
    schema = schema.but(columns=_union(logs["train"]), sides=infos)
    return JobInputs(resolve_joins(spec, schema, named), logs, sides)


def _sources(root: DataRoot, paths: list[str], reading: ReadOptions, key: str) -> list[FileSource]:
    sources = []
    for file in root.files(paths, key):
        if (source := FileSource(file, reading)).columns:  # an empty day is no error
            sources.append(source)
            reading = replace(reading, spellings=list({*source.columns, *reading.spellings}))
    if not sources:
        raise InputError(f"{quoted(paths[0])} is empty.", key)
    return sources


def _union(sources: list[FileSource]) -> list[str]:
    return list(dict.fromkeys(name for source in sources for name in source.columns))


def _require(source: FileSource, names: dict[str, str], others: list[str]) -> None:
    for name, key in names.items():
        if name not in source.columns:
            hint = suggest(name, [*source.columns, *others])
            if not set(names) & set(source.columns) and not hint.endswith("?"):
                hint += " If the file has no header, name its `columns`."
            raise InputError(f"{source.file.name} has no column {quoted(name)}. {hint}", key)


def _refuse_overlap(logs: dict[str, list[FileSource]]) -> None:
    trained = {source.file.path for source in logs["train"]}
    for part in PARTS[1:]:
        for source in logs.get(part, []):
            if source.file.path in trained:
                raise InputError(f"{source.file.name} is a training file too.", f"data.{part}")

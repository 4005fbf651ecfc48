"""Opens files that a stored version will score or be evaluated on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from recommender.config.job import Format, JobSpec
from recommender.errors import InputError, quoted
from recommender.features.from_job import given_time_formats
from recommender.features.schema import Schema
from recommender.tasks import HERE
from training.ingest.fill_down import fill_down
from training.ingest.inputs import numeric_columns
from training.read.columnar import is_columnar
from training.read.datafile import DataFile
from training.read.source import FileSource, ReadOptions
from training.read.staging import Staging
from training.read.text import encoding_of
from training.read.times import time_formats
from training.read.unnest import Unnester


def open_for_version(
    staging: Staging, path: str, key: str, spec: JobSpec, schema: Schema, needed: Sequence[str]
) -> list[FileSource]:
    """Open the non-empty files that `path` matches. `key` is the path's name in error messages."""
    files = staging.files([path], key, expected=needed)
    opened = [_open(file, spec, schema, needed) for file in files]
    sources = [source for source in opened if source.columns]
    if not sources:
        raise InputError(f"{quoted(path)} is empty.", key)
    fill_down(HERE, sources, spec.data.fill_down, [spec.item, spec.event_id])
    return sources


def _open(file: DataFile, spec: JobSpec, schema: Schema, needed: Sequence[str]) -> FileSource:
    """Open a file by its own header if it has one, or else with the training files' format.

    Raise InputError unless the file is empty or has at least one of the `needed` columns.
    """
    training_format = spec.data.format
    with_header = ReadOptions(
        format=Format(missing=training_format.missing, encoding=_encoding(file, training_format)),
        expected=needed,
        spellings=schema.all_columns,
        numeric=numeric_columns(spec, schema),
        unnester=Unnester.of(spec),
    )
    as_in_training = replace(with_header, format=training_format, columns=spec.data.columns)

    for options in (with_header, as_in_training):
        try:
            source = FileSource(file, options, usual_decimal=training_format.decimal)
        except InputError:
            if options is with_header and spec.data.columns:
                continue  # its first row is not a header
            raise
        if not source.columns or set(needed) & set(source.columns):
            return source
    names = ", ".join(map(quoted, needed))
    raise InputError(f"{file.name} has none of the model's columns: {names}.")


def with_time_formats(
    spec: JobSpec, schema: Schema, sources: Sequence[FileSource], columns: set[str]
) -> Schema:
    """Return the schema with the time formats of these files, which may differ from training."""
    chunks = chain.from_iterable(source.chunks() for source in sources)
    undecided = columns - set(given_time_formats(spec))
    formats = schema.time_formats | time_formats(chunks, undecided, schema.time_formats)
    return schema if formats == schema.time_formats else replace(schema, time_formats=formats)


def _encoding(file: DataFile, training_format: Format) -> str | None:
    """Return the training files' encoding if this file's cannot be detected, or else None."""
    if training_format.encoding is not None and not is_columnar(file):
        try:
            encoding_of(file, None)
        except InputError:
            return training_format.encoding
    return None

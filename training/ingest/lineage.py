"""Keeps a model's rows on the same side of the random split from one job to the next.

The split hashes a row's values. A later job hashes the same columns as an earlier version, read in
the same way, so that a new column or feature moves no training row into the validation rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.data.frame import fold
from recommender.errors import quoted
from recommender.features.schema import HashedColumn, RowHashing, Schema
from recommender.store.manifest import DamagedError, Manifest
from training.ingest.inputs import numeric_columns


@dataclass(frozen=True)
class SplitBasis:
    """The hashing that decides which side of the random split a row falls on."""

    hashing: RowHashing
    note: str | None = None
    """A warning for the job's report, if some rows could not be kept on their side."""


def split_basis(spec: JobSpec, schema: Schema, earlier_versions: Iterable[Path]) -> SplitBasis:
    """Return the hashing of the first of `earlier_versions` that was also split at random.

    If there is none, or it cannot be reused, return this job's own hashing.
    """
    todays = hashing_of(spec, schema)
    earlier = _first_split_alike(spec, schema, earlier_versions)
    if earlier is None:
        return SplitBasis(todays)
    version = earlier.result.version
    if earlier.spec.data.split.seed != spec.data.split.seed:
        return SplitBasis(todays, _leak_note("`split.seed` has changed", version))
    note = None
    if sum(spec.data.shares) > sum(earlier.spec.data.shares):
        note = _leak_note("A larger share is held out", version)
    if not schema.has_label:  # interactions are hashed by the user and the item alone
        return SplitBasis(todays, note)

    inherited = earlier.data.row_hashing
    assert inherited is not None
    by_name = {fold(column.name): column for column in todays.columns}
    columns = []
    for old in inherited.columns:
        new = by_name.get(fold(old.name))
        if new is None:
            cause = f"The log no longer has the column {quoted(old.name)}, which the split used"
            return SplitBasis(todays, _leak_note(cause, version))
        separator = _as_written_now(old.separator, new.separator)
        pattern = _as_written_now(old.time_pattern, new.time_pattern)
        columns.append(replace(old, name=new.name, separator=separator, time_pattern=pattern))
    decimal = _as_written_now(inherited.decimal, todays.decimal)
    return SplitBasis(replace(inherited, columns=columns, decimal=decimal), note)


def _as_written_now(old: str | None, new: str | None) -> str | None:
    """Return `new` if both jobs give a format: a change means that the file was rewritten.

    Otherwise return `old`.
    """
    return new if old and new else old


def hashing_of(spec: JobSpec, schema: Schema) -> RowHashing:
    """Return the hashing that covers every column of the log, as this job reads it."""
    numeric = numeric_columns(spec, schema)
    columns = []
    for name in schema.columns:
        time_format = schema.time_formats.get(name, "")
        pattern = time_format if "%" in time_format else None
        columns.append(HashedColumn(name, schema.separator(name), pattern, name in numeric))
    return RowHashing(columns, schema.missing, schema.decimal)


def _first_split_alike(spec: JobSpec, schema: Schema, versions: Iterable[Path]) -> Manifest | None:
    if not _splits_at_random(spec):
        return None
    for folder in versions:
        try:
            manifest = Manifest.read(folder)
        except DamagedError:
            continue
        if bool(manifest.data.targets) == schema.has_label and _splits_at_random(manifest.spec):
            return manifest
    return None


def _splits_at_random(spec: JobSpec) -> bool:
    return spec.split_by == "random" and any(spec.data.shares)


def _leak_note(cause: str, version: int) -> str:
    return (
        f"{cause}, so version {version} has trained on some of the rows that are now held out. "
        "Its score on them is too good, and so is that of a warm start from it."
    )

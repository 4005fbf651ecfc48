"""Keeps a model's rows on their side of the random split from one job to the next.

The split hashes a row's values. A later job hashes the columns that an earlier version did, read
the same way, so that a new column or feature moves no training row into the validation rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from recommender.config.job import Data, JobSpec
from recommender.data.frame import fold
from recommender.errors import quoted
from recommender.features.schema import HashedColumn, RowHashing, Schema
from recommender.store.manifest import DamagedError, Manifest
from training.prepare.inputs import numeric_columns


@dataclass(frozen=True)
class SplitBasis:
    """What decides a row's side."""

    hashing: RowHashing
    note: str | None = None
    """Says so when rows could not be kept on their side."""


def split_basis(spec: JobSpec, schema: Schema, earlier_versions: Iterable[Path]) -> SplitBasis:
    """Follows the first of `earlier_versions` that was split at random, as this job is."""
    todays = own_hashing(spec, schema)
    earlier = _first_split_alike(spec, earlier_versions)
    if earlier is None:
        return SplitBasis(todays)
    version = earlier.result.version
    earlier_spec = JobSpec.model_validate(earlier.job)
    earlier_data = earlier_spec.data
    if earlier_data.split.seed != spec.data.split.seed:
        return SplitBasis(todays, _leak_note("`split.seed` has changed", version))
    note = None
    if sum(spec.data.shares) > sum(earlier_data.shares):
        note = _leak_note("A larger share is held out", version)
    if spec.task == "retrieval":  # which hashes only the user and the item
        return SplitBasis(todays, note)

    by_name = {fold(column.name): column for column in todays.columns}
    columns = []
    inherited = earlier.model.row_hashing or own_hashing(earlier_spec, earlier.model)
    for old in inherited.columns:
        new = by_name.get(fold(old.name))
        if new is None:
            cause = f"The log no longer has the column {quoted(old.name)}, which the split used"
            return SplitBasis(todays, _leak_note(cause, version))
        # Where both jobs say how a column is written and differ, the file has been rewritten.
        separator = old.separator and (new.separator or old.separator)
        pattern = old.time_pattern and (new.time_pattern or old.time_pattern)
        columns.append(old.but(name=new.name, separator=separator, time_pattern=pattern))
    decimal = inherited.decimal and (todays.decimal or inherited.decimal)
    return SplitBasis(inherited.but(columns=columns, decimal=decimal), note)


def own_hashing(spec: JobSpec, schema: Schema) -> RowHashing:
    """Every column of the log, as this job reads it."""
    numeric = numeric_columns(spec)
    columns = []
    for name in schema.columns:
        feature = schema.by_name.get(name)
        time_format = schema.time_formats.get(name, "")
        separator = feature.separator if feature and feature.type == "ids" else None
        pattern = time_format if "%" in time_format else None
        columns.append(
            HashedColumn(
                name=name, separator=separator, time_pattern=pattern, numeric=name in numeric
            )
        )
    return RowHashing(columns=columns, missing=schema.missing, decimal=schema.decimal)


def _first_split_alike(spec: JobSpec, versions: Iterable[Path]) -> Manifest | None:
    if not _splits_at_random(spec.data):
        return None
    for folder in versions:
        try:
            manifest = Manifest.read(folder)
        except DamagedError:
            continue
        job = JobSpec.model_validate(manifest.job)
        hashes_alike = (job.task == "retrieval") == (spec.task == "retrieval")
        if hashes_alike and _splits_at_random(job.data):
            return manifest
    return None


def _splits_at_random(data: Data) -> bool:
    return data.split.by == "random" and any(data.shares)


def _leak_note(cause: str, version: int) -> str:
    return (
        f"{cause}, so version {version} has trained on some of the rows that are now held out. "
        "Its score on them is too good, and so is that of a warm start from it."
    )

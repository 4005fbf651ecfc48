"""Stops a job whose data shows a sure sign of a broken export, unless `data.allow` names it."""

from collections.abc import Iterator

from recommender.config.job import Finding, JobSpec
from recommender.errors import InputError, quoted
from recommender.store.checks import DataChecks
from recommender.store.side_tables import KEY_COLUMN
from training.prepare.checks import IdTotals
from training.prepare.notes import leak_text, rounded_text
from training.prepare.parent import ParentVersion
from training.prepare.stats import DatasetStats

_ROUNDED_SHARE = 0.01  # of the rows. Fewer get a note.
_UNIQUE_SHARE = 0.95
_ROWS_TO_JUDGE_BY = 100
_EXPECTED_ROWS = 10  # of the other label, from which their absence is no chance


def require_sound_data(
    spec: JobSpec, stats: DatasetStats, checks: DataChecks, parent: ParentVersion | None
) -> None:
    for finding, field, cause in _findings(spec, stats, checks, parent):
        if finding not in spec.data.allow:
            raise InputError(f"{cause} If the data is right, set `data.allow: [{finding}]`.", field)


def _findings(
    spec: JobSpec, stats: DatasetStats, checks: DataChecks, parent: ParentVersion | None
) -> Iterator[tuple[Finding, str, str]]:
    """Yield each finding with the job-file key that it is about, and its cause in words."""
    for number, key in enumerate(spec.label_conditions):
        seen = stats.label_ranges[number]
        if seen.least == seen.most and not _is_quiet_day(stats, parent, number):
            cause = f"every training label is {seen.least:g}, so there is nothing to learn."
            yield "constant_label", key, cause

    for leak in checks.leaks:
        if leak.feature not in (spec.user, spec.item):  # these two are known before the outcome
            yield "leak", f"features.{leak.feature}", leak_text(leak)

    for rounded in checks.rounded_ids:
        ids = stats.checks.ids[rounded.column]
        if ids.rounded_rows >= _ROUNDED_SHARE * ids.rows:
            key = "user" if rounded.column == spec.user else "item"
            yield "rounded_ids", key, rounded_text(rounded)

    if spec.item and _has_unique_items(stats, stats.checks.ids[spec.item], parent):
        cause = (
            f"{quoted(spec.item)} is unique in nearly every row, as a row's or an order line's "
            "number is. Name the column that holds the product."
        )
        yield "unique_items", "item", cause


def _is_quiet_day(stats: DatasetStats, parent: ParentVersion | None, number: int) -> bool:
    """Return whether a warm start has so few rows that a rare label may be absent by chance."""
    if parent is None or parent.schema.targets[number].task != "binary":
        return False
    other_rate = abs(parent.schema.targets[number].mean - stats.label_ranges[number].least)
    return other_rate * stats.rows["train"] < _EXPECTED_ROWS


def _has_unique_items(stats: DatasetStats, items: IdTotals, parent: ParentVersion | None) -> bool:
    """A day's rows may each name another item of a large shop, but the parent knows those."""
    least = _UNIQUE_SHARE * items.rows
    if items.rows < _ROWS_TO_JUDGE_BY or items.lone_rows < least:
        return False
    if stats.items.is_empty:  # a job without `user` keeps no list of its items
        return parent is None
    keys = stats.items.table()[KEY_COLUMN].to_numpy()
    return len(keys if parent is None else keys[parent.catalogue.find(keys) < 0]) >= least

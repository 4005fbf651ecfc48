"""Stops a job whose data is clearly from a broken export, unless `data.allow` lists the finding."""

from collections.abc import Iterator

from recommender.config.job import Finding, JobSpec
from recommender.errors import InputError, counted, quoted
from recommender.log.histories import SplitPart
from recommender.store.checks import DataChecks
from training.ingest.checks import CheckTotals
from training.ingest.chunk_encoder import IN_THE_FUTURE
from training.parent import ParentVersion
from training.stages.count import Counts
from training.stages.notes import leak_text, rounded_text

_ROUNDED_SHARE = 0.01  # of the rows. A smaller share only gets a note.
_UNIQUE_SHARE = 0.95
_FEW_FUTURE_ROWS = 10
_FUTURE_SHARE = 0.01
_ROWS_TO_JUDGE_BY = 100
_EXPECTED_ROWS = 10  # a class's absence is not chance if this many of its rows were expected


def require_present_times(totals: CheckTotals) -> None:
    """Raise InputError if many rows have future timestamps. A few such rows are just dropped."""
    future = totals.dropped[IN_THE_FUTURE]
    if future > max(_FEW_FUTURE_ROWS, _FUTURE_SHARE * totals.kept) or (future and not totals.kept):
        raise InputError(
            f"{counted(future, 'row')} of the files lie in the future. If their times are local "
            "ones, name the zone here. If they are wrong, drop them with `data.filter`.",
            "time.timezone",
        )


def no_rows_error(spec: JobSpec, totals: CheckTotals, held_out: int) -> InputError:
    if held_out and not (spec.data.valid or spec.data.test):
        return InputError("leaves no rows to train on; set `valid: 0`.", "data.split")
    if not spec.data.train:
        return InputError("no event that this job can use has been recorded yet.", "data.events")
    if totals.dropped.total():
        ((reason, _),) = totals.dropped.most_common(1)
        message = f"all {totals.dropped.total():,} rows were filtered out, most because {reason}."
        return InputError(message, "data.train")
    return InputError("has no rows.", "data.train")


def require_sound_data(
    spec: JobSpec,
    totals: CheckTotals,
    counts: Counts,
    new_items: int,
    checks: DataChecks,
    parent: ParentVersion | None,
) -> None:
    """Raise InputError if the data looks broken, or has nothing to train on.

    `new_items` is the number of items in this job's rows that the parent does not have.
    """
    for finding, field, cause in _findings(spec, totals, counts, new_items, checks, parent):
        if finding not in spec.data.allow:
            raise InputError(f"{cause} If the data is right, set `data.allow: [{finding}]`.", field)
    if not counts.rows[SplitPart.TRAIN]:
        raise no_rows_error(spec, totals, int(counts.rows[SplitPart.VALID :].sum()))
    for key, labelled in zip(spec.label_conditions, counts.labels.count, strict=True):
        if not (labelled or parent):
            raise InputError("is blank in every training row.", key)
    if spec.event and not counts.weights.total[0]:
        raise InputError("no training row has a weight above 0.", "event.weights")
    if spec.weight and not counts.weights.total[0]:
        raise InputError("is zero in every training row.", "weight")


def _findings(
    spec: JobSpec,
    totals: CheckTotals,
    counts: Counts,
    new_items: int,
    checks: DataChecks,
    parent: ParentVersion | None,
) -> Iterator[tuple[Finding, str, str]]:
    """Yield (finding, the job-file key that it concerns, an explanation) for each problem."""
    for number, key in enumerate(spec.label_conditions):
        least = counts.labels.least[number]
        if least == counts.labels.most[number] and not _is_quiet_day(counts, parent, number):
            cause = f"every training label is {least:g}, so there is nothing to learn."
            yield "constant_label", key, cause

    for leak in checks.leaks:
        if leak.feature not in (spec.user, spec.item):  # these two are known before the outcome
            yield "leak", f"features.{leak.feature}", leak_text(leak)

    for rounded in checks.rounded_ids:
        ids = totals.ids[rounded.column]
        if ids.rounded_rows >= _ROUNDED_SHARE * ids.rows:
            key = "user" if rounded.column == spec.user else "item"
            yield "rounded_ids", key, rounded_text(rounded)

    # In a large shop, each of a day's rows may have a different item. The parent knows those items,
    # so only new ones count.
    items = totals.ids[str(spec.item)]
    is_unique = min(items.lone_rows, new_items) >= _UNIQUE_SHARE * items.rows
    if is_unique and items.rows >= _ROWS_TO_JUDGE_BY:
        cause = (
            f"{quoted(spec.item)} is unique in nearly every row, as a row's or an order line's "
            "number is. Name the column that holds the product."
        )
        yield "unique_items", "item", cause


def _is_quiet_day(counts: Counts, parent: ParentVersion | None, number: int) -> bool:
    """Return whether a warm start has so few rows that a rare label may be absent by chance."""
    if parent is None or parent.schema.targets[number].task != "binary":
        return False
    other_rate = abs(parent.schema.targets[number].mean - counts.labels.least[number])
    return bool(other_rate * counts.rows[SplitPart.TRAIN] < _EXPECTED_ROWS)

"""The notes about the data that go into a job's report."""

from collections.abc import Iterator

from recommender.config.job import JobSpec
from recommender.errors import counted, percent, quoted
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.store.checks import DataChecks, LabelLeak, RoundedId
from training.ingest.chunk_encoder import IN_THE_FUTURE
from training.ingest.join_matches import match_text
from training.ingest.joins import join_notes
from training.prepared import PreparedSummary
from training.read.chunk import BadRow

_BAD_ROWS_SHOWN = 10
_FEW_MATCHES = 0.9
_MOSTLY = 0.5


def _check_notes(spec: JobSpec, checks: DataChecks) -> Iterator[str]:
    """Yield a warning for each check that looks suspicious but may be legitimate."""
    yield from map(leak_text, checks.leaks)
    for id in checks.placeholders:
        yield (
            f"The {quoted(spec.user)} {quoted(id)} is a placeholder, so its rows have no user. "
            "If it is one person, set `data.allow: [placeholder_users]`."
        )
    for dominant in checks.dominant_ids:
        yield (
            f"The {quoted(dominant.column)} {quoted(dominant.id)} has {percent(dominant.share)} of "
            "the rows. If it stands for a missing value or for many, list it in "
            "`data.format.missing`, or drop its rows with `data.filter`."
        )
    for dropped in checks.dropped:
        if dropped.reason == IN_THE_FUTURE:
            yield f"Left out {counted(dropped.rows, 'row')} with a time in the future."
    yield from map(rounded_text, checks.rounded_ids)
    for number, match in enumerate(checks.joins):
        if match.match_rate is not None and match.match_rate < _FEW_MATCHES:
            yield f"In `data.joins[{number}]`, {match_text(match)}"
    if checks.strangers is not None and checks.strangers > _MOSTLY:
        note = (
            f"{percent(checks.strangers)} of the validation users are cold-start users, "
            "with no row in training, so the metrics say little about returning users."
        )
        if spec.has_time_or_order and spec.split_by == "time" and not spec.data.valid:
            note += " `split: {by: last}` would judge each user on their own last event."
        yield note


def leak_text(leak: LabelLeak) -> str:
    label = f"the label {quoted(leak.label)}" if leak.label else "the label"
    return (
        f"The feature {quoted(leak.feature)} alone gives {label} away: it explains "
        f"{leak.explained:.0%} of its variance. If it is known only after the outcome, the "
        "metrics are too good to be true. Leave it out."
    )


def rounded_text(rounded: RoundedId) -> str:
    return (
        f"{quoted(rounded.column)} has ids such as {quoted(rounded.id)}. A spreadsheet has cut "
        "their last digits, so different ids have merged. Export that column as text."
    )


def job_notes(
    spec: JobSpec,
    family: AnyFamily,
    summary: PreparedSummary,
    bad: list[BadRow],
    merged_rows: int,
    unlisted_items: int,
) -> list[str]:
    assert summary.checks is not None
    schema = family.schema
    notes = [*_check_notes(spec, summary.checks), *_bad_row_notes(bad)]
    if merged_rows:
        what = "a user, item and time" if schema.events.keeps_repeats else "a user and item pair"
        were = "was" if merged_rows == 1 else "were"
        notes.append(f"{counted(merged_rows, 'row')} repeated {what}, and {were} merged.")
    if spec.repeats and not spec.has_time_or_order and not schema.has_label:
        notes.append("Without `time` or `order` no row is a repeat, so metrics count new items.")
    if schema.has_catalogue and schema.item_columns:
        notes.append(f"Treated as item features: {', '.join(schema.item_columns)}.")
    for key, target in zip(spec.label_conditions, schema.targets, strict=True):
        if target.task == "binary" and target.mean in (0, 1):
            notes.append(f"Every training label is {target.mean:.0f}. Check `{key}`.")
    if unlisted_items:
        notes.append(
            f"No list will show the {counted(unlisted_items, 'item')} that the item table "
            "lacks. If the table is merely incomplete, set `catalogue: all`."
        )
    notes += join_notes(spec, schema)
    # Skip interactions: merging their duplicates changes the shares anyway.
    if schema.has_label and spec.split_by != "last":
        notes += _share_notes(spec, dict(summary.rows))
    if isinstance(family, NeuralFamily) and family.has_fixed_weights:
        narrow = dict.fromkeys(
            slot.table for slot in family.slots if not family.fixed_columns(slot)
        )
        notes += [
            f"The table {quoted(table)} has no linear weights: its `dim` is under twice the labels."
            for table in narrow
        ]
    return notes


def _bad_row_notes(bad: list[BadRow]) -> list[str]:
    lines = [f"Bad row: {row.message}" for row in bad]
    if len(lines) <= _BAD_ROWS_SHOWN:
        return lines
    print(*lines, sep="\n")
    others = len(lines) - _BAD_ROWS_SHOWN
    return [*lines[:_BAD_ROWS_SHOWN], f"The job's log lists the other {others:,} bad rows."]


def _share_notes(spec: JobSpec, rows: dict[str, int]) -> Iterator[str]:
    """Yield a note for each held-out part whose size is far from the requested share.

    This happens because identical rows, or rows with one timestamp, stay in the same part.
    """
    valid_share, test_share = spec.data.shares
    shares = {"valid": valid_share, "test": test_share}
    shares = {part: share for part, share in shares.items() if share}
    total = rows["train"] + sum(rows[part] for part in shares)
    cause = "share a time. Give them distinct times"
    if spec.split_by == "random":
        cause = (
            "are equal in every column that it uses. Add a column that tells them apart and "
            "change `split.seed`, so that the split uses the new column"
        )
    for part, share in shares.items():
        wanted = share * total
        tolerance = 0.1 * wanted + 4 * wanted**0.5  # 10% plus four standard deviations
        if abs(rows[part] - wanted) > tolerance:
            yield (
                f"`split.{part}` took {rows[part] / total:.1%} of the rows, not {share:.1%}, "
                f"because many rows {cause}, or give `data.{part}` files."
            )

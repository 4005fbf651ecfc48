"""Works out a delimited file's separator, escapes and header from its first lines."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from recommender.config.job import MAX_COLUMNS, Format
from recommender.data.frame import fold
from recommender.errors import InputError
from training.read.records import DelimitedRecord, RecordSplitter
from training.read.spaces import layout_without_columns, with_single_spaces

_SEPARATORS = ("\t", "::", ";", ",", "|")  # ties go to the one least likely to be in a value
_SAMPLE_LINES = 300
_TITLE_LINES = 30  # the header is searched for among this many records
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*')


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written."""

    separator: str
    backslashes: bool
    """Whether a backslash escapes a quote."""
    skipped: int
    """The number of lines above the header, or above the first row if there is no header."""
    header: list[str]
    """The first record, whether or not it holds names."""
    has_runs_of_spaces: bool = False
    """Whether a run of spaces counts as one separator."""


@dataclass(frozen=True, order=True)
class _SeparatorScore:
    """How well a separator explains the sample. Scores compare field by field, in this order."""

    agreement: float
    """The number of expected names in the header or, with `columns`, the share of rows that fit."""
    splits_rows: bool
    regularity: float
    """The share of rows that have the most common width, rounded to one decimal."""
    splits_header: bool
    header_earliness: int


def sniff(
    file_name: str,
    sample: str,
    form: Format,
    columns: Sequence[str] | None,
    expected: Collection[str],
) -> Dialect:
    """Detect a file's dialect from a sample of its first lines.

    `columns` is given for a file without a header. Otherwise the header should contain the
    `expected` names.
    """
    lines = sample.split("\n")[:-1]
    separator = form.separator
    skipped = form.skip_lines or 0
    declared = _EXCEL_SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    if declared:
        separator = separator or declared[1]
        skipped = skipped or 1
    may_have_titles = not columns and form.skip_lines is None
    trial = _Trial(skipped, may_have_titles, columns, {fold(name) for name in expected})
    if separator:
        _, dialect = trial(lines, separator)
        return dialect

    score, dialect = max((trial(lines, each) for each in _SEPARATORS), key=lambda pair: pair[0])
    has_one_column = not score.splits_rows and not score.splits_header
    if has_one_column:
        dialect = replace(dialect, separator=",")
    if score.agreement >= (0.9 if columns else max(1, len(trial.names))):
        return dialect

    # Many values contain spaces, so a space is the separator only if no other one works.
    space_score, spaced = trial(with_single_spaces(sample).split("\n")[:-1], " ")
    is_table = space_score.splits_rows and space_score.regularity >= 0.9
    has_header = not columns and space_score.agreement
    if has_one_column and not score.agreement and not has_header:
        problem = layout_without_columns(lines[skipped:_SAMPLE_LINES])
        if problem:
            raise InputError(f"{file_name} {problem}")
    is_only_reading = has_one_column and not score.agreement and is_table
    if space_score.agreement > score.agreement or is_only_reading:
        return replace(spaced, has_runs_of_spaces=True)
    return dialect


@dataclass(frozen=True)
class _Trial:
    """Parses the sample's lines with one separator, and scores the result."""

    skipped: int
    may_have_titles: bool
    columns: Sequence[str] | None
    names: set[str]
    """The expected column names, normalised by `fold`."""

    def __call__(self, lines: list[str], separator: str) -> tuple[_SeparatorScore, Dialect]:
        backslashes = _uses_backslashes(lines, separator)
        records = _sample_records(lines[self.skipped :], separator, backslashes)
        width_counts = Counter(len(record.fields) for record in records if not record.problem)
        usual_width = max(width_counts, key=lambda width: (width_counts[width], width), default=1)
        header_candidates = records[:_TITLE_LINES] if self.may_have_titles else records[:1]
        header = _find_header(header_candidates, self.names, usual_width)
        record_count = max(len(records), 1)
        if self.columns:
            agreement = width_counts[len(self.columns)] / record_count
        else:
            agreement = _count_names(header, self.names)
        score = _SeparatorScore(
            agreement=agreement,
            splits_rows=usual_width > 1,
            regularity=round(width_counts[usual_width] / record_count, 1),
            splits_header=len(header.fields) > 1,
            header_earliness=-header.line,
        )
        return score, Dialect(separator, backslashes, self.skipped + header.line, header.fields)


def _sample_records(lines: list[str], separator: str, backslashes: bool) -> list[DelimitedRecord]:
    """Return the non-blank records in the first `_SAMPLE_LINES` lines."""
    records = []
    for record in RecordSplitter(lines[:_SAMPLE_LINES], separator, backslashes).records():
        # One field past the limit is enough to refuse the file, so the rest need no scanning.
        truncated = replace(record, fields=record.fields[: MAX_COLUMNS + 1])
        if truncated.filled or truncated.problem:
            records.append(truncated)
    return records


def _count_names(record: DelimitedRecord, names: Collection[str]) -> int:
    return len({fold(field) for field in record.fields} & set(names))


def _find_header(
    records: list[DelimitedRecord], names: Collection[str], width: int
) -> DelimitedRecord:
    """Return the first record that contains the most `names`.

    Ties go to a record of about the table's `width`, because a title line has few cells.
    """
    if not records:
        return DelimitedRecord(0, [])
    fullest = max(record.filled for record in records)

    def score(record: DelimitedRecord) -> tuple[int, bool]:
        wide = len(record.fields) >= width - 1 and 2 * record.filled > min(width, fullest)
        return _count_names(record, names), wide

    return max(records, key=score)


def _uses_backslashes(lines: list[str], separator: str) -> bool:
    """Return whether quotes are escaped as `\\"`, judging by any `\\"` that cannot end a value."""
    marked = [line for line in lines if '\\"' in line][:50]
    inside = re.compile(rf'(?<!\\)\\"(?!"|$|{re.escape(separator)})')
    opens = re.compile(rf'(^|{re.escape(separator)})"')
    return any(inside.search(line) and opens.search(line) for line in marked)

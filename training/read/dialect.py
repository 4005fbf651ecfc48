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
_TITLE_LINES = 30  # how far down a header is looked for
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*')


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written."""

    separator: str
    backslashes: bool
    """Whether a backslash escapes a quote."""
    skipped: int
    """Lines above the header, or above the first row."""
    header: list[str]
    """The first record, whether or not it holds names."""
    has_runs_of_spaces: bool = False
    """Whether any number of spaces is one separator."""


@dataclass(frozen=True, order=True)
class _SeparatorScore:
    """How well a separator explains the sample. Scores compare field by field, in this order."""

    agreement: float
    """The expected names in the header or, given `columns`, the share of rows of that width."""
    splits_rows: bool
    regularity: float
    """The share of rows that have the commonest width, to one decimal."""
    splits_header: bool
    header_earliness: int


def sniff(
    file_name: str,
    sample: str,
    form: Format,
    columns: Sequence[str] | None,
    expected: Collection[str],
) -> Dialect:
    """`columns` are given for a file without a header; else its header should hold `expected`."""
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

    # Values of all kinds hold spaces, so they are a separator only where no other will do.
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
    """Reads the sample's lines with one separator, and scores the reading."""

    skipped: int
    may_have_titles: bool
    columns: Sequence[str] | None
    names: set[str]
    """The expected ones, folded."""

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
    """The records of the first lines, without the blank ones."""
    records = []
    for record in RecordSplitter(lines[:_SAMPLE_LINES], separator, backslashes).records():
        # One field past the limit is enough to refuse a file, and spares a look at a million.
        truncated = replace(record, fields=record.fields[: MAX_COLUMNS + 1])
        if truncated.filled or truncated.problem:
            records.append(truncated)
    return records


def _count_names(record: DelimitedRecord, names: Collection[str]) -> int:
    return len({fold(field) for field in record.fields} & set(names))


def _find_header(
    records: list[DelimitedRecord], names: Collection[str], width: int
) -> DelimitedRecord:
    """The first record with the most `names`. Among equals, a wide one: a title has few cells."""
    if not records:
        return DelimitedRecord(0, [])
    fullest = max(record.filled for record in records)

    def score(record: DelimitedRecord) -> tuple[int, bool]:
        wide = len(record.fields) >= width - 1 and 2 * record.filled > min(width, fullest)
        return _count_names(record, names), wide

    return max(records, key=score)


def _uses_backslashes(lines: list[str], separator: str) -> bool:
    """Whether quotes are escaped as `\\"`, which shows in `\\"` where no value can end."""
    marked = [line for line in lines if '\\"' in line][:50]
    inside = re.compile(rf'(?<!\\)\\"(?!"|$|{re.escape(separator)})')
    opens = re.compile(rf'(^|{re.escape(separator)})"')
    return any(inside.search(line) and opens.search(line) for line in marked)

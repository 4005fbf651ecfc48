"""Works out a delimited file's separator, escapes and header from its first lines."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from recommender.config.job import MAX_COLUMNS, Format
from recommender.data.frame import fold
from training.read.records import DelimitedRecord, RecordSplitter

_SEPARATORS = ("\t", "::", ";", ",", "|")  # ties go to the one least likely to be in a value
_SAMPLE_LINES, _TITLE_LINES = 300, 30


@dataclass(frozen=True)
class Dialect:
    separator: str
    backslashes: bool
    skipped: int
    """Lines above the header, or above the first row."""
    header: list[str]
    """The first record, whether or not it holds names."""


def sniff(
    sample: str, form: Format, columns: Sequence[str] | None, expected: Collection[str]
) -> Dialect:
    """`columns` are given for a file without a header; else its header should hold `expected`."""
    lines, skipped = sample.split("\n")[:-1], form.skip_lines or 0
    separators: Sequence[str] = [form.separator] if form.separator else _SEPARATORS
    if lines and (told := re.fullmatch(r'"?sep=(.)"?\1*', lines[0])):  # Excel's first line
        separators, skipped = [form.separator or told[1]], skipped or 1
    names = {fold(name) for name in expected}
    best: tuple[tuple[float, ...], Dialect] | None = None
    for separator in separators:
        backslashes = _uses_backslashes(lines, separator)
        splitter = RecordSplitter(lines[skipped:][:_SAMPLE_LINES], separator, backslashes)
        # One field past the limit is enough to refuse a file, and spares a look at a million.
        cut = (replace(own, fields=own.fields[: MAX_COLUMNS + 1]) for own in splitter.records())
        records = [record for record in cut if record.filled or record.problem]
        widths = Counter(len(record.fields) for record in records if not record.problem)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        top = records[: 1 if columns or form.skip_lines is not None else _TITLE_LINES]
        header = _header(top, names, width)
        fit = widths[len(columns)] / max(len(records), 1) if columns else _matches(header, names)
        score = (
            fit,
            width > 1,
            round(widths[width] / max(len(records), 1), 1),
            len(header.fields) > 1,
            -header.line,
        )
        if best is None or score > best[0]:
            best = score, Dialect(separator, backslashes, skipped + header.line, header.fields)
    assert best is not None
    if not best[0][1] and not form.separator and len(best[1].header) <= 1:
        return Dialect(",", best[1].backslashes, best[1].skipped, best[1].header)
    return best[1]


def _matches(record: DelimitedRecord, names: Collection[str]) -> int:
    return len({fold(field) for field in record.fields} & set(names))


def _header(records: list[DelimitedRecord], names: Collection[str], width: int) -> DelimitedRecord:
    """Titles have few of the names, and few filled cells."""
    if not records:
        return DelimitedRecord(0, [])
    fullest = max(record.filled for record in records)

    def score(record: DelimitedRecord) -> tuple[int, bool]:
        wide = len(record.fields) >= width - 1 and 2 * record.filled > min(width, fullest)
        return _matches(record, names), wide

    return max(records, key=score)


def _uses_backslashes(lines: list[str], separator: str) -> bool:
    """Whether quotes are escaped as `\\"`, which shows in `\\"` where no value can end."""
    marked = [line for line in lines if '\\"' in line][:50]
    inside = re.compile(rf'(?<!\\)\\"(?!"|$|{re.escape(separator)})')
    opens = re.compile(rf'(^|{re.escape(separator)})"')
    return any(inside.search(line) and opens.search(line) for line in marked)

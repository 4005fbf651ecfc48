"""Splits lines into fields strictly: an ambiguous line is reported instead of guessed at."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from training.read.text import has_undecodable_bytes

# Replaces a multi-character separator, which neither csv nor Arrow supports.
STAND_IN = "\x1f"
csv.field_size_limit(16 << 20)
UNCLOSED_QUOTE = "a quote is not closed"
_LONG_RECORD_LINES = 100


@dataclass(frozen=True)
class DelimitedRecord:
    """The fields of one row, or else the `problem` that kept it from being split."""

    line: int
    """The zero-based index of the record's first line among the splitter's lines."""
    fields: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        """The number of fields that are not blank."""
        return sum(1 for field in self.fields if field.strip())


class RecordSplitter:
    """Splits lines into records, and after a malformed one resumes at the next line.

    `more` gives further lines when a quoted value runs past the last one.
    """

    def __init__(
        self,
        lines: list[str],
        separator: str,
        backslashes: bool = False,
        more: Callable[[], list[str]] = list,
    ) -> None:
        self.lines = lines
        self._separator = separator
        self._more = more
        self._escapes = ("\\", None) if backslashes else (None, "\\")
        """The escape characters to try, the more likely one first."""
        self._next = 0
        self._unclosed_until: dict[str | None, int] = {}
        """For each escape character, the line at which the last very long record failed to parse.

        A quote that opens before that line and is still open at the end of its own line would fail
        in the same place, so the lines in between are not scanned again.
        """

    def records(
        self, fits: Callable[[list[str]], bool] = lambda fields: True
    ) -> Iterator[DelimitedRecord]:
        """Yield each record.

        `fits` says whether a list of fields is a valid row. It chooses among the possible parses of
        a line with quotes.
        """
        while self._next < len(self.lines):
            start = self._next
            line = self.lines[start]
            if '"' in line:
                record = self._quoted(start, fits)
            else:
                record = DelimitedRecord(start, line.split(self._separator))
                self._next = start + 1
            if any(has_undecodable_bytes(field) for field in record.fields if not field.isascii()):
                record = DelimitedRecord(start, [], "it is not valid text; set `format.encoding`")
            yield record

    def _quoted(self, start: int, fits: Callable[[list[str]], bool]) -> DelimitedRecord:
        """Return the first parse that `fits` of the record that starts at a line with quotes."""
        misfit: list[str] | None = None  # a parse that spans one line, but does not fit
        escapes = self._escapes if "\\" in self.lines[start] else self._escapes[:1]
        for escape in escapes:
            try:
                fields = self._parse(start, escape)
            except (csv.Error, StopIteration):
                fields = None
            if fields is not None and fits(fields):
                return DelimitedRecord(start, fields)
            if self._next - start > _LONG_RECORD_LINES:
                self._unclosed_until[escape] = self._next - 1
            if not misfit and self._next == start + 1:
                misfit = fields
        # An open quote must not swallow the rows below it.
        self._next = start + 1
        plain = self.lines[start].split(self._separator)
        if fits(plain) and all(field.count('"') % 2 == 0 for field in plain):
            # The writer never quotes, and these quotes are part of a value.
            return DelimitedRecord(start, plain)
        if misfit:
            return DelimitedRecord(start, misfit)
        return DelimitedRecord(start, [], UNCLOSED_QUOTE)

    def _parse(self, start: int, escape: str | None) -> list[str]:
        self._next = start
        separator = self._separator if len(self._separator) == 1 else STAND_IN
        options: dict[str, Any] = {"strict": True, "skipinitialspace": separator != " "}
        lines = self._feed()
        if start < self._unclosed_until.get(escape, 0):
            lines = islice(lines, 1)
        fields = next(csv.reader(lines, delimiter=separator, escapechar=escape, **options))
        if separator == self._separator:
            return fields
        return [field.replace(STAND_IN, self._separator) for field in fields]

    def _feed(self) -> Iterator[str]:
        """Yield lines for `csv.reader`, and advance `_next` past each line that it consumes."""
        while True:
            if self._next == len(self.lines):
                self.lines += self._more()
                if self._next == len(self.lines):
                    return
            line = self.lines[self._next]
            self._next += 1
            if len(self._separator) != 1:
                line = line.replace(self._separator, STAND_IN)
            yield line + "\n"

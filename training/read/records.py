"""Cuts lines into fields, strictly: what could be read two ways is reported, not guessed."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from training.read.text import UNDECODABLE

# Stands in for a separator of several characters, which neither csv nor Arrow can take.
STAND_IN = "\x1f"
csv.field_size_limit(16 << 20)
_LONG_RECORD_LINES = 100


@dataclass(frozen=True)
class DelimitedRecord:
    line: int
    """Counted from 0, in the lines given."""
    fields: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


class RecordSplitter:
    """`more` gives further lines when a quoted value runs past the last one."""

    def __init__(
        self,
        lines: list[str],
        separator: str,
        backslashes: bool = False,
        more: Callable[[], list[str]] = list,
    ) -> None:
        self.lines, self._separator, self._more = lines, separator, more
        self._escapes = ("\\", None) if backslashes else (None, "\\")
        self._next = 0
        self._unclosed_until: dict[str | None, int] = {}
        """By escape, where the last long attempt at a record gave up. A later quote that is still
        open at a line's end before there would run just as far, and in vain."""

    def records(
        self, fits: Callable[[list[str]], bool] = lambda fields: True
    ) -> Iterator[DelimitedRecord]:
        while (start := self._next) < len(self.lines):
            line = self.lines[start]
            if '"' in line:
                record = self._quoted(start, fits)
            else:
                record, self._next = DelimitedRecord(start, line.split(self._separator)), start + 1
            if any(UNDECODABLE in field for field in record.fields if not field.isascii()):
                record = DelimitedRecord(start, [], "it is not valid text; set `format.encoding`")
            yield record

    def _quoted(self, start: int, fits: Callable[[list[str]], bool]) -> DelimitedRecord:
        first: list[str] | None = None
        for escape in self._escapes if "\\" in self.lines[start] else self._escapes[:1]:
            try:
                fields = self._parse(start, escape)
            except (csv.Error, StopIteration):
                fields = None
            if fields is not None and fits(fields):
                return DelimitedRecord(start, fields)
            if self._next - start > _LONG_RECORD_LINES:
                self._unclosed_until[escape] = self._next - 1
            first = first or (fields if self._next == start + 1 else None)
        # An open quote must not swallow the rows below it.
        self._next = start + 1
        plain = self.lines[start].split(self._separator)
        if fits(plain) and all(field.count('"') % 2 == 0 for field in plain):
            return DelimitedRecord(
                start, plain
            )  # a writer that never quotes, and a value with quotes
        return (
            DelimitedRecord(start, first)
            if first
            else DelimitedRecord(start, [], "a quote is not closed")
        )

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
        while True:
            if self._next == len(self.lines):
                self.lines += self._more()
                if self._next == len(self.lines):
                    return
            line = self.lines[self._next]
            self._next += 1
            yield (
                line if len(self._separator) == 1 else line.replace(self._separator, STAND_IN)
            ) + "\n"

"""The chunk of rows that every reader yields, and the record of a bad row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recommender.config.job import MAX_COLUMNS
from recommender.errors import InputError

_MAX_CELLS = 1 << 24


@dataclass(frozen=True, order=True)
class BadRow:
    """A row that cannot be used, and why. Bad rows sort by line."""

    line: int
    problem: str
    file: str
    unit: str
    column: str = ""
    """The column that holds the bad value. It is empty if the line could not be parsed at all."""

    @property
    def message(self) -> str:
        return f"{self.file}, {self.unit} {self.line}{self.problem}"


@dataclass
class Chunk:
    """Some rows of one file. Columns are text unless read with `typed`. Null means missing."""

    table: pa.Table
    file: str
    lines: np.ndarray
    """int64 [rows]: where each row is in the file, counted from 1."""
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    """The line number and the reason, for each line that could not be parsed into a row."""
    unit: str = "line"
    """What messages call a position in the file. Parquet has rows, not lines."""
    original: pa.Table | None = None
    """The table with every column, under the file's own names and before any cleaning."""
    is_recorded: bool = False
    """Whether its rows are events of the live log, and not from a file."""
    row_numbers: np.ndarray | None = None
    """int64 [rows]: distinct, ascending row numbers. Set if one line can give several rows."""
    end: int = 0
    """How many lines of a text file have been read, this chunk's included."""
    totals_rows: int = 0
    """The number of rows that were dropped because they only sum up the others."""

    @property
    def positions(self) -> np.ndarray:
        """int64 [rows]: a number for each row, ascending through the file."""
        return self.lines if self.row_numbers is None else self.row_numbers

    def place(self, line: int) -> str:
        return f"{self.file}, {self.unit} {line}"

    def bad_rows(self, problems: dict[int, tuple[str, str]]) -> list[BadRow]:
        """Return the unreadable lines and the rows in a frame's `problems`, sorted by line."""
        found = [(line, f": {why}.", "") for line, why in self.unreadable]
        for row, (column, why) in problems.items():
            sentence = why if why.endswith((".", "?")) else f"{why}."
            found.append((int(self.lines[row]), f", column {column!r}: {sentence}", column))
        return sorted(BadRow(line, why, self.file, self.unit, name) for line, why, name in found)


def text_table(names: Sequence[str], columns: Sequence[Sequence[str | None]]) -> pa.Table:
    return pa.table([pa.array(column, pa.string()) for column in columns], list(names))


def require_few_columns(file_name: str, count: int) -> None:
    """Raise InputError above `MAX_COLUMNS`: each column costs kilobytes, even with few rows."""
    if count > MAX_COLUMNS:
        raise InputError(
            f"{file_name} has more than {MAX_COLUMNS:,} columns. Write a row for each event, "
            "not a column for each item."
        )


def rows_a_chunk(columns: int) -> int:
    """Return the most rows that a chunk with this many columns may have.

    The limit matters for formats in which blanks take no space in the file, but do in memory.
    """
    return _MAX_CELLS // max(columns, 1)

"""Reads one data file, with its columns renamed to the job's spelling."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import pyarrow as pa

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from training.read.arrow_text import table_as_text
from training.read.chunk import Chunk
from training.read.cleaning import (
    has_ambiguous_number,
    proven_mark,
    with_decimal_points,
    without_markers,
    written_numbers,
)
from training.read.columnar import ColumnarReader, is_columnar
from training.read.compression import is_compressed
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.json_document import JsonDocumentReader, is_json, is_json_lines
from training.read.jsonlines import JsonLinesReader, are_within
from training.read.nested import NestedColumns, find_paths
from training.read.text import HEADER_BYTES, encoding_of, text_blocks
from training.read.unnest import Unnester
from training.read.workbooks import SheetReader

Reader = ColumnarReader | DelimitedReader | JsonLinesReader
_BYTES_A_VALUE = 6


@dataclass(frozen=True)
class ReadOptions:
    """How to read a set of files."""

    format: Format = field(default_factory=Format)
    columns: Sequence[str] | None = None
    """The column names of files without a header."""
    expected: Collection[str] = ()
    """The column names that a file should have. They are used to locate its header."""
    spellings: Collection[str] = ()
    """Preferred names. A column that differs from one only in case or spaces is renamed to it.

    A dotted path among these, or among `expected`, becomes a column.
    """
    numeric: Collection[str] = ()
    """Columns whose decimal commas become points."""
    unnester: Unnester | None = None


def open_reader(file: DataFile, reading: ReadOptions) -> Reader:
    """Return a reader for the file's format, detected by content since a name may be wrong."""
    if file.sheet is not None:
        return SheetReader(file, reading.format, reading.columns, reading.expected)
    if is_columnar(file):
        return ColumnarReader(file)
    blocks = text_blocks(file, encoding_of(file, reading.format.encoding, HEADER_BYTES), 1 << 16)
    start = next(filter(None, blocks), "").removeprefix("\ufeff")
    if not is_json(start):
        return DelimitedReader(file, reading.format, reading.columns, reading.expected)
    reader = JsonLinesReader if is_json_lines(start) else JsonDocumentReader
    return reader(file, reading.format, set(reading.expected) - set(file.partitions))


class FileSource:
    """A file's rows, with nested and partition columns added, names respelt and values cleaned."""

    def __init__(
        self, file: DataFile, reading: ReadOptions, usual_decimal: str | None = None
    ) -> None:
        """Open the file. `usual_decimal` is the decimal mark if its numbers do not reveal one."""
        self.file = file
        self.size = file.size
        self.reader = open_reader(file, reading)
        self._piece = self.reader
        self._marks: dict[frozenset[str], str | None] = {}
        _require_distinct(file, self.reader.columns)
        spellings = {fold(name): name for name in [*reading.spellings, *reading.expected]}
        self.other_paths: list[str] = []
        """The dotted paths seen while searching for the wanted ones. Errors suggest them."""
        self._nested = self._nested_columns(spellings)
        read_columns = (self._nested or self.reader).columns
        in_file = {fold(name) for name in read_columns}
        self._partitions = {
            name: value for name, value in file.partitions.items() if fold(name) not in in_file
        }
        self.file_columns = [*read_columns, *self._partitions] if in_file else []
        """The column names as the file spells them. `columns` has the job's spelling."""
        self.columns = [spellings.get(fold(name), name) for name in self.file_columns]
        _require_distinct(file, self.columns)
        self._columns_read = self.columns
        self._unnester = None
        if reading.unnester and reading.unnester.settings.columns[0] in self.columns:
            self._unnester = reading.unnester
            made = reading.unnester.made_columns(self.columns)
            self.columns, self.file_columns = self.columns + made, self.file_columns + made
        self._reading = reading
        self._usual_decimal = usual_decimal
        self.fill: Callable[[pa.Table], pa.Table] | None = None
        """The function that applies the job's `fill_down` to the cleaned rows."""

    def unnested(self, unnester: Unnester) -> "FileSource":
        return FileSource(self.file, replace(self._reading, unnester=unnester), self._usual_decimal)

    def _nested_columns(self, folded_names: Collection[str]) -> NestedColumns | None:
        columns = self.reader.columns
        absent = list(set(folded_names) - set(map(fold, columns)))
        wanted = set(compress(absent, are_within(absent, columns)))
        if not wanted:
            return None
        paths = find_paths(self.file.name, self.reader.chunks(), columns, wanted)
        self.other_paths = list(paths)
        chosen = {name: steps for name, steps in paths.items() if fold(name) in wanted}
        return NestedColumns(self.file.name, columns, chosen) if chosen else None

    @property
    def estimated_rows(self) -> int:
        """The row count: exact for Parquet, and otherwise estimated from the file's size.

        The estimate assumes 6 bytes per value, and a compression ratio of 4.
        """
        text_bytes = self.size * (4 if is_compressed(self.file) else 1)
        if self.reader.rows:
            return round(self.reader.rows * self._rows_a_line)
        return text_bytes // (_BYTES_A_VALUE * (1 if self._unnester else len(self.columns)))

    @cached_property
    def _rows_a_line(self) -> float:
        first = next(self._read(self.reader, False), None) if self._unnester else None
        return len(first.lines) / len(set(first.lines)) if first and len(first.lines) else 1

    def pieces(self, count: int) -> list[Self]:
        """Cut the file into up to `count` sources that can be read at the same time."""
        if count < 2:
            return [self]
        next(self.chunks(typed=True), None)  # caches the encoding and decimal mark for all pieces
        pieces = []
        for reader in self.reader.pieces(count):
            pieces.append(copy(self))
            pieces[-1]._piece = reader
        return pieces

    def chunks(self, typed: bool = False) -> Iterator[Chunk]:
        """Yield cleaned chunks. With `typed`, a typed file's numbers and times keep their types."""
        form = self._reading.format
        for chunk in self._read(self._piece, typed):
            table = self.cleaned(chunk.table, form.missing, self._reading.numeric, form.decimal)
            yield replace(
                chunk, table=self.fill(table) if self.fill else table, original=chunk.table
            )

    def cleaned(
        self, original: pa.Table, missing: list[str], numeric: Collection[str], mark: str | None
    ) -> pa.Table:
        table = without_markers(original.rename_columns(self.columns), missing)
        numbers = written_numbers(table, numeric)
        if mark is None and has_ambiguous_number(numbers.values()):
            mark = self._decimal_mark(frozenset(numeric))
        for name, column in numbers.items():
            table = table.set_column(
                self.columns.index(name), name, with_decimal_points(column, mark)
            )
        return table

    def _decimal_mark(self, numeric: frozenset[str]) -> str | None:
        """Return the decimal mark of the first chunk that reveals one, or else the usual mark."""
        if numeric not in self._marks:
            tables = (
                each.table.rename_columns(self.columns) for each in self._read(self.reader, True)
            )
            marks = (proven_mark(written_numbers(table, numeric).values()) for table in tables)
            self._marks[numeric] = next(filter(None, marks), self._usual_decimal)
        return self._marks[numeric]

    def _read(self, reader: Reader, typed: bool) -> Iterator[Chunk]:
        chunks = reader.chunks()
        if self._nested or self._unnester or not typed:
            chunks = map(_as_text, chunks)
        for chunk in self._nested.chunks(chunks) if self._nested else chunks:
            for name, value in self._partitions.items():
                constant = pa.repeat(pa.scalar(value, pa.string()), len(chunk.table))
                chunk.table = chunk.table.append_column(name, constant)
            if self._unnester:
                yield from self._unnester.chunks(chunk, self._columns_read)
            else:
                yield chunk


def _as_text(chunk: Chunk) -> Chunk:
    return replace(chunk, table=table_as_text(chunk.table))


def _require_distinct(file: DataFile, columns: Sequence[str]) -> None:
    counts = Counter(map(fold, columns))
    for name in columns:
        if counts[fold(name)] > 1:
            hint = " If it has no header, name its `columns`." if name[:1].isdigit() else ""
            raise InputError(f"{file.name} has two columns named {quoted(fold(name))}.{hint}")

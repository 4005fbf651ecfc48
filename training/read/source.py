"""One data file, under the job's names for its columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import pyarrow as pa

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk
from training.read.cleaning import ValueCleaner
from training.read.columnar import ColumnarReader, is_columnar
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.json_document import JsonDocumentReader, is_json, is_json_lines
from training.read.jsonlines import JsonLinesReader, are_within
from training.read.nested import NestedColumns, find_paths
from training.read.text import text_blocks
from training.read.workbooks import SheetReader

Reader = ColumnarReader | DelimitedReader | JsonLinesReader


@dataclass(frozen=True)
class ReadOptions:
    """How to read a set of files."""

    format: Format = field(default_factory=Format)
    columns: Sequence[str] | None = None
    """For files without a header."""
    expected: Collection[str] = ()
    """Names that a file should have. They find its header."""
    spellings: Collection[str] = ()
    """A column that differs from one of these only in case or spaces takes that name.

    A dotted path among these, or among the `expected`, becomes a column."""
    numeric: Collection[str] = ()
    """Columns whose decimal commas become points."""


def open_reader(file: DataFile, reading: ReadOptions) -> Reader:
    """The format is told by the first bytes, since a file's name may be wrong."""
    if file.sheet is not None:
        return SheetReader(file, reading.format, reading.columns, reading.expected)
    if is_columnar(file):
        return ColumnarReader(file)
    blocks = text_blocks(file, reading.format.encoding, 1 << 16)
    start = next(filter(None, blocks), "").removeprefix("\ufeff")
    if not is_json(start):
        return DelimitedReader(file, reading.format, reading.columns, reading.expected)
    reader = JsonLinesReader if is_json_lines(start) else JsonDocumentReader
    return reader(file, reading.format, set(reading.expected) - set(file.partitions))


class FileSource:
    """A file's rows with its paths and partitions added, its columns renamed and values cleaned."""

    def __init__(
        self, file: DataFile, reading: ReadOptions, usual_decimal: str | None = None
    ) -> None:
        """`usual_decimal` applies where the file's numbers do not show its decimal mark."""
        self.file = file
        self.size = file.size
        self.reader = open_reader(file, reading)
        _require_distinct(file, self.reader.columns)
        spellings = {fold(name): name for name in [*reading.spellings, *reading.expected]}
        self.other_paths: list[str] = []
        """Met in the search for the wanted ones. They are names to suggest."""
        self._nested = self._nested_columns(spellings)
        read_columns = (self._nested or self.reader).columns
        in_file = {fold(name) for name in read_columns}
        self._partitions = {
            name: value for name, value in file.partitions.items() if fold(name) not in in_file
        }
        self.file_columns = [*read_columns, *self._partitions] if in_file else []
        """The columns as the file spells them. In `columns` they are as the job does."""
        self.columns = [spellings.get(fold(name), name) for name in self.file_columns]
        _require_distinct(file, self.columns)
        form = reading.format
        self._clean = ValueCleaner(form.missing, reading.numeric, form.decimal, usual_decimal)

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

    def chunks(self) -> Iterator[Chunk]:
        chunks = self.reader.chunks()
        for chunk in self._nested.chunks(chunks) if self._nested else chunks:
            table = chunk.table
            for name, value in self._partitions.items():
                constant = pa.repeat(pa.scalar(value, pa.string()), len(table))
                table = table.append_column(name, constant)
            chunk.original = table
            chunk.table = self._clean(table.rename_columns(self.columns))
            yield chunk


def _require_distinct(file: DataFile, columns: Sequence[str]) -> None:
    counts = Counter(map(fold, columns))
    for name in columns:
        if counts[fold(name)] > 1:
            hint = " If it has no header, name its `columns`." if name[:1].isdigit() else ""
            raise InputError(f"{file.name} has two columns named {quoted(fold(name))}.{hint}")

"""One data file, under the job's names for its columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk
from training.read.cleaning import ValueCleaner
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.jsonlines import JsonLinesReader
from training.read.parquet import ParquetReader
from training.read.text import line_blocks, raw_blocks


@dataclass(frozen=True)
class ReadOptions:
    """How to read a set of files."""

    format: Format = field(default_factory=Format)
    columns: Sequence[str] | None = None
    """For files without a header."""
    expected: Collection[str] = ()
    """Names that a file should have. They find its header."""
    spellings: Collection[str] = ()
    """A column that differs from one of these only in case or spaces takes that name."""
    numeric: Collection[str] = ()
    """Columns whose decimal commas become points."""


def open_reader(
    file: DataFile, reading: ReadOptions
) -> DelimitedReader | JsonLinesReader | ParquetReader:
    """The format is told by the first bytes, since a file's name may be wrong."""
    magic = next(raw_blocks(file, 4), b"")
    if magic == b"PAR1":
        return ParquetReader(file)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{file.name} is a workbook or a zip archive. Save or unpack it as CSV.")
    first_block = next(line_blocks(file, reading.format.encoding, 1 << 16), "")
    start = "".join(first_block[:200].split())
    if start.startswith("[{"):
        raise InputError(f"{file.name} is one JSON array. Write an object a line (JSON Lines).")
    if start.startswith(('{"', "{}")):
        return JsonLinesReader(file, reading.format, set(reading.expected) - set(file.partitions))
    return DelimitedReader(file, reading.format, reading.columns, reading.expected)


class FileSource:
    """A file's rows with its partition columns added, its columns renamed and values cleaned."""

    def __init__(
        self, file: DataFile, reading: ReadOptions, usual_decimal: str | None = None
    ) -> None:
        """`usual_decimal` applies where the file's numbers do not show its decimal mark."""
        self.file = file
        self.size = file.state.size
        self.reader = open_reader(file, reading)
        in_file = {fold(name) for name in self.reader.columns}
        self._partitions = {
            name: value for name, value in file.partitions.items() if fold(name) not in in_file
        }
        self.file_columns = [*self.reader.columns, *self._partitions] if in_file else []
        """The columns as the file spells them. In `columns` they are as the job does."""
        spellings = {fold(name): name for name in [*reading.spellings, *reading.expected]}
        self.columns = [spellings.get(fold(name), name) for name in self.file_columns]
        for name, count in Counter(map(fold, self.columns)).items():
            if count > 1:
                raise InputError(f"{file.name} has two columns named {quoted(name)}.")
        form = reading.format
        self._clean = ValueCleaner(form.missing, reading.numeric, form.decimal, usual_decimal)

    def chunks(self) -> Iterator[Chunk]:
        for chunk in self.reader.chunks():
            table = chunk.table
            for name, value in self._partitions.items():
                constant = pa.repeat(pa.scalar(value, pa.string()), len(table))
                table = table.append_column(name, constant)
            chunk.original = table
            chunk.table = self._clean(table.rename_columns(self.columns))
            yield chunk

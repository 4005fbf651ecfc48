"""The first rows of some data, with names for the columns of files that have none."""

import re
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from recommender.config.job import Format
from recommender.errors import InputError
from training.read.chunk import Chunk
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions, open_reader

_ROWS = 200_000


@dataclass(frozen=True)
class DataSample:
    """The first rows of the data, as one table and as the chunks that they were read in."""

    table: pa.Table
    chunks: list[Chunk]
    sources: list[FileSource]
    """Every file that has columns, whether or not the sample reaches it."""
    made_up_names: list[str] | None
    """For the columns of data without a header."""


def take_sample(pattern: str, named: list[str]) -> DataSample:
    """`named` are columns that the user has asked for."""
    files = DataRoot(Path.cwd()).files([pattern], "FILE")
    names = _names_if_headless(files[0], named)
    sources: list[FileSource] = []
    for file in files:
        reading = ReadOptions(columns=names, spellings=sources[0].columns if sources else ())
        source = FileSource(file, reading)
        if source.columns:
            sources.append(source)
    chunks: list[Chunk] = []
    row_count = 0
    for chunk in chain.from_iterable(source.chunks() for source in sources):
        chunks.append(chunk)
        row_count += len(chunk.table)
        if row_count >= _ROWS:
            break
    if not row_count:
        raise InputError(f"{pattern} has no rows.")
    table = pa.concat_tables([chunk.table for chunk in chunks], promote_options="default")
    return DataSample(table, chunks, sources, names)


def _names_if_headless(file: DataFile, named: list[str]) -> list[str] | None:
    """A first row is data when it holds numbers, or values that come again below it."""
    reader = open_reader(file, ReadOptions())
    if not isinstance(reader, DelimitedReader):
        return None
    first = [cell.strip() for cell in reader.dialect.header]
    if not first or any(name in first for name in named):
        return None
    names = [f"column_{place}" for place in range(1, len(first) + 1)]
    source = FileSource(file, ReadOptions(Format(skip_lines=reader.dialect.skipped), names))
    rows = pa.concat_tables([chunk.table for chunk in islice(source.chunks(), 2)])
    rows_below = rows.slice(1, 5000)
    like_data = [
        _looks_like_data(cell, column)
        for cell, column in zip(first, rows_below.columns, strict=True)
        if cell
    ]
    return names if like_data.count(True) >= like_data.count(False) else None


def _looks_like_data(cell: str, values_below: pa.ChunkedArray) -> bool:
    is_number_or_time = re.fullmatch(r"[-+]?\d[\d.,:/ T-]*", cell) is not None
    return is_number_or_time or cell in values_below.to_pylist()

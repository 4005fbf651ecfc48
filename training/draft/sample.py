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
    table: pa.Table
    chunks: list[Chunk]
    sources: list[FileSource]
    made_up_names: list[str] | None


def take_sample(pattern: str, named: list[str]) -> DataSample:
    """`named` are columns that the user has asked for."""
    files = DataRoot(Path.cwd()).files([pattern], "FILE")
    names = _names_if_headless(next(iter(files)), named)
    sources: list[FileSource] = []
    for file in files:
        reading = ReadOptions(columns=names, spellings=sources[0].columns if sources else ())
        sources += [source] if (source := FileSource(file, reading)).columns else []
    chunks: list[Chunk] = []
    for chunk in chain.from_iterable(source.chunks() for source in sources):
        chunks.append(chunk)
        if sum(len(own.table) for own in chunks) >= _ROWS:
            break
    if not any(len(chunk.table) for chunk in chunks):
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
    chunks = FileSource(
        file, ReadOptions(Format(skip_lines=reader.dialect.skipped), names)
    ).chunks()
    rows = pa.concat_tables([chunk.table for chunk in islice(chunks, 2)]).slice(1, 5000)
    like_data = [
        re.fullmatch(r"[-+]?\d[\d.,:/ T-]*", cell) or cell in column.to_pylist()
        for cell, column in zip(first, rows.columns, strict=True)
        if cell
    ]
    return names if 2 * sum(map(bool, like_data)) >= len(like_data) else None

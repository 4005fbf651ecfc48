"""A sample of one table's rows."""

import random
from dataclasses import dataclass, replace

import pyarrow as pa

from recommender.data.frame import Frame
from recommender.errors import InputError
from training.draft.columns import ColumnProfile
from training.draft.tables import Table
from training.read.chunk import BadRow, Chunk

MAX_ROWS = 1_000_000
_MAX_CELLS = 8_000_000
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class DataSample:
    """Some rows of a table, in the order of its files."""

    table: Table
    rows: int
    is_whole: bool
    columns: dict[str, ColumnProfile]
    bad_rows: list[BadRow]
    joined: frozenset[str] = frozenset()
    """The columns that were joined in from a table of orders."""


def take_sample(table: Table) -> DataSample:
    """Return all rows of a small table, or else the first rows of randomly chosen files."""
    most_rows = min(MAX_ROWS, _MAX_CELLS // len(table.sources[0].columns))
    numbers = list(range(len(table.sources)))
    random.Random(0).shuffle(numbers)
    chunks: dict[int, list[Chunk]] = {}
    rows = 0
    size = 0
    is_whole = True
    for place, number in enumerate(numbers):
        share = rows + (most_rows - rows) // (len(numbers) - place)
        for chunk in table.sources[number].chunks():
            if (number in chunks and rows > share) or rows >= most_rows or size >= _MAX_BYTES:
                is_whole = False
                break
            if len(chunk.table) or chunk.unreadable:
                chunks.setdefault(number, []).append(replace(chunk, original=None))
            rows += len(chunk.table)
            size += chunk.table.nbytes
        if not is_whole and (rows >= most_rows or size >= _MAX_BYTES):
            break
    if not rows:
        raise InputError(f"{table.name} has no rows.")

    in_order = [chunk for number in sorted(chunks) for chunk in chunks[number]]
    frame = Frame.of(
        pa.concat_tables([chunk.table for chunk in in_order], promote_options="default")
    )
    columns = {name: ColumnProfile.of(name, column) for name, column in frame.columns.items()}
    bad_rows = [row for chunk in in_order for row in chunk.bad_rows({})]
    return DataSample(table, rows, is_whole and rows != MAX_ROWS, columns, bad_rows)

"""Dotted paths into nested values: `properties.product_id`, and `items[].item_id`.

Every reader gives an object or a list as JSON text, so paths work in every format. A path through a
list gives a row for each of its members, like SQL's LEFT JOIN UNNEST.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.frame import fold
from recommender.errors import InputError, quoted
from training.read.arrow_text import as_text
from training.read.chunk import Chunk, require_few_columns, rows_a_chunk
from training.read.jsonlines import DECODER, cell_text, columns_behind
from training.read.text import has_undecodable_bytes

MAX_DEPTH = 16
_ROWS_LISTED = 2000
_CHUNK_BYTES = 32 << 20
_EACH = None
"""The path step that enters each member of a list. Every other step is an object key."""

Steps = tuple[str | None, ...]


def _decoded(value: Any) -> Any:
    """Decode text that holds a JSON object or list, as exports often encode nested values twice."""
    if isinstance(value, str) and value[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return DECODER.decode(value)
    return value


def _name(steps: Steps) -> str:
    return "".join("[]" if step is _EACH else f".{step}" for step in steps)[1:]


def _paths_in(value: Any, steps: Steps) -> Iterator[Steps]:
    yield steps
    value = _decoded(value)
    if len(steps) > MAX_DEPTH:
        return
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _paths_in(member, (*steps, key))
    elif isinstance(value, list):
        for member in value:
            yield from _paths_in(member, (*steps, _EACH))


def find_paths(
    file_name: str, chunks: Iterable[Chunk], columns: Sequence[str], wanted: Collection[str] | None
) -> dict[str, Steps]:
    """Return the steps of each dotted path found in the rows, keyed by the path's name.

    Reading continues until all `wanted` paths have been seen. If `wanted` is None, only the first
    rows are searched, in every column.
    """
    missing = set(map(fold, wanted or ()))
    behind = {column for path in missing for column in columns_behind(path)}
    roots = [name for name in columns if wanted is None or fold(name) in behind]
    paths: dict[Steps, None] = {}
    for chunk in chunks:
        for root in roots:
            texts = chunk.table[root][:_ROWS_LISTED] if wanted is None else chunk.table[root]
            texts = as_text(texts)
            for text in texts.filter(pc.match_substring_regex(texts, r"^[{\[]")).unique():
                paths |= dict.fromkeys(_paths_in(text.as_py(), (root,)))
                require_few_columns(file_name, len(paths))
        missing -= {fold(_name(steps)) for steps in paths}
        if not missing and len(chunk.table):
            break
    return {_name(steps): steps for steps in paths if len(steps) > 1}


class NestedColumns:
    """Adds a column for each path, and drops the column that holds the unnested list."""

    def __init__(self, file_name: str, columns: Sequence[str], paths: dict[str, Steps]) -> None:
        self._paths = paths
        self._unnested = _longest_list_path(file_name, paths)
        kept = [name for name in columns if (name,) != self._unnested[:1]]
        self.columns = [*kept, *paths]

    def chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        rows_before = 0
        for chunk in chunks:
            for piece in self._expanded(chunk):
                size = len(piece.table)
                if self._unnested:
                    piece.row_numbers = np.arange(rows_before + 1, rows_before + size + 1)
                rows_before += size
                yield piece

    def _expanded(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield the expanded rows in bounded pieces, since each list member repeats its row."""
        roots = {str(steps[0]) for steps in self._paths.values()}
        cells = {root: chunk.table[root].to_pylist() for root in roots}
        kept = chunk.table.select(self.columns[: -len(self._paths)])
        row_bytes = np.zeros(len(chunk.table), np.int64)
        for column in kept.columns:
            row_bytes += pc.binary_length(column).fill_null(0).to_numpy()
        most_rows = rows_a_chunk(len(self.columns))

        sources: list[int] = []
        rows: list[list[str | None]] = []
        piece_bytes = 0
        for source, size in enumerate(row_bytes.tolist()):
            record = {root: _decoded(cells[root][source]) for root in roots}
            for members in _unnest(record, self._unnested):
                row = [_follow(record, steps, members) for steps in self._paths.values()]
                rows.append(row)
                sources.append(source)
                piece_bytes += size + sum(map(len, filter(None, row)))
                if piece_bytes > _CHUNK_BYTES or len(rows) >= most_rows:
                    yield self._piece(
                        replace(chunk, unreadable=[], totals_rows=0), kept, sources, rows
                    )
                    sources, rows, piece_bytes = [], [], 0
        yield self._piece(chunk, kept, sources, rows)

    def _piece(
        self, chunk: Chunk, kept: pa.Table, sources: list[int], rows: list[list[str | None]]
    ) -> Chunk:
        index = np.array(sources, np.int64)
        added = [pa.array([row[n] for row in rows], pa.string()) for n in range(len(self._paths))]
        table = pa.table([*(column.take(index) for column in kept.columns), *added], self.columns)
        return replace(chunk, table=table, lines=chunk.lines[index])


def list_path(steps: Steps) -> Steps:
    """Return the steps up to and including the path's last list, or () if it enters no list."""
    while steps and steps[-1] is not _EACH:
        steps = steps[:-1]
    return steps


def _longest_list_path(file_name: str, paths: dict[str, Steps]) -> Steps:
    longest = max(map(list_path, paths.values()), key=len)
    for name, steps in paths.items():
        own = list_path(steps)
        if own != longest[: len(own)]:
            raise InputError(
                f"{file_name}: {quoted(name)} and {quoted(_name(longest))} are in different lists, "
                "and only one list can be expanded into rows."
            )
    return longest


def _unnest(value: Any, steps: Steps) -> Iterator[tuple[Any, ...]]:
    """Yield, for each output row, its member of each list along the path.

    An empty list gives one row of nulls.
    """
    if not steps:
        yield ()
    elif steps[0] is _EACH:
        value = _decoded(value)
        for member in (value if isinstance(value, list) else [value]) or [None]:
            for inner in _unnest(_decoded(member), steps[1:]):
                yield (_decoded(member), *inner)
    else:
        yield from _unnest(_child(value, steps[0]), steps[1:])


def _child(value: Any, key: str) -> Any:
    value = _decoded(value)
    return value.get(key) if isinstance(value, dict) else None


def _follow(value: Any, steps: Steps, members: tuple[Any, ...]) -> str | None:
    chosen = iter(members)
    for step in steps:
        value = next(chosen) if step is None else _child(value, step)
    text = cell_text(value)
    return None if text and has_undecodable_bytes(text) else text

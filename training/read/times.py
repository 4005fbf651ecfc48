"""Finds how each time column is written. One late value, such as the 13th, may decide it."""

from collections.abc import Collection, Iterable

import pyarrow.compute as pc

from recommender.data.values import AmbiguousTimeError, parse_time, time_form
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk


def time_formats(
    chunks: Iterable[Chunk], columns: Collection[str], otherwise: dict[str, str] | None = None
) -> dict[str, str]:
    """Reads only as far as it must. `otherwise` settles the columns that stay ambiguous."""
    formats: dict[str, str] = {}
    doubts: dict[str, str] = {}
    undecided = set(columns)
    for chunk in chunks if undecided else ():
        for name in undecided & set(chunk.table.column_names):
            values = [v for v in chunk.table[name].unique().to_pylist() if v and v.strip()]
            if form := next(filter(None, (time_form(value.strip()) for value in values)), None):
                formats[name] = form
            elif name not in doubts and (doubt := _doubt(chunk, name, values)):
                doubts[name] = doubt
            # Dates such as 01/01/2024 raise no doubt, but the next day's will.
            is_iso = any(value.strip()[4:5] == "-" for value in values[:100])
            if form or (is_iso and name not in doubts):
                undecided.remove(name)
        if not undecided:
            break
    for name in sorted(undecided & set(doubts)):
        if name not in (otherwise or {}):
            raise InputError(doubts[name])
    return {name: form for name, form in (otherwise or {}).items() if name in columns} | formats


def _doubt(chunk: Chunk, name: str, values: list[str]) -> str | None:
    for value in values:
        try:
            parse_time(value)
        except AmbiguousTimeError as error:
            line = chunk.lines[pc.index(chunk.table[name], value).as_py()]
            return f"{chunk.place(line)}, column {name!r}: {quoted(value)} {error}."
        except ValueError:
            continue  # reported as a bad row when its turn comes
    return None

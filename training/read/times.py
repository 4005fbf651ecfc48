"""Infers each time column's format. One late value, such as a day above 12, may decide it."""

from collections.abc import Collection, Iterable

import pyarrow.compute as pc

from recommender.data.time_forms import proven_format
from recommender.data.values import (
    ISO_MOMENTS,
    AmbiguousTimeError,
    parse_time,
)
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk


def time_formats(
    chunks: Iterable[Chunk], columns: Collection[str], otherwise: dict[str, str] | None = None
) -> dict[str, str]:
    """Return the format of each column whose values show one, reading no further than needed.

    `otherwise` gives formats for the columns that stay undecided. Raise InputError for an ambiguous
    column that has none there.
    """
    formats: dict[str, str] = {}
    ambiguities: dict[str, str] = {}  # by column, the message for its first ambiguous value
    undecided = set(columns)
    if not undecided:
        return formats
    for chunk in chunks:
        for name in undecided & set(chunk.table.column_names):
            distinct = chunk.table[name].unique().to_pylist()
            values = [value for value in distinct if value and value.strip()]
            form = proven_format(values)
            if form:
                formats[name] = form
                undecided.remove(name)
            elif name not in ambiguities:
                ambiguity = _first_ambiguity(chunk, name, values)
                if ambiguity:
                    ambiguities[name] = ambiguity
                # Only ISO dates end the search: 01/01/2024 is unambiguous, but 02/01/2024 is not.
                elif _has_iso_dates(values):
                    formats[name] = ISO_MOMENTS
                    undecided.remove(name)
        if not undecided:
            break
    defaults = {name: form for name, form in (otherwise or {}).items() if name in columns}
    for name in sorted(undecided & set(ambiguities)):
        if name not in defaults:
            raise InputError(ambiguities[name])
    return defaults | formats


def _has_iso_dates(values: list[str]) -> bool:
    return any(value.strip()[4:5] == "-" for value in values[:100])


def _first_ambiguity(chunk: Chunk, name: str, values: list[str]) -> str | None:
    for value in values:
        try:
            parse_time(value)
        except AmbiguousTimeError as error:
            line = chunk.lines[pc.index(chunk.table[name], value).as_py()]
            return f"{chunk.place(line)}, column {name!r}: {quoted(value)} {error}."
        except ValueError:
            continue  # it is reported as a bad row when the rows are encoded
    return None

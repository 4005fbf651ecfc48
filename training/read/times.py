"""Finds how each time column is written. One late value, such as the 13th, may decide it."""

import re
from collections.abc import Collection, Iterable
from statistics import median

import pyarrow.compute as pc

from recommender.data.values import (
    EPOCH_MOMENTS,
    ISO_MOMENTS,
    AmbiguousTimeError,
    compact_forms,
    is_zero,
    parse_time,
    time_form,
)
from recommender.errors import InputError, quoted
from training.read.chunk import Chunk

_VALUES_POLLED = 500
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_YEAR_MONTH_DAY = "%Y%m%d"
_LEAST_MOMENT = 1e8  # 1973. Smaller numbers count from some start of their own, which may be 0.


def time_formats(
    chunks: Iterable[Chunk], columns: Collection[str], otherwise: dict[str, str] | None = None
) -> dict[str, str]:
    """Reads only as far as it must. `otherwise` settles the columns that stay ambiguous."""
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
                # Only ISO dates end the search. 01/01/2024 is not ambiguous, but the next day is.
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


def proven_format(values: list[str]) -> str | None:
    """Most of the values decide between dates and numbers, so that a stray one does not."""
    values = [value.strip() for value in values if not is_zero(value.strip())]
    first = values[:_VALUES_POLLED]
    compact = [forms for forms in map(compact_forms, first) if forms]
    if 2 * len(compact) > len(first):
        return _YEAR_MONTH_DAY if [_YEAR_MONTH_DAY] in compact else None
    numbers = [abs(float(value)) for value in first if _NUMBER.fullmatch(value)]
    are_numbers = 2 * len(numbers) >= len(first)
    for form in map(time_form, values):
        if form == "epoch" and are_numbers:
            return EPOCH_MOMENTS if numbers and median(numbers) > _LEAST_MOMENT else form
        if form and form != "epoch":
            return form
    return None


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
            continue  # reported as a bad row when its turn comes
    return None

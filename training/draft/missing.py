"""Finds the texts that a file writes for a missing value."""

from collections.abc import Iterable

from recommender.data.dominance import PLACEHOLDERS, dominant_ids
from recommender.data.values import BLANK_WORDS
from training.draft.columns import ColumnProfile

_NEVER_A_VALUE = {
    "NULL",
    "null",
    "\\N",
    "?",
    "N/A",
    "n/a",
    "#N/A",
    "NaN",
    "nan",
    "<NA>",
    "(not set)",
}
_LEAST_SHARE = 0.001
_AMONG_NUMBERS = BLANK_WORDS | {
    "?",
    "<na>",
    "(not set)",
    "-",
    "--",
    ".",
    "unknown",
    "undefined",
    "nat",
}


def markers(columns: Iterable[ColumnProfile], ids: Iterable[ColumnProfile]) -> list[str]:
    """`NA` may be Namibia, so such a word counts only among numbers, times, or roles' `ids`."""
    found = set()
    for column in columns:
        for value in _NEVER_A_VALUE.intersection(column.values):
            if column.is_among([value]).mean() >= _LEAST_SHARE:
                found.add(value)
        suspects = {value for value in column.values if value.casefold() in _AMONG_NUMBERS}
        if suspects - found:
            rest = column.without(suspects | found)
            if rest.values and (rest.numbers is not None or rest.type == "time" or rest.is_binary):
                found |= suspects
    for column in ids:
        found |= {value for value in column.values if value.casefold() in BLANK_WORDS}
        # A number cannot be a marker, which holds for every column.
        found |= {id for id in placeholder_ids(column) if not id.lstrip("-").isdigit()}
    return sorted(found)


def placeholder_ids(column: ColumnProfile) -> list[str]:
    """Those such as `guest` or `0`, where they have far more rows than any real id."""
    commonest = (-column.counts).argsort()[:32]
    counts = {column.values[place]: int(column.counts[place]) for place in commonest}
    dominant = dominant_ids(counts, int(column.counts.sum()))
    return [id for id in dominant if id.casefold() in PLACEHOLDERS]

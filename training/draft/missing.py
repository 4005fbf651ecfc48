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
    """Return the texts that stand for a missing value in these columns.

    `NA` may be Namibia, so such a word counts only in a numeric, time or binary column, or in
    `ids`, the possible user and item columns.
    """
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
        # A marker applies to every column, so a number such as 0 cannot be one.
        found |= {id for id in placeholder_ids(column) if not id.lstrip("-").isdigit()}
    return sorted(found)


def placeholder_ids(column: ColumnProfile) -> list[str]:
    """Return the ids such as `guest` or `0` that have far more rows than any real id."""
    commonest = (-column.counts).argsort()[:32]
    counts = {column.values[place]: int(column.counts[place]) for place in commonest}
    dominant = dominant_ids(counts, int(column.counts.sum()))
    return [id for id in dominant if id.casefold() in PLACEHOLDERS]

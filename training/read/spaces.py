"""Handles files whose values are separated by spaces."""

import re
from collections import Counter

_QUOTED_OR_SPACES = re.compile(r'("[^"\n]*")|( ) +')
_LIBFM_ROW = re.compile(r"\S+( +\w+(:\w+)?:[-+.\deE]+)+")
_LEAST_REGULARITY = 0.8


def with_single_spaces(text: str) -> str:
    """Collapse runs of spaces outside quotes, and trim each line. `text` must be whole lines.

    Columns are often aligned with several spaces, which count as one separator.
    """
    if "  " in text:
        text = _QUOTED_OR_SPACES.sub(r"\1\2", text)
    return text.replace(" \n", "\n").replace("\n ", "\n").removeprefix(" ")


def layout_without_columns(lines: list[str]) -> str | None:
    """Return an error message if the lines are in a known non-tabular layout, or else None."""
    lines = [line.strip() for line in lines if line.strip()]
    if len(lines) < 2:
        return None
    if all(_LIBFM_ROW.fullmatch(line) for line in lines):
        return (
            "is in the libFM or libSVM format, whose features have numbers and no names. "
            "Give the table that it was made from, with a column for each feature."
        )
    rows = [line.split() for line in lines]
    ((_, usual_count),) = Counter(map(len, rows)).most_common(1)
    are_ids = all(any(map(str.isdigit, word)) for row in rows[1:] for word in row)
    if are_ids and usual_count < _LEAST_REGULARITY * len(rows):
        return (
            "seems to have one line for each user, with all of their items. "
            "Write a row for each event: user, item and position."
        )
    return None

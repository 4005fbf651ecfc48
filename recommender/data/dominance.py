"""Detects ids that stand for many users or items, such as `NA` or `guest`."""

import re
from collections.abc import Mapping

from recommender.data.values import BLANK_WORDS

# These ids are never a real user, however few rows they have. They are compared in lower case.
NO_PERSON = [
    "(not set)",
    "00000000-0000-0000-0000-000000000000",
    "[object object]",
    "anonymous",
    "guest",
    "null",
    "undefined",
]
PLACEHOLDERS = BLANK_WORDS | {*NO_PERSON, "-", "-1", "0", "?", "anon", "unknown"}
ROUNDED = re.compile(r"\d([.,]\d{1,9})?[Ee]\+[1-3]\d")  # as a spreadsheet saves 4.00638E+12
_LEAST_IDS = 5
_LEAST_ROWS = 20
_CROWD_SHARE = 0.25
_CROWD_RATIO = 10


def dominant_ids(counts: Mapping[str, int], rows: int) -> list[str]:
    """Return the ids that are implausibly frequent in a column with `rows` non-blank values.

    `counts` must include the most frequent ids. The top real user or item is seldom several times
    as frequent as the next. So an id is dominant if it has at least 20 rows, 10% of all rows, and 5
    times the rows of any other ordinary id. The last two limits are 2% and 3 times for a
    placeholder such as `guest`, and 1% and 1 time for a word that means a blank, such as `NA`.
    """
    if len(counts) < _LEAST_IDS:
        return []
    ranked = sorted(counts, key=lambda id: (-counts[id], id))
    ordinary = [id for id in ranked if id.casefold() not in PLACEHOLDERS]
    dominant = []
    for id in ranked[:_LEAST_IDS]:
        rival = next((counts[other] for other in ordinary if other != id), 0)
        least_share, least_ratio = 0.1, 5
        if id.casefold() in BLANK_WORDS:
            least_share, least_ratio = 0.01, 1
        elif id.casefold() in PLACEHOLDERS:
            least_share, least_ratio = 0.02, 3
        if counts[id] >= max(_LEAST_ROWS, least_share * rows, least_ratio * rival):
            dominant.append(id)
    return dominant


def placeholder_users(counts: Mapping[str, int], rows: int) -> list[str]:
    """Return the dominant user ids that cannot be one person.

    Such an id is spelt like a placeholder, or has a quarter of the rows and ten times as many as
    the most frequent id that is not dominant.
    """
    dominant = dominant_ids(counts, rows)
    rival = max((count for id, count in counts.items() if id not in dominant), default=0)
    crowd = max(_CROWD_SHARE * rows, _CROWD_RATIO * rival)
    return [id for id in dominant if id.casefold() in PLACEHOLDERS or counts[id] >= crowd]

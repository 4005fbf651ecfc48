"""Tells an id that stands for many people or things, such as `NA` or `guest`, from a busy one."""

import re
from collections.abc import Iterable, Mapping

from recommender.data.values import BLANK_WORDS

PLACEHOLDERS = BLANK_WORDS | {
    "-",
    "-1",
    "0",
    "?",
    "(not set)",
    "anon",
    "anonymous",
    "guest",
    "undefined",
    "unknown",
    "00000000-0000-0000-0000-000000000000",
}
_ROUNDED = re.compile(r"\d([.,]\d{1,9})?[Ee]\+[1-3]\d")
_LEAST_IDS = 5
_LEAST_ROWS = 20


def dominant_ids(counts: Mapping[str, int], rows: int) -> list[str]:
    """`counts` has at least the commonest ids of a column that has values in so many `rows`.

    Among real users and items the first is seldom several times as common as the next. Less is
    asked of an id that is spelt like a placeholder. A word for a blank need only be common.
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


def rounded_id(ids: Iterable[str]) -> str | None:
    """One that a spreadsheet has saved as `4.00638E+12`, and so made equal to others."""
    return min(filter(_ROUNDED.fullmatch, ids), default=None)

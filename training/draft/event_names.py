"""What the values of a log say about its events: their types, and the states of orders."""

import re
from collections.abc import Collection

# The first pattern that a type's name has gives its weight. None drops its rows.
_WEIGHTS: dict[str, float | None] = {
    "remov|return|refund|cancel|dislike|un(like|fav|follow|sub)|not.?interest": 0,
    "thumbs?.?down|hide|skip|dismiss": 0,
    "impress|shown|expos|view.item.list|list.viewed|fail": None,
    "checkout|payment|shipping": 5,
    "cart|basket|bag|added|wish|fav|like|save|share|bookmark|follow|comment|thumbs?.?up": 3,
    "purchas|buy|bought|order|transaction|sale|paid|conver|subscri|book": 10,
    "view|click|pv|detail|visit|play|watch|listen|read|select": 1,
}
_UNDONE = re.compile(r"(wc-|order.)?(cancel|refunded|returned|failed|void|declined|fraud)", re.I)
_MOST_UNNAMED_TYPES = 12


def is_known(event_type: str) -> bool:
    return any(re.search(pattern, event_type.casefold()) for pattern in _WEIGHTS)


def weight_of(event_type: str) -> float | None:
    """None for one that is no act of the user's, and 1 for one that is not known."""
    for pattern, weight in _WEIGHTS.items():
        if re.search(pattern, event_type.casefold()):
            return weight
    return 1


def are_event_types(values: Collection[str]) -> bool:
    """For a column whose name does not say so: a few values, nearly all known, and not alike."""
    if len(values) > _MOST_UNNAMED_TYPES:
        return False
    known = list(filter(is_known, values))
    return len(known) >= 0.75 * len(values) and len(set(map(weight_of, known))) > 1


def is_undone(status: str) -> bool:
    """Of an order that was no purchase in the end. One that was partly refunded still was."""
    return _UNDONE.match(status) is not None

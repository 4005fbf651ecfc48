"""Interprets the names of event types and of order statuses in a log."""

import re
from collections.abc import Collection
from functools import lru_cache

UNDO = "undo"
SHOWN = "shown"
VIEW = "view"
FAILED = "failed"  # such as a payment. It says nothing of the user's taste.
# The first pattern that is found in a type's name gives its kind.
_PATTERNS = {
    UNDO: "remov|return|refund|cancel|dislike|un(like|fav|follow|sub)|not.?interest"
    "|thumbs?.?down|hide|skip|dismiss",
    SHOWN: "impress|shown|expos|view.item.list|list.viewed",
    FAILED: "fail",
    "checkout": "checkout|payment|shipping",
    "cart": "cart|basket|bag|added|wish|fav|like|save|share|bookmark|follow|comment|thumbs?.?up",
    "purchase": "purchas|buy|bought|order|transaction|sale|paid|conver|subscri|book",
    VIEW: "view|click|pv|detail|visit|select",
    "play": "play|watch|listen|read",
}
_DRAFTED_WEIGHTS = {UNDO: 0, SHOWN: 0, FAILED: None, "checkout": 5, "cart": 3, "purchase": 10}
# Weights by kind for a job without `event`. Rows from files, and all other kinds, weigh 1.
DEFAULT_WEIGHTS = {UNDO: 0.0, SHOWN: 0.0, VIEW: 0.1, "cart": 0.3, "checkout": 0.5}
_UNDONE = re.compile(r"(wc-|order.)?(cancel|refunded|returned|failed|void|declined|fraud)", re.I)
_MOST_UNNAMED_TYPES = 12


@lru_cache(maxsize=4096)
def kind_of(event_type: str | None) -> str | None:
    """Return the kind of event that a type's name stands for, or None for an unknown name."""
    name = (event_type or "").casefold()
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, name)), None)


def is_known(event_type: str) -> bool:
    return kind_of(event_type) is not None


def weight_of(event_type: str) -> float | None:
    """Return the weight that `init` drafts, or None for a type that says nothing about taste."""
    return _DRAFTED_WEIGHTS.get(kind_of(event_type) or "", 1)


def default_type(event_type: str | None) -> str | None:
    """Return the type that a job without `event` stores: a key of `DEFAULT_WEIGHTS`, or None."""
    kind = kind_of(event_type)
    return kind if kind in DEFAULT_WEIGHTS else None


def are_event_types(values: Collection[str]) -> bool:
    """Return whether a column's values look like event types, whatever the column is called.

    There must be at most 12 values. At least 75% must be known types, with at least two different
    weights.
    """
    if len(values) > _MOST_UNNAMED_TYPES:
        return False
    known = list(filter(is_known, values))
    return len(known) >= 0.75 * len(values) and len(set(map(weight_of, known))) > 1


def is_undone(status: str) -> bool:
    """Return whether an order's status means that it was not a purchase in the end.

    A partly refunded order still counts as a purchase.
    """
    return _UNDONE.match(status) is not None

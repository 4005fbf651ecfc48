"""Visitors, who are known only by their browser's id, and their sign-ins.

A visitor is stored as a user whose id has a prefix. Without it, the visitor `5` would share a
history with the customer `5`, and any browser could ask for that customer's lists.
"""

from typing import NamedTuple

from embeddings.keys import canonical_id
from recommender.data.dominance import PLACEHOLDERS
from recommender.data.frame import Column, Frame
from recommender.features.schema import Schema

PREFIX = "visitor:"


class SignIn(NamedTuple):
    """An account takes the visitor's anonymous events up to `time`, of those recorded so far."""

    serial: int
    visitor: int
    user: int
    """These two are keys. An erasure leaves a sign-in by `MISSING_KEY`, so that no later account
    takes the anonymous rows that files and versions have from before it."""
    time: float
    user_id: str | None


def as_user(visitor: object) -> str | None:
    """Return the user id under which a visitor's events are kept, or None for a placeholder."""
    text = canonical_id(visitor)
    return PREFIX + text if text and text.casefold() not in PLACEHOLDERS else None


def is_visitor(user: str) -> bool:
    return user.startswith(PREFIX)


def fill_in_visitors(schema: Schema, frame: Frame) -> None:
    """Let each row's visitor stand in for a user who is blank, or a placeholder."""
    if schema.visitor not in frame.columns:
        return
    name, visitor = str(schema.user), str(schema.visitor)
    accounts = frame.parse(
        name, lambda id: None if schema.is_placeholder(id) else canonical_id(id), None
    )
    visitors = Column(frame.parse(visitor, as_user, None), frame.column(visitor).index)
    frame.set(name, Column(accounts, frame.column(name).index).or_else(visitors, frame.size))

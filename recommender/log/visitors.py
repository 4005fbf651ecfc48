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
    """A visitor's sign-in to an account.

    The account takes over the visitor's events that are recorded so far and dated up to `time`.
    """

    serial: int
    visitor: int
    user: int
    """`visitor` and `user` are keys.

    An erasure leaves a sign-in whose user is `MISSING_KEY`. That stops a later account from taking
    over the visitor's earlier anonymous rows, which files and versions may still hold.
    """
    time: float
    user_id: str | None


def as_user(visitor: object) -> str | None:
    """Return the user id under which a visitor's events are kept, or None for a placeholder."""
    text = canonical_id(visitor)
    return PREFIX + text if text and text.casefold() not in PLACEHOLDERS else None


def is_visitor(user: str) -> bool:
    return user.startswith(PREFIX)


def fill_in_visitors(schema: Schema, frame: Frame) -> None:
    """Replace each blank or placeholder user in the frame with that row's visitor."""
    if schema.visitor not in frame.columns:
        return
    name, visitor = str(schema.user), str(schema.visitor)
    accounts = frame.parse(
        name, lambda id: None if schema.is_placeholder(id) else canonical_id(id), None
    )
    visitors = Column(frame.parse(visitor, as_user, None), frame.column(visitor).index)
    frame.set(name, Column(accounts, frame.column(name).index).or_else(visitors, frame.size))

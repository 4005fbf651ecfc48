"""Assigns visitors' events to accounts, within a transaction of the live log.

A sign-in claims the visitor's anonymous events up to its time. Later events go to the next account
that signs in as that visitor. So two accounts on one device never share an event.
"""

import time
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa

from embeddings.keys import MISSING_KEY, id_key
from service.live import people
from service.live.tables import events, of_user, sign_ins


class NewSignIn(NamedTuple):
    """A sign-in to record. `visitor_id` is in user-id form: see `visitors.as_user`."""

    visitor_id: str
    time: float
    user_id: str


def assign_late(connection: sa.Connection, model: str, rows: Sequence[dict[str, Any]]) -> None:
    """Assign late anonymous events to the account that has since signed in. Modifies `rows`."""
    known = _by_visitor(connection, model, {row["user_key"] for row in rows})
    for row in rows:
        later = (each for each in known.get(row["user_key"], ()) if row["time"] <= each.time)
        account = next((each.user_key for each in later), MISSING_KEY)
        if account != MISSING_KEY:
            row["user_key"] = account


def record(connection: sa.Connection, model: str, new: Sequence[NewSignIn], serial: int) -> None:
    """Store sign-ins, and move the events that they claim to their accounts.

    The caller must have reserved the `len(new)` serials after `serial`. Most sign-ins neither claim
    an event nor change the visitor's account, and are not stored.
    """
    # Of a visitor's consecutive sign-ins to one account, the last claims all that the others would.
    runs = groupby(sorted(new, key=lambda each: each[:2]), lambda each: each[::2])
    lasts = [list(run)[-1] for _, run in runs]
    visitors = {id_key(each.visitor_id) for each in lasts}
    known = _by_visitor(connection, model, visitors)
    accounts = {visitor: rows[-1].user_key for visitor, rows in known.items()}
    oldest: dict[int, float] = {}
    for some in people.in_batches(list(visitors)):
        theirs = sa.select(events.c.user_key, events.c.time).where(of_user(events, model, some))
        for key, moment in connection.execute(theirs):
            oldest[key] = min(moment, oldest.get(key, moment))

    rows: list[dict[str, Any]] = []
    for each in lasts:
        visitor, user = id_key(each.visitor_id), id_key(each.user_id)
        if accounts.get(visitor) != user or oldest.get(visitor, float("inf")) <= each.time:
            accounts[visitor] = user
            row = {"model": model, "serial": serial + 1 + len(rows), "time": each.time}
            rows.append(row | {"visitor_key": visitor, "user_key": user})
    if not rows:
        return
    connection.execute(sa.insert(sign_ins), rows)
    people.store(connection, model, {id_key(each.user_id): each.user_id for each in lasts}, {})
    claims = [
        {"visitor": row["visitor_key"], "account": row["user_key"], "until": row["time"]}
        for row in rows
        if row["visitor_key"] in oldest
    ]
    if claims:
        is_claimed = of_user(events, model, [sa.bindparam("visitor")])
        claim = sa.update(events).where(is_claimed, events.c.time <= sa.bindparam("until"))
        connection.execute(claim.values(user_key=sa.bindparam("account")), claims)


def erase(
    connection: sa.Connection, model: str, user: int, visitors: Collection[int], serial: int
) -> None:
    """Detach a user's sign-ins from their account, and add an ownerless one for each visitor.

    The new sign-ins take the serials just below `serial`. They stop a later account from claiming
    the visitors' earlier events.
    """
    connection.execute(
        sa.update(sign_ins).where(of_user(sign_ins, model, [user])).values(user_key=MISSING_KEY)
    )
    nobody = {"model": model, "user_key": MISSING_KEY, "time": time.time()}
    rows = [
        nobody | {"serial": serial - n, "visitor_key": key} for n, key in enumerate(visitors, 1)
    ]
    if rows:
        connection.execute(sa.insert(sign_ins), rows)


def _by_visitor(
    connection: sa.Connection, model: str, keys: Collection[int]
) -> dict[int, list[sa.Row]]:
    """Return each visitor's sign-ins, the oldest first."""
    by_visitor: dict[int, list[sa.Row]] = {}
    for some in people.in_batches(list(keys)):
        query = sa.select(sign_ins).where(of_user(sign_ins, model, some, "visitor_key"))
        for row in connection.execute(query.order_by(sign_ins.c.serial)):
            by_visitor.setdefault(row.visitor_key, []).append(row)
    return by_visitor

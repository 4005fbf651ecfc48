"""Applies sign-ins to a version that is being served.

The database has already moved a visitor's events to the account. A process must do the same with
the events that it holds in memory, and with the history that its version stores for the visitor.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from embeddings.keys import MISSING_KEY
from recommender.log.event_log import EventLog
from recommender.log.histories import SEEN_ONLY
from recommender.log.identity import EventKeys
from recommender.log.live_events import EventArrays, LiveEvents
from recommender.log.visitors import SignIn
from recommender.store.forgotten import ForgottenUsers


class Accounts:
    """The visitors of each account, by the account's key. Requests read it without a lock."""

    def __init__(self) -> None:
        self._firsts: dict[int, tuple[int, int]] = {}
        self._adopted: dict[int, list[int]] = {}

    def first_visitor(self, user: int) -> int | None:
        """Return the visitor that the account first signed in from. Traffic splits assign by it."""
        return self._firsts.get(user, (None, 0))[0]

    def adopted(self, user: int) -> list[int]:
        """Return the visitors whose stored histories this account has taken over."""
        return self._adopted.get(user, [])

    def add(self, sign_ins: Sequence[SignIn], adopting: Sequence[SignIn]) -> None:
        for each in sign_ins:
            if each.user != MISSING_KEY:
                self._firsts.setdefault(each.user, (each.visitor, each.serial))
        for each in adopting:
            self._adopted.setdefault(each.user, []).append(each.visitor)

    def forget(self, forgotten: ForgottenUsers) -> None:
        for user, serial in zip(forgotten.keys.tolist(), forgotten.serials.tolist(), strict=True):
            if user in self._firsts and self._firsts[user][1] < serial:
                del self._firsts[user]
                self._adopted.pop(user, None)


def take_claimed(held: LiveEvents, sign_ins: Sequence[SignIn]) -> tuple[EventArrays, np.ndarray]:
    """Remove the events that these sign-ins take over. Return them, and each one's account."""
    by_visitor: dict[int, list[SignIn]] = {}
    for each in sign_ins:
        by_visitor.setdefault(each.visitor, []).append(each)

    def account(visitor: int, serial: int, time: float) -> int:
        later = (each for each in by_visitor[visitor] if serial < each.serial and time <= each.time)
        return next((each.user for each in later), MISSING_KEY)

    def accounts(events: EventArrays) -> np.ndarray:
        columns = (events.users.tolist(), events.serials.tolist(), events.times.tolist())
        return np.fromiter(map(account, *columns), np.int64, len(events))

    visitors = np.array(list(by_visitor), np.int64)
    claimed = held.remove(visitors, lambda events: accounts(events) != MISSING_KEY)
    return claimed, accounts(claimed)


def adopting(log: EventLog, sign_ins: Sequence[SignIn], after: int) -> list[SignIn]:
    """Return the first sign-in after the serial `after` of each visitor with a stored history."""
    firsts = {each.visitor: each for each in reversed(sign_ins) if each.serial > after}
    firsts = {visitor: each for visitor, each in firsts.items() if each.user != MISSING_KEY}
    is_stored = log.stored_users(np.array(list(firsts), np.int64)) >= 0
    return list(compress(firsts.values(), is_stored))


def adopted_events(stored: EventLog, sign_ins: Sequence[SignIn]) -> EventArrays:
    """Return the visitors' stored histories as live events of their accounts."""
    if not sign_ins:
        return EventArrays.concat([])
    serials, visitors, users = np.array([each[:3] for each in sign_ins], np.int64).T
    events = stored_as_live(stored, visitors, users, serials)
    # The version has counted these votes already, so each withdraws itself.
    return replace(events, withdrawn_strengths=events.strengths.clip(0))


def stored_as_live(
    stored: EventLog, keys: np.ndarray, users: np.ndarray, serials: np.ndarray
) -> EventArrays:
    """Return the stored history of each `keys[i]` as live events of `users[i]`."""
    histories = stored.histories(keys)
    owners = histories.entries.owners
    strengths = np.full(len(owners), SEEN_ONLY)
    strengths[histories.is_positive] = histories.events.items.weights_or_ones
    # Without timestamps, use indices as times: they keep the order and precede any live event.
    times = histories.times if stored.settings.has_clock else np.arange(len(owners), dtype=float)
    events = EventKeys(
        users[owners], stored.items.keys[histories.entries.ids], times, histories.types
    )
    return EventArrays.of(serials[owners], events, strengths, histories.baskets, histories.contexts)

"""Keeps one vote per user, item and event type as live events arrive. See `Histories.votes`.

An event withdraws its user's last vote for that item and type, and casts a new one. Counts thus
remain sums over events, and a thousand hits by one visitor add up to one.
"""

from dataclasses import replace

import numpy as np

from embeddings.keys import is_among
from recommender.log.event_log import EventLog
from recommender.log.identity import EventKeys
from recommender.log.live_events import EventArrays

_USERS_AT_ONCE = 4096


def with_withdrawals(arrived: EventArrays, log: EventLog) -> EventArrays:
    """Return the events with the vote that each withdraws. `log` must not contain them yet."""
    withdrawn_times = arrived.times.copy()
    withdrawn_strengths = np.zeros(len(arrived), np.float32)
    positive = np.flatnonzero(arrived.strengths > 0)
    by_user = positive[np.argsort(arrived.users[positive], kind="stable")]
    _, starts = np.unique(arrived.users[by_user], return_index=True)
    for rows in np.split(by_user, starts[_USERS_AT_ONCE::_USERS_AT_ONCE]):
        if len(rows):
            withdrawn_times[rows], withdrawn_strengths[rows] = _withdrawn(arrived.take(rows), log)
    return replace(
        arrived, withdrawn_times=withdrawn_times, withdrawn_strengths=withdrawn_strengths
    )


def _withdrawn(new: EventArrays, log: EventLog) -> tuple[np.ndarray, np.ndarray]:
    """Return the time and the strength of the vote that each of these positive events withdraws."""
    ballots = EventKeys(new.users, new.items, types=new.types).hashes()
    earlier = _standing_votes(np.unique(new.users), np.sort(ballots), log)
    ballots, times, strengths = map(
        np.concatenate, zip(earlier, (ballots, new.times, new.strengths), strict=True)
    )
    # A ballot is a (user, item, type) hash. For each event, find the standing vote: the one with
    # the latest timestamp among the same ballot's events that arrived before it.
    order = np.argsort(ballots, kind="stable")
    ranks = np.empty(len(order), np.int64)
    by_rank = np.lexsort((times, ballots))
    ranks[by_rank] = np.arange(len(order))
    standing = np.empty(len(order), np.int64)
    standing[order[1:]] = by_rank[np.maximum.accumulate(ranks[order])][:-1]
    own = np.arange(len(order))
    standing[order[0]] = order[0]
    is_first = (standing == own) | (ballots[standing] != ballots)
    # An event that is older than the standing vote must change nothing, so it withdraws itself.
    withdrawn = np.where(is_first | (ranks[standing] > ranks), own, standing)
    # Withdraw at most the new strength. A live event has no `weight` column, and buying again must
    # not lower a heavier stored vote.
    votes = np.where(is_first, 0, np.minimum(strengths[withdrawn], strengths))
    return times[withdrawn][-len(new) :], votes[-len(new) :]


def _standing_votes(users: np.ndarray, ballots: np.ndarray, log: EventLog) -> list[np.ndarray]:
    """Return the ballots, times and strengths of these users' positive events in `ballots`."""
    histories = log.stored
    entries = histories.entries(log.stored_users(users), last=log.last)
    items = log.items.keys[histories.items[entries.ids]]
    times = np.zeros(len(items))  # without timestamps, stored events precede all live ones
    if log.settings.has_clock and histories.times is not None:
        times = histories.times[entries.ids]
    stored = (
        EventKeys(users[entries.owners], items, types=histories.types_of(entries.ids)).hashes(),
        times,
        histories.entry_strengths(entries.ids),
    )
    _, live = log.live.of_users(users)
    held = (
        EventKeys(live.users, live.items, types=live.types).hashes(),
        live.times,
        live.strengths,
    )
    columns = [np.concatenate(pair) for pair in zip(stored, held, strict=True)]
    is_wanted = is_among(columns[0], ballots) & (columns[2] > 0)
    return [column[is_wanted] for column in columns]

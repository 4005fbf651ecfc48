"""Signals of when a user is due to repeat an item, from their own interval and all users'."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags, offsets_of
from recommender.log.event_log import EventLog
from recommender.log.histories import Events, starts_run
from recommender.log.item_array import ItemArray
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sparse_scores import SparseScores

_PRIOR_USERS = 5
_LATEST_EVENTS = 2000
_VISIT_HALF_LIFE = 4


def count_repeats(log: EventLog) -> np.ndarray:
    """Return float32 [3, items], or no rows unless the log has timestamps and keeps repeats.

    The rows are an item's number of users, the number who repeated it, and the sum over users of
    log(1 + their mean interval in seconds).
    """
    if not (log.settings.has_clock and log.settings.keeps_repeats):
        return np.zeros((0, len(log.items.keys)), np.float32)
    return log.total("repeats", partial(_repeats, log)).astype(np.float32)


def _repeats(log: EventLog, user_keys: np.ndarray) -> np.ndarray:
    events = log.histories(user_keys).events
    entries, intervals = _habits(events)
    items = events.items.ids[entries.ids[entries.lengths.cumsum() - 1]]
    rows = (None, intervals > 0, np.log1p(intervals))
    return np.array([np.bincount(items, row, len(log.items.keys)) for row in rows], float)


def _habits(events: Events) -> tuple[Bags, np.ndarray]:
    """Return each distinct (user, item) pair's event indexes, in order, and its mean interval.

    The interval is in seconds, and is 0 for a pair with one event.
    """
    assert events.ages is not None
    pairs = events.items.owners << 32 | events.items.ids
    order = np.argsort(pairs, kind="stable")
    offsets = np.append(np.flatnonzero(starts_run(pairs[order])), len(pairs))
    spans = events.ages[order[offsets[:-1]]] - events.ages[order[offsets[1:] - 1]]
    return Bags(order, offsets), spans / np.maximum(np.diff(offsets) - 1, 1)


class DueItems:
    """A `CandidateSource` that proposes no items, and gives signals for the user's own items.

    A visit is all of a user's events with the same timestamp.
    """

    priors = dict.fromkeys(
        [
            "share who come back",
            "time since",
            "against the user's interval",
            "against the item's interval",
            "visits since",
            "share of visits",
            "share of recent visits",
            "visits",
            "idle against the visits' interval",
        ],
        0.0,
    )

    def __init__(self, repeats: Sequence[ItemArray]) -> None:
        self._repeats = repeats

    @cached_property
    def _usual(self) -> tuple[float, float]:
        """The share of (user, item) pairs that repeat, and their mean log interval."""
        users, returning, log_intervals = (each.total for each in self._repeats)
        return (returning + 1) / (users + 2), log_intervals / max(returning, 1)

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        own, of_users = users.once(self, partial(self._evidence, users.history))
        return Proposal(np.empty((len(users), 0), np.int64), partial(self._signals, own, of_users))

    def _signals(
        self, own: SparseScores, of_users: np.ndarray, positions: Bags
    ) -> list[np.ndarray]:
        users, returning = (each[positions.ids] for each in self._repeats[:2])
        share = (returning + _PRIOR_USERS * self._usual[0]) / (users + _PRIOR_USERS)
        return [np.log(share), *own.at(positions), *of_users.repeat(positions.lengths, axis=1)]

    def _evidence(self, history: Events) -> tuple[SparseScores, np.ndarray]:
        """Return the six signals of each user's own items, and two user signals, [2, users]."""
        events = history.last(_LATEST_EVENTS)
        items, ages, owners = events.items, events.ages, events.items.owners
        assert ages is not None
        starts_visit = starts_run(ages) | starts_run(owners)
        visits = items.sums(starts_visit.astype(np.int64))
        visits_ago = visits.cumsum()[owners] - starts_visit.cumsum()
        decays = np.exp2(-visits_ago / _VISIT_HALF_LIFE)
        idle = items.sums(ages * (items.steps_back == 0))
        span = items.sums(ages * starts_run(owners)) - idle
        idle_in_visits = idle * (visits - 1).clip(0) / np.where(span > 0, span, np.inf)
        of_users = np.array([np.log(visits.clip(1)), np.log1p(idle_in_visits)], np.float32)

        entries, intervals = _habits(events)
        assert entries.offsets is not None
        firsts, lasts = entries.ids[entries.offsets[:-1]], entries.ids[entries.offsets[1:] - 1]
        own, since = items.ids[lasts], ages[lasts]
        returning, log_intervals = (each[own] for each in self._repeats[1:])
        usual = (log_intervals + _PRIOR_USERS * self._usual[1]) / (returning + _PRIOR_USERS)
        all_visits = items.sums(decays * starts_visit)[owners[lasts]]
        signals = [
            np.log1p(since / 3600),
            np.log1p(since / np.where(intervals > 0, intervals, np.inf)),
            np.log1p(since / np.exp(usual)),
            np.log1p(visits_ago[lasts]),
            entries.lengths / (visits_ago[firsts] + 2),
            entries.sums(decays[entries.ids]) / (all_visits + 1),
        ]
        by_user = Bags(own, offsets_of(np.bincount(owners[lasts], minlength=len(items))))
        return SparseScores.of_terms(len(self._repeats[0]), by_user, signals), of_users

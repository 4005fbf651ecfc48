"""When a user is due to have an item again, by their own interval for it and by everybody's."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from recommender.log.event_log import EventLog
from recommender.log.histories import Events, starts_run
from recommender.models.protocols import Proposal, UserBatch

_PRIOR_USERS = 5
_LATEST_EVENTS = 2000
_VISIT_HALF_LIFE = 4


def count_repeats(log: EventLog) -> np.ndarray:
    """Return float32 [3, items], or no rows unless the log has a clock and keeps repeats.

    The rows are an item's users, those who came back for it, and the sum of the logarithms of their
    mean intervals.
    """
    if not (log.settings.has_clock and log.settings.keeps_repeats):
        return np.zeros((0, len(log.items.keys)), np.float32)
    return log.total("repeats", partial(_repeats, log)).astype(np.float32)


def _repeats(log: EventLog, user_keys: np.ndarray) -> np.ndarray:
    events = log.histories(user_keys).events
    items, _, _, intervals = _habits(events)
    rows = (None, intervals > 0, np.log1p(intervals))
    return np.array([np.bincount(items, row, len(log.items.keys)) for row in rows], float)


def _habits(events: Events) -> tuple[np.ndarray, ...]:
    """Return, for each distinct pair of a user and an item: the item, the indexes of its first and
    its last event, and the mean seconds between two of them, or 0."""
    assert events.ages is not None
    pairs = events.items.owners << 32 | events.items.ids
    order = np.argsort(pairs, kind="stable")
    starts = np.flatnonzero(starts_run(pairs[order]))
    counts = np.diff(starts, append=len(pairs))
    firsts, lasts = order[starts], order[starts + counts - 1]
    intervals = (events.ages[firsts] - events.ages[lasts]) / np.maximum(counts - 1, 1)
    return events.items.ids[firsts], firsts, lasts, intervals


class DueItems:
    """A `CandidateSource` that offers nothing, and gives evidence on the user's own items.

    A visit is all of a user's events at one time.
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

    def __init__(self, repeats: np.ndarray) -> None:
        self._repeats = repeats

    @cached_property
    def _usual(self) -> tuple[float, float]:
        """The share of users who come back for an item, and the logarithm of their interval."""
        users, returning, log_intervals = self._repeats.sum(axis=1)
        return (returning + 1) / (users + 2), log_intervals / max(returning, 1)

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        for user in range(len(users)):
            events = users.history.of_user(user).last(_LATEST_EVENTS)
            yield Proposal(np.empty(0, np.int64), partial(self._signals, events))

    def _signals(self, events: Events, positions: np.ndarray) -> list[np.ndarray]:
        ages = events.ages
        assert ages is not None
        usual_share, usual_interval = self._usual
        users, returning, log_intervals = self._repeats[:, positions]
        signals = np.zeros((len(self.priors), len(positions)))
        signals[0] = np.log((returning + _PRIOR_USERS * usual_share) / (users + _PRIOR_USERS))
        if not len(ages):
            return list(signals)

        visits_ago = starts_run(ages[::-1]).cumsum()[::-1] - 1
        visits = visits_ago[0] + 1
        signals[-2] = np.log(visits)
        if visits > 1:
            signals[-1] = np.log1p(ages[-1] * (visits - 1) / (ages[0] - ages[-1]))

        items, firsts, lasts, intervals = _habits(events)
        own = np.flatnonzero(is_among(positions, items))
        found = items.searchsorted(positions[own])
        since, interval = ages[lasts[found]], intervals[found]
        of_item = (log_intervals[own] + _PRIOR_USERS * usual_interval) / (
            returning[own] + _PRIOR_USERS
        )
        decays = np.exp2(-np.arange(visits) / _VISIT_HALF_LIFE)
        of_event = items.searchsorted(events.items.ids)
        signals[1:-2, own] = [
            np.log1p(since / 3600),
            np.log1p(since / np.where(interval > 0, interval, np.inf)),
            np.log1p(since / np.exp(of_item)),
            np.log1p(visits_ago[lasts[found]]),
            np.bincount(of_event)[found] / (visits_ago[firsts[found]] + 2),
            np.bincount(of_event, decays[visits_ago])[found] / (decays.sum() + 1),
        ]
        return list(signals)

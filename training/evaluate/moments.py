"""Chooses when a replay queries the model, and for which users.

A step is everything that one user chooses at one time, or from one shown list. A moment is a run of
consecutive steps by different users. All of them are queried with the log as it was before the
first. So each user's own history is exact, and other users' events lag by at most 15 steps. Runs
are sampled uniformly, so every step is equally likely to be evaluated.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import starts_run
from recommender.log.identity import EventKeys, latest_until
from recommender.log.live_events import EventArrays

_STEPS_A_BLOCK = 16
_STEPS_A_MOMENT = 8  # caps the moments near `most_steps` / 8, so short runs mean fewer steps
_USERS_SHARE = 0.005  # the largest share of the evaluated steps that one user or bot may have
_LEAST_STEPS_A_USER = 10
_PAGE_SECONDS = 5  # a user's impressions that are at most this far apart form one list
_CHOICE_SECONDS = 1800  # a choice is attributed to a list that showed the item within this time


@dataclass(frozen=True)
class Steps:
    """A sequence of steps. Each field has one row per step, and the bags hold event indices."""

    times: np.ndarray
    """When the list was shown or, if that is not known, when the user chose."""
    chosen: Bags
    shown: Bags

    def take(self, index: np.ndarray) -> "Steps":
        return Steps(self.times[index], self.chosen.take(index), self.shown.take(index))


def steps_of(events: EventArrays, is_impression: np.ndarray, may_ask: np.ndarray) -> Steps:
    """Group the positive events that `may_ask` marks into steps. Both are sorted by time."""
    keys = EventKeys(events.users, events.items, events.times)
    chosen = np.flatnonzero(may_ask & (events.strengths > 0))
    impressions = np.flatnonzero(is_impression)
    impressions = impressions[np.argsort(events.users[impressions], kind="stable")]
    starts_page = starts_run(events.users[impressions])
    starts_page[1:] |= np.diff(events.times[impressions]) > _PAGE_SECONDS
    offsets = np.append(np.flatnonzero(starts_page), len(impressions))
    pages = Bags(impressions, np.append(offsets, len(impressions)))  # the last is empty

    times = events.times[chosen]
    page = np.full(len(chosen), len(pages) - 1)
    latest = latest_until(keys.take(chosen), keys.take(impressions), times)
    seen = np.flatnonzero(latest >= 0)
    seen = seen[times[seen] - events.times[impressions[latest[seen]]] < _CHOICE_SECONDS]
    page[seen] = pages.owners_of(latest[seen])
    times[seen] = events.times[impressions[offsets[page[seen]]]]

    order = np.lexsort((events.users[chosen], times))
    starts = np.flatnonzero(starts_run(times[order]) | starts_run(events.users[chosen][order]))
    by_step = Bags(chosen[order], np.append(starts, len(order)))
    return Steps(times[order][starts], by_step, pages.take(page[order][starts]))


def choose_moments(times: np.ndarray, users: np.ndarray, most_steps: int) -> Bags:
    """Return a bag of step indices per moment, in time order.

    `times` and `users` are [steps], sorted by time.
    """
    runs: list[list[int]] = []
    asked: Counter[int] = Counter()
    most_a_user = max(_LEAST_STEPS_A_USER, _USERS_SHARE * most_steps)
    count = 0
    by_user = np.argsort(users, kind="stable")
    times_before = np.empty(len(times))  # the time of the same user's previous step
    times_before[by_user] = np.where(
        starts_run(users[by_user]), -np.inf, np.roll(times[by_user], 1)
    )
    starts = np.random.default_rng(0).permutation(np.arange(0, len(times), _STEPS_A_BLOCK))
    for start in starts.tolist():
        if count >= most_steps or len(runs) >= most_steps / _STEPS_A_MOMENT:
            break
        run_time = -np.inf
        for step, user in enumerate(users[start : start + _STEPS_A_BLOCK].tolist(), start):
            if asked[user] < most_a_user:
                if times_before[step] >= run_time:
                    runs.append([])
                    run_time = times[step]
                runs[-1].append(step)
                asked[user] += 1
                count += 1
    # Runs that start at one time, as in a log of dates, see the same log and are one moment.
    moments = Bags.of(sorted(runs))
    assert moments.offsets is not None
    starts = moments.offsets[:-1]
    return Bags(moments.ids, np.append(starts[starts_run(times[moments.ids[starts]])], count))

"""What a shop would do without a model: best sellers, and the customer's own items.

Every retrieval model is reported beside these, and a blend has them among its sources.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from embeddings.bags import Bags
from recommender.log.histories import Events
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import PopularityOrder, SparseScores, tie_breaks

_EVENT_HALF_LIVES = (3.0, 30.0, 0.5)  # counted in a user's events


def time_decays(events: Events, lives: Sequence[float]) -> list[np.ndarray]:
    """For each half-life in seconds, what is left of each event."""
    ages = np.zeros(len(events.items.ids)) if events.ages is None else events.ages
    return [np.exp2(-ages / life) for life in lives]


def step_decays(events: Events, lives: Sequence[float]) -> list[np.ndarray]:
    """The same by half-lives that are counted in a user's own events."""
    items = events.items
    steps_back = np.arange(len(items.ids) - 1, -1, -1)
    if len(items) > 1:
        steps_back -= (len(items.ids) - items.lengths.cumsum())[items.owners]
    return [np.exp2(-steps_back / life) for life in lives]


class PopularItems:
    """The `CandidateSource` of what is popular. It tells no user from another."""

    def __init__(self, counts: np.ndarray) -> None:
        """`counts` is [rows, items]. The first row is its own score, and the last all time."""
        self._orders = [PopularityOrder(row) for row in counts]
        self._log_counts = np.log(counts + 0.1).astype(np.float32)
        # A new item is taken for a rare one: validation cannot tell whether it was on offer.
        self._log_counts[-1] = np.log(np.maximum(counts[-1], 1))
        self.priors = {f"count {row}": 0.2 / len(counts) for row in range(len(counts))}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        first, *others = self._orders
        for user in range(len(users)):
            without = excluded.ids_of(user)
            tops = [order.best(count // 2, without, allowed) for order in others]
            tops.append(first.best(count, without, allowed))
            yield Proposal(np.concatenate(tops), self._signals)

    def _signals(self, positions: np.ndarray) -> list[np.ndarray]:
        return list(self._log_counts.take(positions, axis=1))


class OwnItems:
    """The `CandidateSource` of what a user has had: how often, and how lately."""

    def __init__(self, counts: np.ndarray, lives: Sequence[float], by_events: bool = True) -> None:
        """Its own score decays by the first of `lives`, in seconds, or without any by events.

        The items of one order would tie. `counts`, [items], settle that.
        """
        self._tie_breaks = tie_breaks(counts)
        self._lives = lives
        self._event_lives = _EVENT_HALF_LIVES if by_events else ()
        decays = len(lives) + len(self._event_lives)
        self.priors = {f"decayed {row}": 1.0 / decays for row in range(decays)}
        self.priors |= {"count": 0.5, "is own": 0.0}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Iterator[Proposal]:
        for user in range(len(users)):
            events = users.history.of_user(user)
            decays = [*time_decays(events, self._lives), *step_decays(events, self._event_lives), 1]
            items = events.items.ids
            strengths = events.items.weights_or_ones * self._tie_breaks[items]
            terms = [strengths * decay for decay in decays]
            scores = SparseScores(len(self._tie_breaks), items, terms)
            counts = [2 * count] + [count // 2] * (len(terms) - 1)
            candidates = scores.best(counts, excluded.ids_of(user), allowed)
            yield Proposal(candidates, partial(self._signals, scores), partial(_if_among, items))

    @staticmethod
    def _signals(scores: SparseScores, positions: np.ndarray) -> list[np.ndarray]:
        sums = scores.at(positions)
        return [*np.log1p(4 * sums), sums[-1] > 0]


def _if_among(items: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.where(np.isin(positions, items), positions, -1)

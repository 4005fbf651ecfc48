"""What a shop would do without a model: best sellers, and the customer's own items.

Every retrieval model is reported beside these, and a blend has them among its sources.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import chunks
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import PopularityOrder, SparseScores, tie_breaks
from recommender.store.histories import Events, Histories

# A half-life is the time that the newest of these shares of the log took. So it suits a news site
# and a furniture shop alike, and a stray date in 1970 does not move it.
_RECENT_SHARES = (0.003, 0.015, 0.06, 0.25)
_EVENT_HALF_LIVES = (3.0, 30.0, 0.5)  # counted in a user's events


def half_lives(histories: Histories, last: int) -> list[float]:
    """In seconds and rising, for the entries up to that part of a log that has a clock."""
    assert histories.times is not None
    entries = histories.sample_of_entries(last)
    ages = histories.ages(histories.times[entries], last)
    if not ages.any():
        return [1.0] * len(_RECENT_SHARES)
    lives = np.quantile(ages, _RECENT_SHARES)
    # One visitor's burst of hits on an item must not make all that came before it old.
    vote_ages = ages[histories.votes(last)[entries]]
    if len(vote_ages):
        lives = np.maximum(lives, np.quantile(vote_ages, _RECENT_SHARES))
    # Where the clock has only days, the newest share may have taken no time.
    return list(np.maximum(lives, ages[ages > 0].min()).tolist())


def decayed_counts(
    histories: Histories, item_count: int, last: int, lives: Sequence[float]
) -> np.ndarray:
    """Return float32 [1 + lives, items]: all events, and then the votes under each half-life."""
    counts = np.zeros((1 + len(lives), item_count))
    for span in chunks(len(histories.items)):
        entries = span.start + np.flatnonzero(histories.parts[span] <= last)
        entries = entries[histories.is_positive(entries)]
        events = histories.events(Bags.one(entries), last)
        strengths = events.items.weights_or_ones
        counts[0] += np.bincount(events.items.ids, strengths, item_count)
        for row, decay in zip(counts[1:], time_decays(events, lives), strict=True):
            votes = strengths * histories.votes(last)[entries]
            row += np.bincount(events.items.ids, votes * decay, item_count)
    return counts.astype(np.float32)


def trending(histories: Histories, item_count: int, last: int) -> tuple[float, np.ndarray]:
    """A middling half-life, and each item's count under it: what a stranger is offered."""
    half_life = half_lives(histories, last)[2]
    return half_life, decayed_counts(histories, item_count, last, [half_life])[1]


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

"""Baselines that need no model: popular items, next-item counts, and the user's own items.

Every retrieval model is compared with these in its report, and a blend uses them as sources.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from embeddings.bags import Bags, offsets_of
from recommender.log.histories import Events
from recommender.log.links import Links
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import PopularityOrder, strongest_links, tie_breaks
from recommender.models.sparse_scores import SparseScores

# How many of a user's latest events are read, and their half-life in events.
_FOLLOWED_EVENTS = (5, 1.5)
_JOINED_EVENTS = (20, 5.0)
_PRIOR_VOTES = 3.0
_LEAST_SHARE = 1e-4  # a smaller share is rounding error from a link that was subtracted
_SHARE_SCALE = 300
_EVENT_HALF_LIVES = (3.0, 30.0, 0.5)  # counted in a user's events


def time_decays(events: Events, lives: Sequence[float]) -> list[np.ndarray]:
    """Return each event's weight 2^(-age / half-life), as one array per half-life in seconds."""
    ages = np.zeros(len(events.items.ids)) if events.ages is None else events.ages
    return [np.exp2(-ages / life) for life in lives]


def step_decays(events: Events, lives: Sequence[float]) -> list[np.ndarray]:
    """Return each event's weight 2^(-n / half-life), as one array per half-life in events.

    n is the number of later events of the same user.
    """
    steps_back = events.items.steps_back.astype(np.float32)
    return [np.exp2(-steps_back / life) for life in lives]


class PopularItems:
    """The `CandidateSource` of popular items. It is not personalised."""

    def __init__(self, orders: Sequence[PopularityOrder]) -> None:
        """Take the order that gives the source's own score first, and the all-time order last."""
        self._orders = orders
        self.priors = {f"count {row}": 0.2 / len(orders) for row in range(len(orders))}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        first, *others = self._orders
        tops = [order.best_of_each(count // 2, excluded, allowed) for order in others]
        tops.append(first.best_of_each(count, excluded, allowed))
        return Proposal(np.hstack(tops), self._signals)

    def _signals(self, positions: Bags) -> list[np.ndarray]:
        *decayed, all_time = (order.counts[positions.ids] for order in self._orders)
        # Treat a new item as a rare one: validation cannot tell whether it was available.
        return [*(np.log(row + 0.1) for row in decayed), np.log(np.maximum(all_time, 1))]


class FollowingItems:
    """The `CandidateSource` of items that followed, or co-occurred with, the user's last items.

    It has four queries: items that follow the last item, items that follow the last 5, items that
    co-occur with the last item, and items that co-occur with the last 20. A link's weight is its
    votes / (the votes of all links from the same item + 3).
    """

    priors = {"follows": 0.0, "votes": 0.0} | {f"share {query}": 0.1 for query in range(4)}

    def __init__(self, links: Links, item_count: int, last_only: bool = False) -> None:
        """Set `last_only` for the baseline, which proposes candidates by the first query alone."""
        self._links = links
        self._last_only = last_only
        self._item_count = item_count

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        counts = [count] if self._last_only else [count // 2] * 2 + [count // 4] * 2
        latest = users.history.items.last(1 if self._last_only else _JOINED_EVENTS[0])
        entries, links, queries = users.once(self, partial(self._queries, latest))
        scores = users.once(
            (self, "sums"), partial(SparseScores.of_rows, self._item_count, entries, links, queries)
        )

        def behind(positions: np.ndarray) -> np.ndarray:
            rows = links.take(entries.ids)
            weights = rows.weights_or_ones * (queries[1] + queries[3])[rows.owners]
            sources = latest.ids[rows.owners // 2]
            return strongest_links(positions, sources, rows.ids.astype(np.int64), weights)

        candidates = scores.best(counts, excluded, allowed, _LEAST_SHARE)
        return Proposal(candidates, partial(self._signals, scores), behind)

    def _queries(self, latest: Bags) -> tuple[Bags, Bags, np.ndarray]:
        """Return the arguments of `SparseScores.of_rows`. A fifth query counts raw votes.

        Each event has two rows of links: the items that follow its item, and those that co-occur
        with it.
        """
        steps_back = latest.steps_back
        is_last = steps_back == 0
        queries = np.zeros((5, len(steps_back), 2), np.float32)
        rows = []
        kinds = ((self._links.follows, _FOLLOWED_EVENTS), (self._links.together, _JOINED_EVENTS))
        for kind, (counts, (read, half_life)) in enumerate(kinds):
            links = counts.rows(np.where(steps_back < read, latest.ids, -1))
            shares = 1 / (links.sums(links.weights_or_ones).clip(0) + _PRIOR_VOTES)
            queries[2 * kind, :, kind] = shares * is_last
            queries[2 * kind + 1, :, kind] = shares * np.exp2(-steps_back / half_life)
            rows.append(links)
        queries[4, :, 0] = is_last
        numbers = np.arange(2 * len(steps_back)).reshape(2, -1).T.ravel()
        entries = Bags(numbers, offsets_of(2 * latest.lengths))
        return entries, Bags.concat(rows), queries.reshape(5, -1)

    @staticmethod
    def _signals(scores: SparseScores, positions: Bags) -> list[np.ndarray]:
        *shares, votes = scores.at(positions).clip(0)
        return [shares[0], np.log1p(votes), *(np.log1p(_SHARE_SCALE * each) for each in shares)]


class OwnItems:
    """The `CandidateSource` of the items a user has interacted with, by frequency and recency."""

    def __init__(
        self, popular: PopularityOrder, lives: Sequence[float], by_events: bool = True
    ) -> None:
        """Take half-lives in seconds. The first decays the source's own score.

        If `lives` is empty, that score decays by the number of later events. `popular` breaks ties,
        such as those between the items of one basket.
        """
        self._popular = popular
        self._lives = lives
        self._event_lives = _EVENT_HALF_LIVES if by_events else ()
        decays = len(lives) + len(self._event_lives)
        self.priors = {f"decayed {row}": 1.0 / decays for row in range(decays)}
        self.priors |= {"count": 0.5, "is own": 0.0}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        events = users.history
        decays = [*time_decays(events, self._lives), *step_decays(events, self._event_lives), 1]
        items = events.items
        counts = self._popular.counts
        strengths = items.weights_or_ones * tie_breaks(counts[items.ids], self._popular.highest)
        terms = [strengths * decay for decay in decays]
        scores = SparseScores.of_terms(len(counts), items, terms)
        candidates = scores.best([2 * count] + [count // 2] * (len(terms) - 1), excluded, allowed)
        return Proposal(candidates, partial(self._signals, scores), partial(_if_among, items.ids))

    @staticmethod
    def _signals(scores: SparseScores, positions: Bags) -> list[np.ndarray]:
        sums = scores.at(positions)
        return [*np.log1p(4 * sums), sums[-1] > 0]


def _if_among(items: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.where(np.isin(positions, items), positions, -1)

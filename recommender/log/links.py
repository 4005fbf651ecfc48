"""Co-occurrence counts: item transitions, items in the same basket, and items per user segment.

Each is a sum over users of a function of one user's history. A job adds it up for the stored
histories. A server adds the difference between a user's history after a batch of events and before
it. So late events and erasures need no code of their own, and a job and a server get the same
counts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import mix
from recommender.log.half_lives import HalfLives
from recommender.log.histories import UserHistories, last_of_each
from recommender.log.pair_counts import PairCounts

LINKED_EVENTS = 200  # only this many of a user's latest events form item pairs
_NEARBY = 3  # the largest distance, in basket lines, between two linked items
DISTANCE_POWER = 0.6
_ITEMS_A_SEGMENT = 2000


@dataclass(frozen=True)
class Links:
    """Three kinds of decayed pair counts.

    A user counts once per pair, at its latest time, so that one user cannot create a strong link.
    """

    follows: PairCounts
    """For each item, the items that users interacted with next."""
    together: PairCounts
    """For each item, the items up to three lines from it in a basket, weighted by distance^-0.6."""
    segments: PairCounts
    """For each segment (one value of a context feature), the items interacted with in it."""

    @staticmethod
    def none(half_lives: HalfLives) -> Links:
        longest = PairCounts(half_lives.longest)
        return Links(PairCounts(half_lives.of_follows), longest, longest)

    @property
    def bytes(self) -> int:
        return sum(counts.bytes for counts in vars(self).values())

    def _each(self, change: Callable[[str, PairCounts], PairCounts]) -> Links:
        return Links(*(change(name, counts) for name, counts in vars(self).items()))

    def aged(self, seconds: float) -> Links:
        return self._each(lambda _, counts: counts.aged(seconds))

    def __add__(self, other: Links) -> Links:
        return self._each(lambda name, counts: counts + getattr(other, name))

    def absorbing(self, other: Links) -> Links:
        """Return the same sum as `+`, but merge runs so that repeated calls keep them few."""
        return self._each(lambda name, counts: counts.absorbing(getattr(other, name)))

    def thinned(self, links_an_item: int) -> Links:
        most = {"segments": _ITEMS_A_SEGMENT}
        return self._each(lambda name, counts: counts.thinned(most.get(name, links_an_item)))

    def strongest(self, count: int) -> Links:
        """Keep at most the `count` strongest of each kind of item link. Call `thinned` first."""
        follows, together = self.follows.strongest(count), self.together.strongest(count)
        return replace(self, follows=follows, together=together)

    def tensors(self) -> dict[str, np.ndarray]:
        parts = [counts.tensors(f"links/{name}") for name, counts in vars(self).items()]
        return {name: array for part in parts for name, array in part.items()}

    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> Links:
        """Load links from stored tensors, with the same half-lives as this object."""
        return self._each(
            lambda name, counts: PairCounts.from_tensors(tensors, f"links/{name}", counts.half_life)
        )

    def with_histories(
        self, histories: UserHistories, ages: np.ndarray, segments: Bags, sign: int = 1
    ) -> Links:
        """Return the links with these users' pairs added, or with `sign` -1 subtracted.

        `ages` and `segments` have one entry per positive event of the histories.
        """
        events = histories.events.items
        items, users, strengths = events.ids, events.owners, events.weights_or_ones.clip(max=1)

        def added(
            counts: PairCounts,
            keys: np.ndarray,
            targets: np.ndarray,
            at: np.ndarray,
            weights: np.ndarray,
        ) -> PairCounts:
            """Add each user's last occurrence of each pair. `at` is the event that completes it."""
            last = last_of_each(mix(mix(keys) + (users[at] << 32 | targets).view(np.uint64)))
            at = at[last]
            weights = weights[last] * sign * np.exp2(-ages[at] / counts.half_life)
            return counts.with_pairs(keys[last], targets[last], weights)

        # Pair each of a user's latest events with the `_NEARBY` events before it, nearest last.
        latest = events.with_ids(np.arange(len(items))).last(LINKED_EVENTS)
        distances = np.arange(_NEARBY, 0, -1)
        steps = (
            np.arange(len(latest.ids)) - (latest.lengths.cumsum() - latest.lengths)[latest.owners]
        )
        rows, columns = np.nonzero(steps[:, None] >= distances)
        later, distance = latest.ids[rows], distances[columns]
        differs = items[later - distance] != items[later]
        later, distance = later[differs], distance[differs]
        earlier = later - distance
        weights = np.minimum(strengths[earlier], strengths[later]) * distance**-DISTANCE_POWER

        baskets = histories.baskets[histories.is_positive]
        is_next = distance == 1
        near = np.flatnonzero(baskets[earlier] == baskets[later])
        ends = np.stack([items[earlier[near]], items[later[near]]], axis=1)
        members = segments.owners
        return replace(
            self,
            follows=added(
                self.follows,
                items[earlier[is_next]],
                items[later[is_next]],
                later[is_next],
                weights[is_next],
            ),
            together=added(
                self.together,
                ends.ravel(),
                ends[:, ::-1].ravel(),
                later[near].repeat(2),
                weights[near].repeat(2),
            ),
            segments=added(
                self.segments, segments.ids, items[members], members, strengths[members]
            ),
        )

"""What follows what, what is had together, and what each segment of the users has.

Each is a sum over users of a function of one user's history. A job adds it up for the stored
histories. A server adds the difference between a user's history after a batch of events and before
it. So late events and erasures need no code of their own, and both get the same counts.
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

LINKED_EVENTS = 200  # of a user's latest
_NEARBY = 3  # lines of a basket, on either side
DISTANCE_POWER = 0.6
_ITEMS_A_SEGMENT = 2000


@dataclass(frozen=True)
class Links:
    """A user counts once for a pair, at its latest time, so that nobody makes a link alone."""

    follows: PairCounts
    """By item: those that came next."""
    together: PairCounts
    """By item: those up to three lines from it in a basket, weighted by distance^-0.6."""
    segments: PairCounts
    """By segment, which is one value of a context feature: the items that were had in it."""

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
        """Return the same sum as `+`, in runs that stay few however often this is called."""
        return self._each(lambda name, counts: counts.absorbing(getattr(other, name)))

    def thinned(self, links_an_item: int) -> Links:
        most = {"segments": _ITEMS_A_SEGMENT}
        return self._each(lambda name, counts: counts.thinned(most.get(name, links_an_item)))

    def strongest(self, count: int) -> Links:
        """Return `thinned` links with so many of each kind between items."""
        follows, together = self.follows.strongest(count), self.together.strongest(count)
        return replace(self, follows=follows, together=together)

    def tensors(self) -> dict[str, np.ndarray]:
        parts = [counts.tensors(f"links/{name}") for name, counts in vars(self).items()]
        return {name: array for part in parts for name, array in part.items()}

    def from_tensors(self, tensors: Mapping[str, np.ndarray]) -> Links:
        """Return stored links that have the half-lives of these."""
        return self._each(
            lambda name, counts: PairCounts.from_tensors(tensors, f"links/{name}", counts.half_life)
        )

    def with_histories(
        self, histories: UserHistories, ages: np.ndarray, segments: Bags, sign: int = 1
    ) -> Links:
        """Add these users' pairs, or with a `sign` of -1 take them off.

        `ages` and `segments` have an entry for each of the histories' positive events.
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
            """`at` is the event that completes each pair. A user's last equal pair counts."""
            last = last_of_each(mix(mix(keys) + (users[at] << 32 | targets).view(np.uint64)))
            at = at[last]
            weights = weights[last] * sign * np.exp2(-ages[at] / counts.half_life)
            return counts.with_pairs(keys[last], targets[last], weights)

        # [events, nearby]: each of the latest events, and those just before it, the nearest last.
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

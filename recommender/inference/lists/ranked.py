"""A model's ranking of all items, read only as far as a page needs.

An index or a blend gives a different order when it is asked for more items. To keep consecutive
pages consistent, the number that is asked for never depends on the page. The ranking is read in
blocks of fixed sizes, and each block holds the best items that the earlier blocks have left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from recommender.models.protocols import FIRST_BLOCK, Reason, Search, TopItems

Block = tuple[np.ndarray, np.ndarray]  # positions and scores, each [items], best first
# How scores relate to the probability that an item is chosen: "logit" is its logarithm, and
# "chance" is proportional to it. A "likeness" (similarity) is treated like a probability, except
# that those of several items do not add up.
Scale = Literal["logit", "chance", "likeness"]


def chances_of(scores: np.ndarray, scale: Scale) -> np.ndarray:
    """Return the probabilities of one block's items, up to a common factor."""
    is_logit = scale == "logit" and len(scores)
    return np.asarray(np.exp(scores - scores.max()) if is_logit else scores.clip(0))


@dataclass(frozen=True)
class Ranking:
    """How the items of one list are ordered, before any rule."""

    search: Search
    reasons: Callable[[np.ndarray], list[Reason]]
    is_fallback: bool = False
    scale: Scale = "chance"
    first_size: int = FIRST_BLOCK
    first: TopItems | None = None
    """The first block, if it has already been retrieved."""
    rescore: Callable[[np.ndarray], np.ndarray] | None = None
    """Gives a second model's scores, by which each block is then reordered."""
    worth: Callable[[np.ndarray], np.ndarray] | None = None
    """Gives the items' values for `maximize`. Each block is ordered by probability times value."""


class RankedItems:
    """Reads a ranking block by block, and returns each eligible item once."""

    def __init__(
        self, ranking: Ranking, excluded: np.ndarray, allowed: np.ndarray | None, item_count: int
    ) -> None:
        """Start at the top of the ranking. `excluded` and `allowed` are distinct and sorted."""
        self.ranking = ranking
        self.excluded = excluded
        self.allowed = allowed
        self._item_count = item_count
        self._blocks: list[np.ndarray] = []
        self._floor = np.inf
        self.taken = 0
        self.left = item_count - len(excluded)
        if allowed is not None:
            self.left = len(allowed) - int(is_among(excluded, allowed).sum())

    def is_eligible(self, positions: np.ndarray) -> np.ndarray:
        is_eligible = ~is_among(positions, self.excluded)
        if self.allowed is not None:
            is_eligible &= is_among(positions, self.allowed)
        return np.asarray(is_eligible)

    def first_block(self) -> Block:
        ranking = self.ranking
        top = ranking.first
        if top is None:
            top = ranking.search(ranking.first_size, Bags.one(self.excluded), self.allowed)
        return self._take(top)

    def next_block(self, count: int) -> Block:
        """Return the next block of at most `count` items. It is empty only if no item is left."""
        excluded = np.sort(np.concatenate([self.excluded, *self._blocks]))
        return self._take(self.ranking.search(count, Bags.one(excluded), self.allowed))

    def remaining(self) -> np.ndarray:
        """Return bool [items]: whether each item is eligible and has not been returned yet."""
        is_left = np.full(self._item_count, self.allowed is None)
        if self.allowed is not None:
            is_left[self.allowed] = True
        is_left[np.concatenate([self.excluded, *self._blocks])] = False
        return is_left

    def block_among(self, positions: np.ndarray, count: int) -> Block:
        """Return the best `count` of `positions`, which must be sorted and all `remaining`."""
        floor = self._floor
        block = self._take(self.ranking.search(count, Bags.of([[]]), positions))
        self._floor = floor  # a later block may hold better items from outside `positions`
        return block

    def _take(self, top: TopItems) -> Block:
        (positions,), (scores,) = top
        is_item = positions >= 0
        positions = positions[is_item]
        scores = scores[is_item]
        self._blocks.append(positions)
        self.taken += len(positions)
        self.left = self.left - len(positions) if len(positions) else 0
        ranking, scale = self.ranking, self.ranking.scale
        if ranking.rescore and len(positions):
            scores, scale = ranking.rescore(positions), "chance"
            order = np.argsort(-scores, kind="stable")
            positions, scores = positions[order], scores[order]
        elif not ranking.worth:
            # Cap the scores, so that an item that an earlier block missed does not look out of
            # order.
            scores = np.minimum(scores, self._floor)
            self._floor = scores.min(initial=self._floor)
        if ranking.worth:
            order = np.argsort(-chances_of(scores, scale) * ranking.worth(positions), kind="stable")
            positions, scores = positions[order], scores[order]
        return positions, scores

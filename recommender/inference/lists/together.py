"""Basket completion by item-to-item co-occurrence, weighted by line distance and by recency.

    link(i, j)  the weighted mean, over i's baskets, of distance(i, j)^-0.6, or 0 without j
    weight      basket size^-0.5, decayed with the median basket age as half-life
    follows     the link, where a j that came before i counts 0.4 times as much
    belongs     the link, times j's relative popularity^-0.3
    score(j)    the sum over the request's items i, of  follows / steps_back(i)^1.3 + c * belongs^2
    c           1.5 / (number of items in the request)^0.35

A line is one item in a basket, and steps_back is 1 for the item that was added last. Related items
tend to be added one after another, so the distance between two lines says more than a plain count.
The first term of the score favours what the shopper has just added. The second lets a strong link
from any item through, such as to the missing colour of a set. It has less weight in a long basket,
where it would otherwise fill the list.

All of it is read from the version's histories, so no family needs a component for it. Live events
add to the means, with one vote for each user and pair: see `Links.together`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import mix
from recommender.inference.lists.recent import RecentValues
from recommender.inference.query import READ_ITEMS
from recommender.log.histories import Histories, SplitPart
from recommender.models.protocols import LiveUpdate, Reason, TopItems
from recommender.models.sources import PopularityOrder, largest, strongest_links
from recommender.models.sparse_scores import SparseScores, distinct_in_rows

MAX_INDEXED_ENTRIES = 5_000_000
_ENTRIES_AT_ONCE = 1 << 20
_BASKETS_AN_ITEM = 1000
_LINKS_AN_ITEM = 200
_REMEMBERED_ITEMS = 20_000
_DISTANCES = np.r_[-25:0, 1:26]
_DISTANCE_POWER = 0.6
_BACKWARD_WEIGHT = 0.4
_PRIOR_BASKETS = 20
_LEAST_VOTES = 1e-3  # smaller values are rounding error from a link that was cancelled
_POPULARITY_POWER = 0.3
_RECENCY_POWER = 1.3
_BELONGING_WEIGHT = 1.5
_LENGTH_POWER = 0.35


@dataclass(frozen=True)
class _Lines:
    """Some baskets, one after another, each in the order in which it was filled."""

    items: np.ndarray
    """int32 [lines]"""
    sizes: np.ndarray
    """[baskets]"""
    ages: np.ndarray
    """[baskets], in seconds. They are 0 in a log without timestamps."""


class BasketIndex:
    """An inverted index from each item to its basket lines. Links are computed on first use."""

    def __init__(self, histories: Histories, item_count: int, has_clock: bool) -> None:
        blocks = list(_lines(histories, has_clock))
        self._items = np.concatenate([block.items for block in blocks])
        sizes = np.concatenate([block.sizes for block in blocks])
        ages = np.concatenate([block.ages for block in blocks])
        self._offsets = offsets_of(sizes)
        self._basket_of_line = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

        half_life = (float(np.median(ages)) if len(ages) else 0.0) or 1.0
        weights = np.exp2(-np.minimum(ages / half_life, 50)) / np.sqrt(sizes)
        if len(sizes):
            weights /= np.average(weights, weights=sizes)
        self._weights = weights.astype(np.float32)

        counts = np.bincount(self._items, minlength=item_count)
        by_item = np.argsort(self._items, kind="stable").astype(np.int32)
        self._lines_by_item = Bags(by_item, offsets_of(counts))
        self._ages = ages.astype(np.float32)
        weighted = np.bincount(self._items, weights[self._basket_of_line], item_count)
        self._popularity = (weighted + _PRIOR_BASKETS) / (weighted.mean() + _PRIOR_BASKETS)
        self._is_ordered = histories.times is not None
        self._links: RecentValues[tuple[np.ndarray, np.ndarray]] = RecentValues(_REMEMBERED_ITEMS)

    def links(self, item: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the linked positions [links], and their `follows` and `belongs` [2, links].

        An item that was added after training has none.
        """
        return self._links.get_or_make(item, lambda: self._link(item))

    def with_live_links(self, item: int, live: LiveUpdate) -> tuple[np.ndarray, np.ndarray]:
        """Return `links` as the mean over the stored baskets and the live ones."""
        targets, weights = self.links(item)
        links = live.links.together.rows(np.array([item]))
        if not len(links.ids):
            return targets, weights
        sums = SparseScores.of_terms(live.counts.item_count, links, [links.weights_or_ones])
        (linked,), (votes,) = sums.top(_LINKS_AN_ITEM, Bags(np.array([item])), None, _LEAST_VOTES)
        linked, votes = linked[linked >= 0], votes[linked >= 0]
        stored = len(self._lines_by_item.ids_of(item)) if item < len(self._lines_by_item) else 0
        stored = min(stored, _BASKETS_AN_ITEM) + _PRIOR_BASKETS
        baskets = stored + max(live.counts.row(0)[np.array([item])][0], 0)
        return np.append(targets, linked), np.hstack([weights * stored, [votes, votes]]) / baskets

    def _link(self, item: int) -> tuple[np.ndarray, np.ndarray]:
        if item >= len(self._lines_by_item):
            return np.empty(0, np.int32), np.empty((2, 0), np.float32)
        lines = self._lines_by_item.ids_of(item)
        lines = lines[largest(-self._ages[self._basket_of_line[lines]], _BASKETS_AN_ITEM)]
        baskets = self._basket_of_line[lines]
        weights = self._weights[baskets]

        others = lines[:, None] + _DISTANCES  # [lines, distances]
        is_in_basket = others >= self._offsets[baskets][:, None]
        is_in_basket &= others < self._offsets[baskets + 1][:, None]
        targets = self._items[others[is_in_basket]].astype(np.intp)
        nearness = np.abs(_DISTANCES) ** (-_DISTANCE_POWER if self._is_ordered else 0.0)
        terms = (weights[:, None] * nearness)[is_in_basket] / (weights.sum() + _PRIOR_BASKETS)
        follows = belongs = terms * self._popularity[targets] ** -_POPULARITY_POWER
        if self._is_ordered:
            follows = terms * np.where(others < lines[:, None], _BACKWARD_WEIGHT, 1)[is_in_basket]
        sums = SparseScores.of_terms(len(self._popularity), Bags.one(targets), [follows, belongs])
        counts = [_LINKS_AN_ITEM, _LINKS_AN_ITEM // 2]
        strongest = distinct_in_rows(sums.best(counts, Bags(np.array([item])), None))
        return strongest.ids.astype(np.int32), sums.at(strongest)


def _lines(histories: Histories, has_clock: bool) -> Iterator[_Lines]:
    """Yield the baskets of the histories in blocks, up to about `MAX_INDEXED_ENTRIES` lines.

    Of a longer log, take the newest events. Without timestamps, take the first users by key, which
    is a random sample.
    """
    entry_count = len(histories.items)
    since = None
    if entry_count > MAX_INDEXED_ENTRIES and has_clock and histories.times is not None:
        sample = histories.times[histories.sample_of_entries(SplitPart.TEST)]
        since = np.quantile(sample, 1 - MAX_INDEXED_ENTRIES / entry_count)
    cuts = histories.offsets.searchsorted(np.arange(0, entry_count, _ENTRIES_AT_ONCE))
    line_count = 0
    yield _Lines(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0))
    for start, stop in pairwise(np.unique([*cuts, len(histories.users)])):
        entries = histories.positives(histories.entries(np.arange(start, stop)))
        if since is not None and histories.times is not None:
            entries = entries.where(histories.times[entries.ids] >= since)
        yield _as_baskets(histories, entries, has_clock)
        line_count += len(entries.ids)
        if line_count >= MAX_INDEXED_ENTRIES:
            return


def _as_baskets(histories: Histories, by_user: Bags, has_clock: bool) -> _Lines:
    """Group entries into baskets, and drop those with a single line.

    If the job has no `basket`, a user's whole history is one basket.
    """
    entries = by_user.ids
    keys = [by_user.owners]
    if histories.baskets is not None:
        keys.append(histories.baskets[entries])
    # Without an order, lines are sorted by item. Shuffle them, or each item would always have the
    # same few neighbours.
    shuffle = [mix(entries)] if histories.times is None else []
    order = np.lexsort([*shuffle, *reversed(keys)])
    entries = entries[order]

    starts_basket = np.ones(len(entries), bool)
    starts_basket[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    starts = np.flatnonzero(starts_basket)
    sizes = np.diff(starts, append=len(entries))
    ages = np.zeros(len(sizes))
    if has_clock and histories.times is not None:
        ages = histories.ages(histories.times[entries[starts + sizes - 1]])
    has_pair = sizes > 1
    items = histories.items[entries[np.repeat(has_pair, sizes)]]
    return _Lines(items, sizes[has_pair], ages[has_pair])


class BasketScores:
    """The `Search` for one basket. If links reach too few items, popular items fill the rest."""

    def __init__(
        self,
        index: BasketIndex,
        basket: np.ndarray,
        popular: PopularityOrder,
        live: LiveUpdate | None,
    ) -> None:
        """Score the items linked to `basket`, which holds one or more positions, oldest first."""
        _, from_end = np.unique(basket[::-1], return_index=True)
        newest_first = basket[::-1][np.sort(from_end)][:READ_ITEMS]
        links_of = partial(index.with_live_links, live=live) if live else index.links
        targets, weights = zip(*map(links_of, newest_first.tolist()), strict=True)
        lengths = list(map(len, targets))
        follows, belongs = np.concatenate(weights, axis=1)
        recency = np.repeat(np.arange(1.0, len(lengths) + 1) ** -_RECENCY_POWER, lengths)
        self._sources = np.repeat(newest_first, lengths)
        self._targets = np.concatenate(targets).astype(np.intp)
        self._terms = (
            follows * recency + _BELONGING_WEIGHT * len(lengths) ** -_LENGTH_POWER * belongs**2
        )
        self._scores = SparseScores.of_terms(
            len(popular.counts), Bags.one(self._targets), [self._terms]
        )
        self._popular = popular

    @property
    def has_links(self) -> bool:
        return len(self._targets) > 0

    def __call__(self, count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
        return self._popular.padded(self._scores.top(count, excluded, allowed), excluded, allowed)

    def reasons(self, positions: np.ndarray) -> list[Reason]:
        behind = strongest_links(positions, self._sources, self._targets, self._terms)
        return Reason.of_links("together", behind)

"""What candidate sources are built from: sparse scores, and item-to-item matrices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from embeddings.serve.selection import stacked
from recommender.models.protocols import (
    CandidateSource,
    Reason,
    TopItems,
    UserBatch,
    top_items,
)

_FIRST_SORTED = 4096


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` largest values are, in no order."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def tie_breaks(counts: np.ndarray) -> np.ndarray:
    """float32 [items]: factors just under 1, by which the more popular of two equal items wins."""
    popularity = np.log1p(counts) / np.log(2 + counts.max())
    return np.asarray((1 + 1e-3 * popularity) / 1.001, np.float32)


def strongest_links(
    positions: np.ndarray, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """For each position, the source of the heaviest link to it above 0, or -1.

    The last three are [links]. The weights of a pair that is named twice add up.
    """
    links = np.flatnonzero(is_among(targets, np.sort(positions)))
    pairs, pair_of_link = np.unique(targets[links] << 32 | sources[links], return_inverse=True)
    sums = np.bincount(pair_of_link, weights[links], len(pairs))
    rising = pairs[np.argsort(sums, kind="stable")][(sums <= 0).sum() :].tolist()
    source_of = {pair >> 32: pair & 0xFFFFFFFF for pair in rising}
    return np.array([source_of.get(position, -1) for position in positions.tolist()], np.int64)


def source_reasons(
    name: str, source: CandidateSource | None, user: UserBatch, positions: np.ndarray
) -> list[Reason]:
    """For a list that one source has made."""
    if source and len(user.history.items.ids):
        (proposal,) = source.propose(user, 2, Bags.of([[]]), None)
        if proposal.behind:
            return Reason.of_links(name, proposal.behind(positions))
    return [Reason(name)] * len(positions)


class SparseScores:
    """Some rows of scores over a catalogue, with few items that are not zero.

    It is a sparse set (Briggs and Torczon), so that its cost follows those items alone: an array
    over the catalogue holds each one's slot and is never cleared, and a slot is believed only if
    it names the item in turn.
    """

    def __init__(self, item_count: int, items: np.ndarray, terms: Iterable[np.ndarray]) -> None:
        """Row r gives an item the sum of `terms[r]` over the places at which `items` names it."""
        self._slots = np.empty(item_count, np.intp)
        places = np.arange(len(items))
        self._slots[items] = places
        self.items = items[self._slots[items] == places]
        self._slots[self.items] = places[: len(self.items)]
        slots = self._slots[items]
        # One more column, of zeros, stands for all other items.
        self._owners = np.append(self.items, -1)
        self._scores = np.array([np.bincount(slots, row, len(self._owners)) for row in terms])
        self.highest: np.ndarray = np.maximum(self._scores.max(axis=1, keepdims=True), 1e-12)
        """[rows, 1]"""

    def at(self, positions: np.ndarray) -> np.ndarray:
        """[rows, positions]"""
        return self._scores.take(self._find(positions), axis=1)

    def best(
        self,
        counts: Sequence[int],
        excluded: np.ndarray,
        allowed: np.ndarray | None,
        least: float = 0.0,
    ) -> np.ndarray:
        """Return the top positions of each of the first rows, among scores above `least`."""
        scores = self._scores.copy()
        scores[:, self._find(excluded)] = 0
        if allowed is not None:
            scores *= is_among(self._owners, allowed)
        tops = []
        for row, count in zip(scores, counts, strict=False):
            top = largest(row, count)
            tops.append(top[row[top] > least])
        return np.asarray(self._owners[np.concatenate(tops)])

    def _find(self, positions: np.ndarray) -> np.ndarray:
        slots = self._slots[positions]
        return np.where(self._owners.take(slots, mode="clip") == positions, slots, -1)


@dataclass(frozen=True)
class ItemMatrix:
    """Weights from each item to some others: a CSR matrix of items by items."""

    offsets: np.ndarray
    """int64 [items + 1]"""
    targets: np.ndarray
    """int32 [weights]"""
    weights: np.ndarray
    """float32 [weights]"""

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}/{field}": array for field, array in vars(self).items()}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray], name: str) -> ItemMatrix:
        arrays = [tensors[f"{name}/{field}"] for field in ("offsets", "targets", "weights")]
        return ItemMatrix(*arrays)

    def with_rows(self, count: int) -> ItemMatrix:
        """For a catalogue that has grown to `count` items. The new ones have no weights."""
        added = count + 1 - len(self.offsets)
        return replace(self, offsets=np.pad(self.offsets, (0, added), "edge")) if added else self

    def has_row(self, items: np.ndarray) -> np.ndarray:
        return np.asarray(self.offsets[items + 1] > self.offsets[items])

    def product(self, items: np.ndarray, queries: Sequence[np.ndarray]) -> SparseScores:
        """Return a row of scores for each query, which has a weight for each of `items`."""
        return SparseScores(len(self.offsets) - 1, *self.terms(items, queries))

    def terms(
        self, items: np.ndarray, queries: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The target of each weight in these rows, and what each query makes of the weight."""
        rows = self.rows(items)
        assert rows.weights is not None
        lengths = rows.lengths
        return rows.ids, [rows.weights * np.repeat(query, lengths) for query in queries]

    def rows(self, items: np.ndarray) -> Bags:
        """For each item, its targets with their weights."""
        starts = self.offsets[items]
        cells = Bags.ranges(starts, self.offsets[items + 1] - starts)
        targets = self.targets[cells.ids].astype(np.intp)
        return Bags(targets, cells.offsets, self.weights[cells.ids])

    def links(self, items: np.ndarray, query: np.ndarray) -> list[np.ndarray]:
        """The last three arguments of `strongest_links`, for one query."""
        rows = self.rows(items)
        return [items[rows.owners], rows.ids, rows.weights_or_ones * query[rows.owners]]

    def neighbours(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to k of one item's targets and their weights, the highest first."""
        row = self.product(np.array([item]), [np.ones(1)])
        positions = row.best([k], excluded.ids, allowed)
        (weights,) = row.at(positions)
        order = np.lexsort((positions, -weights))
        return positions[order], weights[order]


class PatchedMatrix(ItemMatrix):
    """The sum of a stored matrix and a small one of the same shape, without copying the first."""

    def __init__(self, stored: ItemMatrix, patch: ItemMatrix) -> None:
        super().__init__(stored.offsets, stored.targets, stored.weights)
        self._patch = patch

    def has_row(self, items: np.ndarray) -> np.ndarray:
        return np.asarray(super().has_row(items) | self._patch.has_row(items))

    def terms(
        self, items: np.ndarray, queries: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        targets, terms = super().terms(items, queries)
        more_targets, more_terms = self._patch.terms(items, queries)
        all_terms = [np.concatenate(pair) for pair in zip(terms, more_terms, strict=True)]
        return np.concatenate([targets, more_targets]), all_terms

    def links(self, items: np.ndarray, query: np.ndarray) -> list[np.ndarray]:
        both = zip(super().links(items, query), self._patch.links(items, query), strict=True)
        return [np.concatenate(pair) for pair in both]


class PopularityOrder:
    """The catalogue by falling counts. Among equals, the earlier position comes first."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts
        self._order = np.empty(0, np.int64)
        self._first(_FIRST_SORTED)

    def _first(self, count: int) -> np.ndarray:
        """Live events change the counts all the time, so only as many are sorted as are needed."""
        order = self._order
        if len(order) < min(count, len(self.counts)):
            wanted = min(max(count, 2 * len(order)), len(self.counts))
            least = np.partition(self.counts, -wanted)[-wanted]
            above = np.flatnonzero(self.counts > least)
            above = above[np.argsort(-self.counts[above], kind="stable")]
            order = self._order = np.append(above, np.flatnonzero(self.counts == least))
        return order[:count]

    def best(self, count: int, excluded: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Positions, the most popular first."""
        enough = count + len(excluded)
        positions = self._first(enough) if allowed is None else self._first_among(allowed, enough)
        return np.asarray(positions[~is_among(positions, np.sort(excluded))][:count])

    def _first_among(self, allowed: np.ndarray, count: int) -> np.ndarray:
        """At least `count`, if there are so many. Only a narrow filter has its items sorted."""
        for depth in (2 * count, 8 * count):
            if depth < len(allowed):
                positions = self._first(depth)
                positions = positions[is_among(positions, allowed)]
                if len(positions) >= count:
                    return np.asarray(positions)
        counts = self.counts[allowed]
        if count < len(allowed):
            is_high = counts >= np.partition(counts, -count)[-count]
            allowed, counts = allowed[is_high], counts[is_high]
        return np.asarray(allowed[np.argsort(-counts, kind="stable")[:count]])

    def padded(
        self,
        positions: np.ndarray,
        scores: np.ndarray,
        k: int,
        excluded: np.ndarray,
        allowed: np.ndarray | None,
    ) -> TopItems:
        """The best k of these items. Popular ones with a score of 0 make up any shortfall."""
        if len(positions) < k:
            filling = self.best(k - len(positions), np.append(excluded, positions), allowed)
            positions = np.append(positions, filling)
            scores = np.append(scores, np.zeros(len(filling)))
        return top_items(positions, scores, k)


class SourceRetriever:
    """A `Retriever` that goes by one source's own score. It has no notion of similar items."""

    uses_history = True

    def __init__(self, source: CandidateSource, popular: PopularityOrder) -> None:
        self._source = source
        self._popular = popular

    def knows(self, users: UserBatch) -> np.ndarray:
        return np.ones(len(users), bool)

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        tops = []
        for user, proposal in enumerate(self._source.propose(users, k, excluded, allowed)):
            positions = np.unique(proposal.candidates)
            scores = proposal.signals(positions)[0]
            tops.append(self._popular.padded(positions, scores, k, excluded.ids_of(user), allowed))
        return stacked(tops)

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        return None

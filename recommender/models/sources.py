"""Building blocks of candidate sources: item-to-item matrices and popularity rankings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among, narrowed
from embeddings.serve.selection import best_of, stacked
from recommender.log.item_array import ItemArray
from recommender.models.protocols import CandidateSource, Reason, TopItems, UserBatch
from recommender.models.sparse_scores import (
    SparseScores,
    distinct_in_rows,
    first_of_each,
    top_of_each,
)

LEADING_ITEMS = 1024


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of the `count` largest values, in no order."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def tie_breaks(counts: np.ndarray, highest: float | None = None) -> np.ndarray:
    """Return float32 score factors from 0.999 to 1 that break ties in favour of popular items.

    Pass the catalogue's highest count as `highest` if `counts` covers only some items.
    """
    popularity = np.log1p(counts) / np.log(2 + (counts.max() if highest is None else highest))
    return np.asarray((1 + 1e-3 * popularity) / 1.001, np.float32)


def strongest_links(
    positions: np.ndarray, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return for each position the source item of its heaviest positive link, or -1.

    `sources`, `targets` and `weights` are [links]. The weights of a repeated pair are summed.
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
    """Return the reason for each item of a list that a single source has made."""
    if source and len(user.history.items.ids):
        proposal = source.propose(user, 2, Bags.empty(1), None)
        if proposal.behind:
            return Reason.of_links(name, proposal.behind(positions))
    return [Reason(name)] * len(positions)


@dataclass(frozen=True)
class ItemMatrix:
    """Weights from each item to some others: a CSR matrix of items by items."""

    offsets: np.ndarray
    """int64 [items + 1]"""
    targets: np.ndarray
    """uint16 or int32 [weights]"""
    weights: np.ndarray
    """[weights]: float32, or int8 if there are `scales`."""
    scales: np.ndarray | None = None
    """float32 [items]: what the weights of each row are multiplied by."""

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        arrays = vars(self) | ({} if self.scales is None else {"offsets": narrowed(self.offsets)})
        return {f"{name}/{key}": array for key, array in arrays.items() if array is not None}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray], name: str) -> ItemMatrix:
        offsets = tensors[f"{name}/offsets"].astype(np.int64, copy=False)
        targets, weights = tensors[f"{name}/targets"], tensors[f"{name}/weights"]
        return ItemMatrix(offsets, targets, weights, tensors.get(f"{name}/scales"))

    def with_rows(self, count: int) -> ItemMatrix:
        """Return the matrix grown to `count` items. The new rows are empty."""
        added = count + 1 - len(self.offsets)
        if not added:
            return self
        scales = None if self.scales is None else np.pad(self.scales, (0, added))
        return replace(self, offsets=np.pad(self.offsets, (0, added), "edge"), scales=scales)

    def has_row(self, items: np.ndarray) -> np.ndarray:
        return np.asarray(self.offsets[items + 1] > self.offsets[items])

    def product(self, items: Bags, queries: Sequence[np.ndarray] | np.ndarray) -> SparseScores:
        """Return each user's weighted sum of the rows of their `items`, once per query.

        A query is an array with one weight for each of `items.ids`.
        """
        rows = Bags(self.targets, self.offsets, self.weights)
        if self.scales is not None:
            queries = np.multiply(queries, self.scales[items.ids])
        return SparseScores.of_rows(len(self.offsets) - 1, items, rows, queries)

    def rows(self, items: np.ndarray) -> Bags:
        """Return a bag of targets and dequantized weights for each item."""
        rows = Bags(self.targets, self.offsets, self.weights).take(items)
        weights = rows.weights_or_ones
        if self.scales is not None:
            weights = weights * self.scales[items].repeat(rows.lengths)
        return Bags(rows.ids.astype(np.intp), rows.offsets, weights)

    def links(self, items: np.ndarray, query: np.ndarray) -> list[np.ndarray]:
        """Return the `sources`, `targets` and `weights` of `strongest_links` for one query."""
        rows = self.rows(items)
        return [items[rows.owners], rows.ids, rows.weights_or_ones * query[rows.owners]]

    def neighbours(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return up to k of one item's targets and their weights, the highest first."""
        row = self.product(Bags(np.array([item])), [np.ones(1)])
        (positions,), (weights,) = row.top(k, excluded, allowed)
        return positions[positions >= 0], weights[positions >= 0]


class PatchedMatrix(ItemMatrix):
    """The sum of a stored matrix and a small one of the same shape, without copying the first."""

    def __init__(self, stored: ItemMatrix, patch: ItemMatrix) -> None:
        super().__init__(stored.offsets, stored.targets, stored.weights, stored.scales)
        self._patch = patch

    def has_row(self, items: np.ndarray) -> np.ndarray:
        return np.asarray(super().has_row(items) | self._patch.has_row(items))

    def product(self, items: Bags, queries: Sequence[np.ndarray] | np.ndarray) -> SparseScores:
        places = items.with_ids(np.arange(len(items.ids)))
        return SparseScores.of_rows(len(self.offsets) - 1, places, self.rows(items.ids), queries)

    def rows(self, items: np.ndarray) -> Bags:
        return super().rows(items).joined(self._patch.rows(items))


class PopularityOrder:
    """The catalogue sorted by descending count. The earlier position wins a tie."""

    def __init__(self, counts: np.ndarray | ItemArray, leaders: np.ndarray | None = None) -> None:
        """Take as `leaders` any sorted positions known to include the top `LEADING_ITEMS`."""
        self.counts = counts if isinstance(counts, ItemArray) else ItemArray.of(counts)
        self._leaders = leaders
        self._order = np.empty(0, np.int64)

    @property
    def highest(self) -> float:
        return float(self.counts[self.first(1)][0])

    def first(self, count: int) -> np.ndarray:
        """Return the positions of the `count` most popular items.

        Only as many items as needed are sorted, because live events keep changing the counts.
        """
        order = self._order
        if len(order) < min(count, len(self.counts)):
            wanted = min(max(count, 2 * len(order), LEADING_ITEMS), len(self.counts))
            among = self._leaders if wanted <= LEADING_ITEMS else None
            counts = self.counts.whole if among is None else self.counts[among]
            least = np.partition(counts, -wanted)[-wanted]
            above = np.flatnonzero(counts > least)
            above = above[np.argsort(-counts[above], kind="stable")]
            order = np.append(above, np.flatnonzero(counts == least))[:wanted]
            order = self._order = order if among is None else among[order]
        return order[:count]

    def best(self, count: int, excluded: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Return up to `count` positions that are allowed and not excluded, most popular first."""
        enough = count + len(excluded)
        positions = self.first(enough) if allowed is None else self._first_among(allowed, enough)
        return np.asarray(positions[~is_among(positions, np.sort(excluded))][:count])

    def best_of_each(self, count: int, excluded: Bags, allowed: np.ndarray | None) -> np.ndarray:
        """Return [users, count]: `best` for each bag of `excluded`, padded with -1."""
        enough = count + int(excluded.lengths.max(initial=0))
        positions = self.first(enough) if allowed is None else self._first_among(allowed, enough)
        return first_of_each(len(self.counts), positions, count, excluded)

    def _first_among(self, allowed: np.ndarray, count: int) -> np.ndarray:
        """Return the most popular `allowed` items: at least `count`, if that many exist.

        It filters the top of the global order first, and sorts `allowed` only if that finds too
        few.
        """
        for depth in (2 * count, 8 * count):
            if depth < len(allowed):
                positions = self.first(depth)
                positions = positions[is_among(positions, allowed)]
                if len(positions) >= count:
                    return np.asarray(positions)
        counts = self.counts[allowed]
        if count < len(allowed):
            is_high = counts >= np.partition(counts, -count)[-count]
            allowed, counts = allowed[is_high], counts[is_high]
        return np.asarray(allowed[np.argsort(-counts, kind="stable")[:count]])

    def padded(self, top: TopItems, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
        """Return the lists with their empty places filled by popular items, at a score of 0."""
        positions, _ = top
        k = positions.shape[1]
        missing = (positions < 0).sum(axis=1, keepdims=True)
        if not missing.any():
            return top
        filling = self.best_of_each(k, excluded.joined(distinct_in_rows(positions)), allowed)
        filling[np.arange(k) >= missing] = -1
        return best_of([top, (filling, np.where(filling < 0, -np.inf, 0))], k)


class SourceRetriever:
    """A `Retriever` that ranks by one source's own score. It does not support `similar`."""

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
        for block, some in users.in_blocks():
            without = excluded.take(block)
            top = self._top(some, k, without, allowed)
            tops.append(self._popular.padded(top, without, allowed))
        return stacked(tops)

    def _top(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        proposal = self._source.propose(users, k, excluded, allowed)
        positions = distinct_in_rows(proposal.candidates)
        return top_of_each(len(self._popular.counts), positions, proposal.signals(positions)[0], k)

    def similar(
        self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems | None:
        return None

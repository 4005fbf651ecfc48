"""Links items that get their features after export to similar items, in both directions."""

from __future__ import annotations

from copy import copy

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.keys import is_among
from embeddings.serve.topk import exact_top_k
from embeddings.tensorfile import chunks
from recommender.models.blend.content import ContentIndex, nearest_by_terms
from recommender.models.sources import ItemMatrix, PatchedMatrix
from recommender.models.sparse_rows import as_item_matrix, thinned
from recommender.store.version_data import VersionData

_LINKS_FROM = 32  # the most links from an added item
_LINKS_BACK = 16  # the most links from any item to added ones; it bounds a request's work
_LIVE_POSTINGS = 256  # the most added items that one term lists


class LiveContent:
    """The content neighbours of stored and added items. Each change returns a new object.

    An item with stored neighbours keeps them until the next job.
    """

    def __init__(self, index: ContentIndex, neighbours: ItemMatrix) -> None:
        self._index = index
        self._stored = neighbours
        self._positions = np.empty(0, np.int64)
        self._terms = sparse.csr_array((0, index.postings.shape[0]), dtype=np.float32)
        self._vectors = [vectors[:0] for vectors in index.vectors]
        """`_positions`, `_terms` and `_vectors` have a row for each item linked since export."""
        self._links = sparse.coo_array((0, 0), dtype=np.float32)
        self.neighbours = neighbours

    def with_items(self, data: VersionData, positions: np.ndarray) -> LiveContent:
        """Return the state with links for those `positions` that have no stored neighbours.

        `positions` must be sorted, and include every item that `data` has gained.
        """
        assert data.catalogue is not None
        if not len(positions):
            return self
        item_count = len(data.catalogue)
        stored = self._stored.with_rows(item_count)
        positions = positions[~stored.has_row(positions)]
        if not len(positions):
            return self
        rows = data.encode_items(data.catalogue.frame(positions)).filled_out()
        terms, vectors = self._index.describe(rows)

        changed = copy(self)
        kept = np.flatnonzero(~is_among(self._positions, positions))
        changed._positions = np.append(self._positions[kept], positions)
        changed._terms = sparse.vstack([self._terms[kept], terms], "csr")
        pairs = zip(self._vectors, vectors, strict=True)
        changed._vectors = [np.concatenate([old[kept], new]) for old, new in pairs]
        nearest = changed._nearest(positions, terms, vectors, item_count).tocoo()

        old = self._links
        is_kept = ~(is_among(old.row, positions) | is_among(old.col, positions))
        sources = np.append(old.row[is_kept], positions[nearest.row])
        targets = np.append(old.col[is_kept], nearest.col)
        weights = np.append(old.data[is_kept], nearest.data)
        changed._links = sparse.coo_array((weights, (sources, targets)), (item_count, item_count))
        forward = changed._links.tocsr()
        both_ways = forward.maximum(thinned(forward.T.tocsr(), _LINKS_BACK))
        changed.neighbours = PatchedMatrix(stored, as_item_matrix(both_ways))
        return changed

    def _nearest(
        self,
        positions: np.ndarray,
        terms: sparse.csr_array,
        vectors: list[np.ndarray],
        item_count: int,
    ) -> sparse.csr_array:
        """Return [positions, items]: the highest similarities to stored and to added items."""
        live_postings = thinned(self._terms.T.tocsr(), _LIVE_POSTINGS)
        stored_positions = np.arange(self._index.postings.shape[1])
        found = [
            (nearest_by_terms(terms, self._index.postings, _LINKS_FROM), stored_positions),
            (nearest_by_terms(terms, live_postings, _LINKS_FROM), self._positions),
        ]
        for queries, stored, live in zip(vectors, self._index.vectors, self._vectors, strict=True):
            found.append((_nearest_by_vector(queries, stored), stored_positions))
            found.append((_nearest_by_vector(queries, live), self._positions))

        total = sparse.csr_array((len(positions), item_count), dtype=np.float32)
        for similarities, column_positions in found:
            cells = similarities.tocoo()
            targets = column_positions[cells.col]
            weights = cells.data * (targets != positions[cells.row])
            total += sparse.csr_array((weights, (cells.row, targets)), total.shape)
        return thinned(total / self._index.describe.total_weight, _LINKS_FROM)


def _nearest_by_vector(queries: np.ndarray, vectors: np.ndarray) -> sparse.csr_array:
    blocks = (
        (np.arange(rows.start, rows.stop), vectors[rows].astype(np.float32))
        for rows in chunks(*vectors.shape)
    )
    tops, products = exact_top_k(queries, blocks, _LINKS_FROM, Bags.of([[]] * len(queries)))
    rows, ranks = np.nonzero(products > 0)
    cells = (rows, tops[rows, ranks])
    return sparse.csr_array((products[rows, ranks], cells), (len(queries), len(vectors)))

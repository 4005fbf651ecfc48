"""Stored vectors with a patch that replaces some of them and appends others."""

from __future__ import annotations

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from embeddings.serve.selection import TopK, best_of
from embeddings.serve.topk import QuantizedVectors, exact_top_k, l2_normalize


class PatchedVectors(QuantizedVectors):
    """Quantized vectors with an fp32 patch. The patch is searched exactly, and results merged."""

    def __init__(
        self, earlier: QuantizedVectors, positions: np.ndarray, vectors: np.ndarray
    ) -> None:
        """Patch `earlier` at the sorted `positions`. Those past its end must leave no gap."""
        super().__init__(earlier.rows, earlier.bits, earlier.indexes)
        if isinstance(earlier, PatchedVectors):
            is_kept = ~is_among(earlier._positions, positions)
            positions = np.append(earlier._positions[is_kept], positions)
            order = np.argsort(positions, kind="stable")
            positions = positions[order]
            vectors = np.concatenate([earlier._vectors[is_kept], vectors])[order]
            earlier = earlier._stored
        self._stored: QuantizedVectors = earlier
        self._positions: np.ndarray = positions
        self._vectors: np.ndarray = np.ascontiguousarray(vectors, np.float32)
        self._replaced = positions[positions < len(earlier)]

    def __len__(self) -> int:
        return max(len(self._stored), int(self._positions[-1]) + 1)

    def at(self, positions: np.ndarray, cosine: bool = False) -> np.ndarray:
        vectors = self._stored.at(np.minimum(positions, len(self._stored) - 1))
        rows = self._positions.searchsorted(positions)
        is_patched = self._positions.take(rows, mode="clip") == positions
        vectors[is_patched] = self._vectors[rows[is_patched]]
        return l2_normalize(vectors) if cosine else vectors

    def search(
        self,
        queries: np.ndarray,
        k: int,
        excluded: Bags,
        allowed: np.ndarray | None = None,
        cosine: bool = False,
    ) -> TopK:
        positions = self._positions
        vectors = self._vectors
        if allowed is not None:
            is_allowed = is_among(positions, allowed)
            positions = positions[is_allowed]
            vectors = vectors[is_allowed]
            allowed = allowed[: allowed.searchsorted(len(self._stored))]
        outdated = excluded.each_with(self._replaced)
        stored = self._stored.search(queries, k, outdated, allowed, cosine)
        if not len(positions):
            return stored
        block = (positions, l2_normalize(vectors) if cosine else vectors)
        return best_of([stored, exact_top_k(queries, [block], k, excluded)], k)

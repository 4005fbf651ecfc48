"""Top-k search over quantized vectors: exact, or through an index for large sets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.compress.quantize import quantize, row_bytes, unpack
from embeddings.formats import VectorsNote
from embeddings.keys import is_among
from embeddings.serve.index import FaissIndex, SearchDepth
from embeddings.serve.selection import TopK, best_of, no_top_k, stacked, top_k
from embeddings.tensorfile import TensorFile, chunks, save_tensors

EXACT_LIMIT = 50_000  # up to this many vectors are searched exactly, with no index
BLOCK = 8192  # vectors that are scored at a time
_INDEX_SAMPLE_SIZE = 1 << 16


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors scaled to unit length along the last axis."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def exact_top_k(
    queries: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int, excluded: Bags
) -> TopK:
    """Return the top k for `queries` [queries, dim], by brute-force inner product search.

    Each block is ascending positions [n] and their vectors [n, dim]. Its top k is merged into a
    running top k. `excluded` has one bag of positions for each query.
    """
    best = None
    for positions, vectors in blocks:
        tops = []
        for chunk in chunks(len(queries), len(positions)):
            scores = torch.from_numpy(queries[chunk]) @ torch.from_numpy(vectors).T
            tops.append(
                top_k(scores.numpy(), positions, k, excluded.slice(chunk.start, chunk.stop))
            )
        if tops:
            best = best_of([best, stacked(tops)], k) if best else stacked(tops)
    return best or no_top_k(len(queries), k)


class QuantizedVectors:
    """Vectors as packed rows, uint8 [vectors, row_bytes], searched by inner product or cosine."""

    def __init__(
        self, rows: np.ndarray, bits: int, indexes: dict[str, FaissIndex] | None = None
    ) -> None:
        self.rows = rows
        self.bits = bits
        self.indexes = indexes or {}

    @classmethod
    def quantized(
        cls, path: Path, vectors: np.ndarray, bits: int, hessian: np.ndarray | None
    ) -> QuantizedVectors:
        """Quantize fp32 [vectors, dim] into a working file at `path`, which `open` cannot read."""
        count, dim = vectors.shape
        file = TensorFile.create(path, {"rows": (np.uint8, (count, row_bytes(dim, bits)))})
        for chunk in chunks(count, dim):
            file["rows"][chunk] = quantize(vectors[chunk], bits, hessian).packed()
        return cls(file["rows"], bits)

    @classmethod
    def open(cls, path: Path) -> QuantizedVectors:
        file = TensorFile(path)
        indexes = {
            name: FaissIndex.load(file[name], SearchDepth.from_note(note))
            for name, note in file.notes["indexes"].items()
        }
        return cls(file["rows"], file.notes["bits"], indexes)

    def save(self, path: Path) -> None:
        tensors = {name: index.dump() for name, index in self.indexes.items()}
        index_notes = {name: index.depth.note() for name, index in self.indexes.items()}
        note: VectorsNote = {"bits": self.bits, "indexes": index_notes}
        save_tensors(path, {"rows": self.rows, **tensors}, note)

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, positions: np.ndarray, cosine: bool = False) -> np.ndarray:
        """Return the dequantized vectors, fp32 [positions, dim], at unit length if `cosine`."""
        if len(self) > EXACT_LIMIT:
            vectors = unpack(self.rows[positions], self.bits)
        else:
            vectors = self._dequantized[positions]
        return l2_normalize(vectors) if cosine else vectors

    def add_index(self, queries: np.ndarray, cosine: bool) -> None:
        """Build an index, and tune its recall@10 against exact search for `queries`."""
        no_exclusions = Bags.of([[]] * len(queries))
        exact_top, _ = exact_top_k(queries, self._blocks(None, cosine), 10, no_exclusions)
        sample = np.unique(np.linspace(0, len(self) - 1, _INDEX_SAMPLE_SIZE).astype(np.int64))
        index = FaissIndex.build(self.at(sample, cosine), self._blocks(None, cosine), len(self))
        self.indexes[_index_name(cosine)] = index

        def measure_recall() -> float:
            approximate_top, _ = self.search(queries, 10, no_exclusions, cosine=cosine)
            matches = approximate_top[:, :, None] == exact_top[:, None]  # [queries, 10, 10]
            return float(matches.any(axis=1).mean())

        index.tune(measure_recall)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        excluded: Bags,
        allowed: np.ndarray | None = None,
        cosine: bool = False,
    ) -> TopK:
        """Return the top k for `queries` [queries, dim], among `allowed` (sorted) minus `excluded`.

        An index shortlists candidates, which are then scored exactly. If too few pass the
        filters, the query falls back to exact search: it gets k positions whenever k qualify.
        """
        index = self.indexes.get(_index_name(cosine))
        if index is None or (allowed is not None and len(allowed) <= EXACT_LIMIT):
            return exact_top_k(queries, self._blocks(allowed, cosine), k, excluded)
        allowed_fraction = 1.0 if allowed is None else len(allowed) / len(self)
        positions = np.empty((len(queries), k), np.int64)
        scores = np.empty((len(queries), k), np.float32)
        for i, query in enumerate(queries):
            query_excluded = excluded.slice(i, i + 1)
            candidates = index.candidates(query, k, len(query_excluded.ids), allowed_fraction)
            candidates = candidates[~np.isin(candidates, query_excluded.ids)]
            if allowed is not None:
                candidates = candidates[is_among(candidates, allowed)]
            if len(candidates) < k:
                blocks = self._blocks(allowed, cosine)
                top_positions, top_scores = exact_top_k(query[None], blocks, k, query_excluded)
                positions[i] = top_positions[0]
                scores[i] = top_scores[0]
            else:
                candidate_scores = self.at(candidates, cosine) @ query
                top = np.argsort(-candidate_scores)[:k]
                positions[i] = candidates[top]
                scores[i] = candidate_scores[top]
        return positions, scores

    @cached_property
    def _dequantized(self) -> np.ndarray:
        """The fp32 vectors. This cache is used only for sets of up to `EXACT_LIMIT` vectors."""
        return unpack(self.rows, self.bits)

    def _blocks(
        self, allowed: np.ndarray | None, cosine: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of positions and their vectors, as `exact_top_k` takes them."""
        positions = np.arange(len(self)) if allowed is None else allowed
        for start in range(0, len(positions), BLOCK):
            block = positions[start : start + BLOCK]
            if allowed is None and len(self) <= EXACT_LIMIT:
                vectors = self._dequantized[start : start + BLOCK]  # a view, not a copy
            else:
                vectors = self.at(block)
            if cosine:
                vectors = l2_normalize(vectors)
            yield block, vectors


def _index_name(cosine: bool) -> str:
    return "cosine" if cosine else "product"

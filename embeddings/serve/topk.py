"""The best-scoring of many quantized vectors: exact, or through an index for large sets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.compress.quantize import quantize, row_bytes, unpack
from embeddings.formats import VectorsNote
from embeddings.serve.index import FaissIndex, SearchDepth
from embeddings.tensorfile import TensorFile, chunks, save_tensors

EXACT_LIMIT = 50_000
BLOCK = 8192
TopK = tuple[np.ndarray, np.ndarray]  # positions and scores [queries, k]; -1 pads the positions


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def exact_top_k(
    queries: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int, excluded: Bags
) -> TopK:
    """The top k inner products. Each block is rising positions and their vectors."""
    best = torch.full((len(queries), k), -1)
    best_scores = torch.full((len(queries), k), -torch.inf)
    for positions, vectors in blocks:
        for part in chunks(len(queries), len(positions) // 4):
            scores = torch.from_numpy(queries[part]) @ torch.from_numpy(vectors).T
            banned = excluded.slice(part.start, part.stop)
            at = np.minimum(positions.searchsorted(banned.ids), len(positions) - 1)
            here = positions[at] == banned.ids
            scores.numpy()[banned.owners[here], at[here]] = -np.inf
            scores, top = scores.topk(min(k, len(positions)))
            both = torch.cat([best[part], torch.from_numpy(positions)[top]], 1)
            best_scores[part], top = torch.cat([best_scores[part], scores], 1).topk(k)
            best[part] = both.gather(1, top)
    return best.masked_fill_(best_scores == -torch.inf, -1).numpy(), best_scores.numpy()


class QuantizedVectors:
    """Quantized vectors, found by inner product or by cosine."""

    def __init__(
        self, rows: np.ndarray, bits: int, indexes: dict[str, FaissIndex] | None = None
    ) -> None:
        self.rows, self.bits, self.indexes = rows, bits, indexes or {}

    @classmethod
    def quantized(
        cls, path: Path, vectors: np.ndarray, bits: int, hessian: np.ndarray | None
    ) -> QuantizedVectors:
        count, dim = vectors.shape
        file = TensorFile.create(path, {"rows": (np.uint8, (count, row_bytes(dim, bits)))})
        for part in chunks(count, dim):
            file["rows"][part] = quantize(vectors[part], bits, hessian).packed()
        return cls(file["rows"], bits)

    @classmethod
    def open(cls, path: Path) -> QuantizedVectors:
        file = TensorFile(path)
        indexes = {
            name: FaissIndex.load(file[name], SearchDepth.from_note(reach))
            for name, reach in file.notes["indexes"].items()
        }
        return cls(file["rows"], file.notes["bits"], indexes)

    def save(self, path: Path) -> None:
        tensors = {name: index.dump() for name, index in self.indexes.items()}
        reaches = {name: index.reach.note() for name, index in self.indexes.items()}
        note: VectorsNote = {"bits": self.bits, "indexes": reaches}
        save_tensors(path, {"rows": self.rows, **tensors}, note)

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, positions: np.ndarray, cosine: bool = False) -> np.ndarray:
        vectors = unpack(self.rows[positions], self.bits)
        return unit(vectors) if cosine else vectors

    def add_index(self, queries: np.ndarray, cosine: bool) -> None:
        """Build one, and widen its search until it finds what exact search does for `queries`."""
        nothing = Bags.of([[]] * len(queries))
        truth, _ = exact_top_k(queries, self._blocks(None, cosine), 10, nothing)
        sample = np.unique(np.linspace(0, len(self) - 1, 1 << 16).astype(np.int64))
        index = FaissIndex.build(self.at(sample, cosine), self._blocks(None, cosine), len(self))
        self.indexes[_name(cosine)] = index

        def recall() -> float:
            found, _ = self.search(queries, 10, nothing, cosine=cosine)
            return float((found[:, :, None] == truth[:, None]).any(axis=1).mean())

        index.tune(recall)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        excluded: Bags,
        allowed: np.ndarray | None = None,
        cosine: bool = False,
    ) -> TopK:
        """k positions a query, whenever k are `allowed` (rising positions) and not `excluded`."""
        index = self.indexes.get(_name(cosine))
        if index is None or (allowed is not None and len(allowed) <= EXACT_LIMIT):
            return exact_top_k(queries, self._blocks(allowed, cosine), k, excluded)
        share = 1.0 if allowed is None else len(allowed) / len(self)
        positions = np.empty((len(queries), k), np.int64)
        scores = np.empty((len(queries), k), np.float32)
        for number, query in enumerate(queries):
            banned = excluded.slice(number, number + 1)
            near = index.near(query, k, len(banned.ids), share)
            near = near[~np.isin(near, banned.ids)]
            if allowed is not None:
                near = near[
                    allowed[np.minimum(allowed.searchsorted(near), len(allowed) - 1)] == near
                ]
            if len(near) < k:
                blocks = self._blocks(allowed, cosine)
                positions[[number]], scores[[number]] = exact_top_k(query[None], blocks, k, banned)
                continue
            exact = self.at(near, cosine) @ query
            top = np.argsort(-exact)[:k]
            positions[number], scores[number] = near[top], exact[top]
        return positions, scores

    @cached_property
    def _all(self) -> np.ndarray:
        return unpack(self.rows, self.bits)

    def _blocks(
        self, allowed: np.ndarray | None, cosine: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        positions = np.arange(len(self)) if allowed is None else allowed
        for start in range(0, len(positions), BLOCK):
            block = positions[start : start + BLOCK]
            if len(self) > EXACT_LIMIT:
                yield block, self.at(block, cosine)
            else:
                vectors = self._all[start : start + BLOCK] if allowed is None else self._all[block]
                yield block, unit(vectors) if cosine else vectors


def _name(cosine: bool) -> str:
    return "cosine" if cosine else "product"

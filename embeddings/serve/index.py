"""A FAISS index that shortlists vectors by inner product. The caller scores the list exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embeddings.formats import IndexNote

_RECALL = 0.98
_SHORTLISTS = (100, 300, 1000, 3000)


@dataclass
class SearchDepth:
    """How far a search for ten goes, and the recall@10 that was measured with it."""

    probes: int = 1
    shortlist: int = _SHORTLISTS[0]
    recall: float = 0.0

    @staticmethod
    def from_note(note: IndexNote) -> SearchDepth:
        return SearchDepth(note["probes"], note["shortlist"], note["recall"])

    def note(self) -> IndexNote:
        return {"probes": self.probes, "shortlist": self.shortlist, "recall": self.recall}


def _faiss() -> Any:
    import faiss  # most models have no index, and need not pay for the import

    return faiss


class FaissIndex:
    def __init__(self, index: Any, reach: SearchDepth) -> None:
        self._index, self.reach = index, reach

    @classmethod
    def build(
        cls, sample: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], count: int
    ) -> FaissIndex:
        """Four-bit codes are scanned so fast that vectors with no clusters do well too."""
        faiss, dim = _faiss(), sample.shape[1]
        lists = max(1, min(int(math.sqrt(count) / 2), len(sample) // 64))
        recipe = f"IVF{lists},PQ{dim // 2}x4fs"
        index = faiss.index_factory(dim, recipe, faiss.METRIC_INNER_PRODUCT)
        index.train(sample)
        for _, vectors in blocks:
            index.add(vectors)
        return cls(index, SearchDepth())

    @classmethod
    def load(cls, stored: np.ndarray, reach: SearchDepth) -> FaissIndex:
        return cls(_faiss().deserialize_index(stored), reach)

    def dump(self) -> np.ndarray:
        stored: np.ndarray = _faiss().serialize_index(self._index)
        return stored

    def tune(self, recall: Callable[[], float]) -> None:
        """The shortest list that is enough when all is scanned, then the fewest probes."""
        reach, lists = self.reach, self._index.nlist
        reach.probes = lists
        for reach.shortlist in _SHORTLISTS:
            if (ceiling := recall()) >= (1 + _RECALL) / 2:
                break
        reach.probes = max(1, lists // 64)
        while (found := recall()) < min(_RECALL, ceiling) and reach.probes < lists:
            reach.probes = min(lists, math.ceil(reach.probes * 1.5))
        reach.recall = found

    def near(self, query: np.ndarray, k: int, spare: int, share: float) -> np.ndarray:
        """Candidates for the top k, when `spare` of them and all but a `share` may be struck."""
        faiss = _faiss()
        faiss.omp_set_num_threads(1)
        widen = max(1.0, (k + spare / 4) / 10) ** 0.5 / share
        size = min(self._index.ntotal, int(self.reach.shortlist * widen + (k + spare) / share))
        probes = min(self._index.nlist, math.ceil(self.reach.probes * widen))
        _, found = self._index.search(
            query[None], size, params=faiss.SearchParametersIVF(nprobe=probes)
        )
        positions: np.ndarray = found[0][found[0] >= 0]
        return positions

"""A FAISS index that shortlists vectors by inner product. The caller scores the list exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embeddings.formats import IndexNote

_TARGET_RECALL = 0.98
_SHORTLISTS = (100, 300, 1000, 3000)
# Every list fetches 100 items, but most show only 10. A search for up to _PAGED_K items therefore
# goes no deeper than one for _PAGED_DEPTH.
_PAGED_K = 100
_PAGED_DEPTH = 20


@dataclass
class SearchDepth:
    """The settings of a top-10 search, and the recall@10 that was measured with them.

    It scans `probes` inverted lists (FAISS's nprobe) and returns `shortlist` candidates.
    """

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
    """An inverted file with product quantization (IVF-PQ), together with its search depth."""

    def __init__(self, index: Any, depth: SearchDepth) -> None:
        self._index = index
        self.depth = depth

    @classmethod
    def build(
        cls, sample: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], count: int
    ) -> FaissIndex:
        """Train on `sample` [n, dim], then add the `count` vectors of `blocks` in order.

        The codes are 4-bit "fast scan" codes. Scanning them is fast enough even for vectors without
        a cluster structure, which need many probes.
        """
        faiss = _faiss()
        dim = sample.shape[1]
        list_count = max(1, min(int(math.sqrt(count) / 2), len(sample) // 64))
        factory_string = f"IVF{list_count},PQ{dim // 2}x4fs"
        index = faiss.index_factory(dim, factory_string, faiss.METRIC_INNER_PRODUCT)
        index.train(sample)
        for _, vectors in blocks:
            index.add(vectors)
        return cls(index, SearchDepth())

    @classmethod
    def load(cls, stored: np.ndarray, depth: SearchDepth) -> FaissIndex:
        return cls(_faiss().deserialize_index(stored), depth)

    def dump(self) -> np.ndarray:
        stored: np.ndarray = _faiss().serialize_index(self._index)
        return stored

    def tune(self, measure_recall: Callable[[], float]) -> None:
        """Find the shortest shortlist, then the fewest probes, that reach the target recall.

        `measure_recall` must search this index, so that it uses each setting as it is tried.
        """
        depth = self.depth
        list_count = self._index.nlist

        # The shortlist may lose half of the recall that the target gives up (0.01 of 0.02).
        # Scanning fewer lists may lose the rest.
        depth.probes = list_count
        for shortlist in _SHORTLISTS:
            depth.shortlist = shortlist
            full_scan_recall = measure_recall()
            if full_scan_recall >= (1 + _TARGET_RECALL) / 2:
                break

        target = min(_TARGET_RECALL, full_scan_recall)
        depth.probes = max(1, list_count // 64)
        recall = measure_recall()
        while recall < target and depth.probes < list_count:
            depth.probes = min(list_count, math.ceil(depth.probes * 1.5))
            recall = measure_recall()
        depth.recall = recall

    def candidates(
        self, query: np.ndarray, k: int, excluded_count: int, allowed_fraction: float
    ) -> np.ndarray:
        """Return the positions of candidates for the top k of `query` [dim].

        The depth was tuned for an unfiltered top 10. It grows with k, and with the candidates
        that the caller may drop: `excluded_count`, and all but `allowed_fraction` of the rest.
        """
        faiss = _faiss()
        faiss.omp_set_num_threads(1)
        sought = k if k > _PAGED_K else min(k, _PAGED_DEPTH)
        widening = max(1.0, (sought + excluded_count / 4) / 10) ** 0.5 / allowed_fraction
        wanted = int(self.depth.shortlist * widening + (k + excluded_count) / allowed_fraction)
        count = min(self._index.ntotal, wanted)
        probes = min(self._index.nlist, math.ceil(self.depth.probes * widening))
        parameters = faiss.SearchParametersIVF(nprobe=probes)
        _, labels = self._index.search(query[None], count, params=parameters)
        positions: np.ndarray = labels[0]
        return positions[positions >= 0]  # FAISS pads with -1

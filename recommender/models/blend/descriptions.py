"""Turns item features into vectors whose inner products measure content similarity.

Words and ids make one TF-IDF vector per feature, and embeddings are mean-centred. The similarity of
two items is the weighted mean of their features' cosines.

The weights are Fisher's linear discriminant, with a diagonal covariance, between pairs of
consecutive items of one user and random pairs. With equal weights, a broad category would outweigh
a title.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csr_array, hstack

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, is_among
from embeddings.serve.topk import l2_normalize
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.models.sparse_rows import rows_of

_SAMPLED_PAIRS = 20_000
_LEAST_PAIRS = 100
_LEAST_VARIANCE = 1e-3  # a value that few items share may match in no random pair
_LEAST_WEIGHT = 0.1  # any feature may be all that is known of a new item
_SPARE_COLUMNS = 1 << 16  # terms that only later items have are hashed into these columns


@dataclass(frozen=True)
class Describer:
    """Turns items into vectors. Each feature's vector is scaled by the square root of its weight.

    So the similarity of two items is the sum of the inner products of their term vectors and of
    each of their embeddings, divided by `total_weight`.
    """

    sparse: list[_TfIdf]
    dense: list[_Centred]
    weights: list[float]
    """The weight of each feature in `sparse`, and then of each in `dense`."""

    @staticmethod
    def fit(schema: Schema, catalogue: EncodedRows, histories: Bags) -> Describer:
        """Fit the vectors to the catalogue, and the feature weights to a sample of histories."""
        sparse = [_TfIdf.fit(feature, catalogue) for feature in _with_terms(schema)]
        dense = [_Centred.fit(columns, catalogue) for columns in _embedding_columns(schema)]
        pairs = _ItemPairs(histories)
        weights = [pairs.weight_of(part(catalogue)) for part in sparse]
        weights += [pairs.weight_of(part(catalogue)) for part in dense]
        return Describer(sparse, dense, weights)

    def tensors(self) -> dict[str, np.ndarray]:
        tensors = {"feature weights": np.array(self.weights)}
        for number, tf_idf in enumerate(self.sparse):
            tensors |= {f"keys/{number}": tf_idf.keys, f"idf/{number}": tf_idf.idf}
        return tensors | {f"mean/{number}": part.mean for number, part in enumerate(self.dense)}

    @staticmethod
    def from_tensors(schema: Schema, tensors: Mapping[str, np.ndarray]) -> Describer:
        sparse = [
            _TfIdf(feature, tensors[f"keys/{number}"], tensors[f"idf/{number}"])
            for number, feature in enumerate(_with_terms(schema))
        ]
        dense = [
            _Centred(columns, tensors[f"mean/{number}"])
            for number, columns in enumerate(_embedding_columns(schema))
        ]
        return Describer(sparse, dense, tensors["feature weights"].tolist())

    @property
    def total_weight(self) -> float:
        return sum(self.weights)

    def __call__(self, items: EncodedRows) -> tuple[csr_array, list[np.ndarray]]:
        """Return the term vectors, [items, terms], and each embedding's vectors, [items, dim]."""
        scales = (weight**0.5 for weight in self.weights)
        terms = [csr_array((items.size, 1), dtype=np.float32)]  # `hstack` needs at least one block
        terms += [tf_idf(items) * next(scales) for tf_idf in self.sparse]
        return hstack(terms, "csr"), [centred(items) * next(scales) for centred in self.dense]


def _with_terms(schema: Schema) -> list[Feature]:
    return [each for each in schema.item_features if each.slots and each.name != schema.item]


def _embedding_columns(schema: Schema) -> list[slice]:
    """Return the columns of each embedding feature within the items' `numbers`."""
    ends = accumulate((len(feature.statistics) for feature in schema.item_features), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends) if stop - start > 1]


@dataclass(frozen=True)
class _TfIdf:
    """One feature's terms, weighted by how few of the catalogue's items have each."""

    feature: Feature
    keys: np.ndarray
    """The sorted keys of the catalogue's terms."""
    idf: np.ndarray
    """float32 [keys + 1]. The last is for any other term."""

    @staticmethod
    def fit(feature: Feature, catalogue: EncodedRows) -> _TfIdf:
        keys = np.unique(_terms(feature, catalogue)[1])
        cells = _TfIdf(feature, keys, np.ones(len(keys) + 1, np.float32))(catalogue)
        item_counts = np.append(np.bincount(cells.indices), 1)
        return _TfIdf(feature, keys, np.log((catalogue.size + 1) / item_counts).astype(np.float32))

    def __call__(self, items: EncodedRows) -> csr_array:
        """Return TF-IDF vectors of unit length, [items, terms]."""
        owners, keys = _terms(self.feature, items)
        known = len(self.keys)
        spare = known + keys % _SPARE_COLUMNS
        columns = np.where(is_among(keys, self.keys), self.keys.searchsorted(keys), spare)
        ones = np.ones(len(columns), np.float32)
        matrix = csr_array((ones, (owners, columns)), (items.size, known + _SPARE_COLUMNS))
        matrix.data = self.idf.take(matrix.indices, mode="clip")
        rows = rows_of(matrix)
        matrix.data /= np.sqrt(np.bincount(rows, matrix.data**2))[rows]
        return matrix


def _terms(feature: Feature, items: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the item index and the key of each term occurrence, as two arrays."""
    bags = [items.bags[slot.name] for slot in feature.slots]
    owners = np.concatenate([slot_bags.owners for slot_bags in bags])
    keys = np.concatenate([slot_bags.ids for slot_bags in bags])
    is_given = keys != MISSING_KEY
    return owners[is_given], keys[is_given]


@dataclass(frozen=True)
class _Centred:
    """One embedding feature, minus its mean over the catalogue."""

    columns: slice
    mean: np.ndarray

    @staticmethod
    def fit(columns: slice, catalogue: EncodedRows) -> _Centred:
        numbers = catalogue.numbers[:, columns]
        described = numbers[~np.isnan(numbers[:, 0])]
        return _Centred(columns, described.sum(axis=0) / max(1, len(described)))

    def __call__(self, items: EncodedRows) -> np.ndarray:
        """Return unit vectors, [items, dim]. An item without the embedding gets zeros."""
        return l2_normalize(np.nan_to_num(items.numbers[:, self.columns] - self.mean))


class _ItemPairs:
    """Pairs of different items that are consecutive in a history, and shuffled control pairs."""

    def __init__(self, histories: Bags) -> None:
        items = histories.ids
        firsts = np.flatnonzero((np.diff(histories.owners) == 0) & (np.diff(items) != 0))
        firsts = np.random.default_rng(0).permutation(firsts)[:_SAMPLED_PAIRS]
        self._firsts = items[firsts]
        self._seconds = items[firsts + 1]
        self._unrelated = np.roll(self._seconds, 1)

    def weight_of(self, vectors: csr_array | np.ndarray) -> float:
        """Return a feature's weight, given its unit `vectors`, [items, any].

        It is (mean cosine of related pairs - mean cosine of random pairs) / variance of the random
        pairs' cosines, and at least 0.1. With too few pairs it is 1.
        """
        differs = self._firsts != self._unrelated
        if differs.sum() < _LEAST_PAIRS:
            return 1.0
        firsts = vectors[self._firsts]
        related = (firsts * vectors[self._seconds]).sum(axis=1)
        unrelated = (firsts * vectors[self._unrelated]).sum(axis=1)[differs]
        weight = (related.mean() - unrelated.mean()) / max(unrelated.var(), _LEAST_VARIANCE)
        return max(float(weight), _LEAST_WEIGHT)

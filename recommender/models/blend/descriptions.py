"""Items as vectors of what describes them, whose products say how alike they are.

Words and ids make one TF-IDF vector for each feature, and embeddings are taken as they are, less
their mean. The similarity of two items is a weighted mean over the features of their cosines.

The weights are Fisher's linear discriminant, with a diagonal covariance, between two items of one
user and two at random. With equal weights, a broad category would drown out a title.
"""

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, KeyIndex
from embeddings.serve.topk import l2_normalize
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.models.sparse_rows import rows_of
from recommender.store.version_data import VersionData

_SAMPLED_PAIRS = 20_000
_LEAST_PAIRS = 100
_LEAST_VARIANCE = 1e-3  # a value that few items share may match in no random pair
_LEAST_WEIGHT = 0.1  # any feature may be all that is known of a new item
_SPARE_COLUMNS = 1 << 16  # into which the terms that only later items have are hashed


class ItemDescriptions:
    """Each feature's vectors are scaled by the root of its weight.

    So a similarity is the sum of the products of `terms` and of each of `vectors`, over
    `total_weight`.
    """

    def __init__(self, data: VersionData, histories: Bags) -> None:
        """`histories` has the items of some users."""
        items = data.encode_catalogue()
        pairs = _ItemPairs(histories)
        self._sparse: list[tuple[_TfIdf, float]] = []
        self._dense: list[tuple[_Centred, float]] = []
        first_column = 0
        for feature in data.schema.item_features:
            width = len(feature.statistics)
            if feature.slots and feature.name != data.schema.item:
                tf_idf = _TfIdf(feature, items)
                self._sparse.append((tf_idf, pairs.weight_of(tf_idf(items))))
            if width > 1:
                centred = _Centred(slice(first_column, first_column + width), items)
                self._dense.append((centred, pairs.weight_of(centred(items))))
            first_column += width
        self.total_weight = sum(weight for _, weight in [*self._sparse, *self._dense])
        self.terms, self.vectors = self.of(items)
        """Of the catalogue."""

    def of(self, items: EncodedRows) -> tuple[sparse.csr_array, list[np.ndarray]]:
        """The terms, [items, terms], and for each embedding its vectors, [items, dim]."""
        terms = [sparse.csr_array((items.size, 1), dtype=np.float32)]  # there may be no others
        terms += [tf_idf(items) * weight**0.5 for tf_idf, weight in self._sparse]
        vectors = [centred(items) * weight**0.5 for centred, weight in self._dense]
        return sparse.hstack(terms, "csr"), vectors


class _TfIdf:
    """One feature's terms, weighted by how few of the catalogue's items have each."""

    def __init__(self, feature: Feature, catalogue: EncodedRows) -> None:
        self._feature = feature
        _, keys = self._terms(catalogue)
        distinct = np.unique(keys)
        self._index = KeyIndex(distinct)
        self._known = len(distinct)
        item_counts = np.bincount(self._cells(catalogue).indices, None, self._width)
        self._idf = np.log((catalogue.size + 1) / np.maximum(item_counts, 1)).astype(np.float32)

    def __call__(self, items: EncodedRows) -> sparse.csr_array:
        """[items, terms], with rows of unit length."""
        matrix = self._cells(items)
        matrix.data = self._idf[matrix.indices]
        rows = rows_of(matrix)
        matrix.data /= np.sqrt(np.bincount(rows, matrix.data**2))[rows]
        return matrix

    @property
    def _width(self) -> int:
        return self._known + _SPARE_COLUMNS

    def _terms(self, items: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of an item and a key."""
        bags = [items.bags[slot.name] for slot in self._feature.slots]
        owners = np.concatenate([slot_bags.owners for slot_bags in bags])
        keys = np.concatenate([slot_bags.ids for slot_bags in bags])
        is_given = keys != MISSING_KEY
        return owners[is_given], keys[is_given]

    def _cells(self, items: EncodedRows) -> sparse.csr_array:
        owners, keys = self._terms(items)
        columns = self._index.find(keys)
        columns = np.where(columns >= 0, columns, self._known + keys % _SPARE_COLUMNS)
        ones = np.ones(len(columns), np.float32)
        return sparse.csr_array((ones, (owners, columns)), (items.size, self._width))


class _Centred:
    """One feature's numbers, less the catalogue's mean."""

    def __init__(self, columns: slice, catalogue: EncodedRows) -> None:
        self._columns = columns
        numbers = catalogue.numbers[:, columns]
        described = numbers[~np.isnan(numbers[:, 0])]
        self._mean = described.mean(axis=0) if len(described) else np.float32(0)

    def __call__(self, items: EncodedRows) -> np.ndarray:
        """[items, dim], of unit length. An item that has no numbers gets zeros."""
        return l2_normalize(np.nan_to_num(items.numbers[:, self._columns] - self._mean))


class _ItemPairs:
    """Two different items that follow one another in a history, and the same ones shuffled."""

    def __init__(self, histories: Bags) -> None:
        items = histories.ids
        firsts = np.flatnonzero((np.diff(histories.owners) == 0) & (np.diff(items) != 0))
        firsts = np.random.default_rng(0).permutation(firsts)[:_SAMPLED_PAIRS]
        self._firsts = items[firsts]
        self._seconds = items[firsts + 1]
        self._unrelated = np.roll(self._seconds, 1)

    def weight_of(self, vectors: sparse.csr_array | np.ndarray) -> float:
        """For the cosine between rows of `vectors`, which is [items, any] with unit rows."""
        differs = self._firsts != self._unrelated
        if differs.sum() < _LEAST_PAIRS:
            return 1.0
        firsts = vectors[self._firsts]
        related = (firsts * vectors[self._seconds]).sum(axis=1)
        unrelated = (firsts * vectors[self._unrelated]).sum(axis=1)[differs]
        weight = (related.mean() - unrelated.mean()) / max(unrelated.var(), _LEAST_VARIANCE)
        return max(float(weight), _LEAST_WEIGHT)

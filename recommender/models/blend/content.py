"""Finds each item's nearest others by what describes them, whether or not anyone has had them.

Words and ids make one TF-IDF vector for each feature, and embeddings are taken as they are, less
their mean. The similarity of two items is a weighted mean over the features of their cosines.

The weights are Fisher's linear discriminant, with a diagonal covariance, between two items of one
user and two at random. With equal weights, a broad category would drown out a title.
"""

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors, l2_normalize
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.models.sources import ItemMatrix, tie_breaks
from recommender.models.sparse_rows import as_item_matrix, product_blocks, rows_of, thinned
from recommender.store.version_data import VersionData

_NEIGHBOURS = 64
# A common word links all of its items to one another. It leads only to as many of them, the most
# popular, as keep the product within these many terms.
_LEAST_TERMS = 4e8
_TERMS_AN_ITEM = 2000
_TUNING_QUERIES = 128
_SAMPLED_PAIRS = 20_000
_LEAST_PAIRS = 100
_LEAST_VARIANCE = 1e-3  # a value that few items share may match in no random pair
_LEAST_WEIGHT = 0.1  # any feature may be all that is known of a new item


def content_features(data: VersionData) -> list[Feature]:
    """A lone number, such as a price, says too little of what an item is."""
    return [
        feature
        for feature in data.schema.item_features
        if feature.name != data.schema.item and (feature.slots or len(feature.statistics) > 1)
    ]


def content_neighbours(data: VersionData, counts: np.ndarray, histories: Bags) -> ItemMatrix:
    """`counts` is each item's events, and `histories` has the items of some users."""
    items = data.encode_catalogue()
    pairs = _ItemPairs(histories)

    similarities = []
    total_weight = 0.0
    weighted_terms = []
    first_column = 0
    for feature in data.schema.item_features:
        width = len(feature.statistics)
        if feature.slots and feature.name != data.schema.item:
            terms = _tf_idf(items, feature)
            weight = pairs.weight_of(terms)
            weighted_terms.append(terms * weight**0.5)
            total_weight += weight
        if width > 1:
            unit = _unit_vectors(items.numbers[:, first_column:][:, :width])
            weight = pairs.weight_of(unit)
            similarities.append(_dense_neighbours(unit) * weight)
            total_weight += weight
        first_column += width
    if weighted_terms:
        similarities.append(_sparse_neighbours(sparse.hstack(weighted_terms, "csr"), counts))

    mean = sum(similarities[1:], similarities[0]) / total_weight
    mean.data[rows_of(mean) == mean.indices] = 0
    return as_item_matrix(thinned(mean, _NEIGHBOURS))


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


def _tf_idf(items: EncodedRows, feature: Feature) -> sparse.csr_array:
    """[items, distinct ids], with rows of unit length."""
    bags = [items.bags[slot.name] for slot in feature.slots]
    owners = np.concatenate([slot_bags.owners for slot_bags in bags])
    keys = np.concatenate([slot_bags.ids for slot_bags in bags])
    is_given = keys != MISSING_KEY
    distinct, columns = np.unique(keys[is_given], return_inverse=True)
    cells = (owners[is_given], columns)
    matrix = sparse.csr_array(
        (np.ones(len(columns), np.float32), cells), (items.size, len(distinct))
    )
    item_counts = np.bincount(matrix.indices)
    matrix.data = np.log((items.size + 1) / item_counts).astype(np.float32)[matrix.indices]
    rows = rows_of(matrix)
    matrix.data /= np.sqrt(np.bincount(rows, matrix.data**2))[rows]
    return matrix


def _sparse_neighbours(vectors: sparse.csr_array, counts: np.ndarray) -> sparse.csr_array:
    postings = vectors.T.tocsr()
    lengths = np.diff(postings.indptr).astype(np.int64)
    budget = max(_LEAST_TERMS, _TERMS_AN_ITEM * len(counts))
    longest = int(lengths.max(initial=1))
    while longest > _NEIGHBOURS and lengths @ np.minimum(lengths, longest) > budget:
        longest //= 2
    by_popularity = postings.copy()
    by_popularity.data = tie_breaks(counts)[postings.indices]  # as within one category
    postings = postings * thinned(by_popularity, longest)
    blocks = [thinned(block, _NEIGHBOURS + 1) for _, block in product_blocks(vectors, postings)]
    return sparse.vstack(blocks, "csr")


def _unit_vectors(numbers: np.ndarray) -> np.ndarray:
    """Less their mean, and of unit length. An item that has none gets zeros."""
    is_described = ~np.isnan(numbers[:, 0])
    unit = np.zeros_like(numbers)
    if is_described.any():
        described = numbers[is_described]
        unit[is_described] = l2_normalize(described - described.mean(axis=0))
    return unit


def _dense_neighbours(unit: np.ndarray) -> sparse.csr_array:
    described = np.flatnonzero(unit.any(axis=1))
    shape = (len(unit), len(unit))
    if not len(described):
        return sparse.csr_array(shape, dtype=np.float32)
    unit = np.pad(unit[described], [(0, 0), (0, unit.shape[1] % 2)])  # the index codes pairs
    vectors = QuantizedVectors(np.ascontiguousarray(unit).view(np.uint8), 32)
    if len(unit) > EXACT_LIMIT:
        vectors.add_index(unit[:: len(unit) // _TUNING_QUERIES], cosine=False)
    tops, cosines = vectors.search(unit, _NEIGHBOURS + 1, Bags.of([[]] * len(unit)))
    rows, ranks = np.nonzero(cosines > 0)
    cells = (described[rows], described[tops[rows, ranks]])
    return sparse.csr_array((cosines[rows, ranks], cells), shape)

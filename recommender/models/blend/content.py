"""Finds each item's nearest others by what describes them, with no regard to who has had them.

Words and ids make one TF-IDF vector for each feature, and embeddings are taken as they are, less
their mean. The similarity of two items is the mean over the features of their cosines.
"""

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors, l2_normalize
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.models.sources import ItemMatrix
from recommender.models.sparse_rows import as_item_matrix, product_blocks, rows_of, thinned
from recommender.store.version_data import VersionData

_NEIGHBOURS = 64
# A common word links all of its items to one another. It leads only to as many of them, the most
# popular, as keep the product within these many terms.
_LEAST_TERMS = 4e8
_TERMS_AN_ITEM = 2000
_TUNING_QUERIES = 128


def content_features(data: VersionData) -> list[Feature]:
    """A lone number, such as a price, says too little of what an item is."""
    return [
        feature
        for feature in data.schema.item_features
        if feature.name != data.schema.item and (feature.slots or len(feature.statistics) > 1)
    ]


def content_neighbours(data: VersionData, counts: np.ndarray) -> ItemMatrix:
    features = content_features(data)
    items = data.encode_catalogue()

    similarities = []
    with_ids = [feature for feature in features if feature.slots]
    if with_ids:
        vectors = sparse.hstack([_tf_idf(items, feature) for feature in with_ids], "csr")
        similarities.append(_sparse_neighbours(vectors, counts))
    first_column = 0
    for feature in data.schema.item_features:
        width = len(feature.statistics)
        if width > 1:
            similarities.append(_dense_neighbours(items.numbers[:, first_column:][:, :width]))
        first_column += width

    mean = sum(similarities[1:], similarities[0]) / len(features)
    mean.data[rows_of(mean) == mean.indices] = 0
    return as_item_matrix(thinned(mean, _NEIGHBOURS))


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
    # Popularity settles ties, as among the items of one category.
    nudge = (1 + 1e-3 * np.log1p(counts) / np.log(2 + counts.max())).astype(np.float32) / 1.001
    postings = vectors.T.tocsr()
    lengths = np.diff(postings.indptr).astype(np.int64)
    budget = max(_LEAST_TERMS, _TERMS_AN_ITEM * len(counts))
    longest = int(lengths.max(initial=1))
    while longest > _NEIGHBOURS and lengths @ np.minimum(lengths, longest) > budget:
        longest //= 2
    by_popularity = postings.copy()
    by_popularity.data = nudge[postings.indices]
    postings = postings * thinned(by_popularity, longest)
    blocks = [thinned(block, _NEIGHBOURS + 1) for _, block in product_blocks(vectors, postings)]
    return sparse.vstack(blocks, "csr")


def _dense_neighbours(numbers: np.ndarray) -> sparse.csr_array:
    described = np.flatnonzero(~np.isnan(numbers[:, 0]))
    shape = (len(numbers), len(numbers))
    if not len(described):
        return sparse.csr_array(shape, dtype=np.float32)
    unit = l2_normalize(numbers[described] - numbers[described].mean(axis=0))
    unit = np.pad(unit, [(0, 0), (0, unit.shape[1] % 2)])  # the index codes pairs of columns
    vectors = QuantizedVectors(np.ascontiguousarray(unit).view(np.uint8), 32)
    if len(unit) > EXACT_LIMIT:
        vectors.add_index(unit[:: len(unit) // _TUNING_QUERIES], cosine=False)
    tops, cosines = vectors.search(unit, _NEIGHBOURS + 1, Bags.of([[]] * len(unit)))
    rows, ranks = np.nonzero(cosines > 0)
    cells = (described[rows], described[tops[rows, ranks]])
    return sparse.csr_array((cosines[rows, ranks], cells), shape)

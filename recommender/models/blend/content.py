"""Finds each item's nearest neighbours by its features, so it needs no interactions.

`descriptions.py` defines the similarity of two items.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.serve.topk import EXACT_LIMIT, QuantizedVectors
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.models.blend.descriptions import Describer
from recommender.models.sources import ItemMatrix, tie_breaks
from recommender.models.sparse_rows import as_item_matrix, product_blocks, rows_of, thinned
from recommender.store.version_data import VersionData

_NEIGHBOURS = 64
# A common word would link all of its items to one another. Its postings are cut to the most popular
# items, so that the sparse product takes about max(_LEAST_TERMS, _TERMS_AN_ITEM * items)
# multiply-adds at most.
_LEAST_TERMS = 4e8
_TERMS_AN_ITEM = 2000
_TUNING_QUERIES = 128


def content_features(data: VersionData) -> list[Feature]:
    """Return the item features that describe content. A single number, like a price, does not."""
    return [
        feature
        for feature in data.schema.item_features
        if feature.name != data.schema.item and (feature.slots or len(feature.statistics) > 1)
    ]


@dataclass(frozen=True)
class ContentIndex:
    """The catalogue's content vectors. A version stores them to find neighbours for new items."""

    describe: Describer
    postings: sparse.csr_array
    """[terms, items]: see `_capped_postings`."""
    vectors: list[np.ndarray]
    """For each embedding, [items, dim]. They are stored as float16."""

    def save(self, path: Path) -> None:
        postings = as_item_matrix(self.postings).tensors("postings")
        vectors = {f"vectors/{n}": each.astype(np.float16) for n, each in enumerate(self.vectors)}
        save_tensors(path, self.describe.tensors() | postings | vectors)

    @staticmethod
    def open(path: Path, schema: Schema, item_count: int) -> "ContentIndex":
        file = TensorFile(path)
        describe = Describer.from_tensors(schema, file)
        stored = ItemMatrix.from_tensors(file, "postings")
        shape = (len(stored.offsets) - 1, item_count)
        postings = sparse.csr_array((stored.weights, stored.targets, stored.offsets), shape)
        vectors = [file[f"vectors/{number}"] for number in range(len(describe.dense))]
        return ContentIndex(describe, postings, vectors)


def content_neighbours(
    data: VersionData, counts: np.ndarray, histories: Bags
) -> tuple[ItemMatrix, ContentIndex]:
    """Return each item's nearest items by content, and the index that found them.

    `counts` has each item's number of events. `histories` has the items of a sample of users.
    """
    items = data.encode_catalogue()
    describe = Describer.fit(data.schema, items, histories)
    terms, vectors = describe(items)
    index = ContentIndex(describe, _capped_postings(terms, counts), vectors)
    total = nearest_by_terms(terms, index.postings, _NEIGHBOURS)
    for embedding in vectors:
        total += _dense_neighbours(embedding)
    mean = total / describe.total_weight
    mean.data[rows_of(mean) == mean.indices] = 0
    return as_item_matrix(thinned(mean, _NEIGHBOURS)), index


def _capped_postings(terms: sparse.csr_array, counts: np.ndarray) -> sparse.csr_array:
    """Return an inverted index, [terms, items], in which a common term lists only popular items."""
    postings = terms.T.tocsr()
    lengths = np.diff(postings.indptr).astype(np.int64)
    budget = max(_LEAST_TERMS, _TERMS_AN_ITEM * len(counts))
    longest = int(lengths.max(initial=1))
    while longest > _NEIGHBOURS and lengths @ np.minimum(lengths, longest) > budget:
        longest //= 2
    by_popularity = postings.copy()
    # Ties are common, as within a category.
    by_popularity.data = tie_breaks(counts)[postings.indices]
    return postings * thinned(by_popularity, longest)


def nearest_by_terms(
    terms: sparse.csr_array, postings: sparse.csr_array, count: int
) -> sparse.csr_array:
    """Return the `count` + 1 largest products in each row of `terms` @ `postings`.

    The result is [rows of `terms`, items]. The extra product allows for the item itself.
    """
    blocks = [thinned(block, count + 1) for _, block in product_blocks(terms, postings)]
    return sparse.vstack(blocks, "csr")


def _dense_neighbours(unit: np.ndarray) -> sparse.csr_array:
    """Return each row's largest positive inner products with the rows of `unit`, [items, items].

    All rows of `unit` have the same norm, or are zero.
    """
    described = np.flatnonzero(unit.any(axis=1))
    shape = (len(unit), len(unit))
    if not len(described):
        return sparse.csr_array(shape, dtype=np.float32)
    unit = np.pad(unit[described], [(0, 0), (0, unit.shape[1] % 2)])  # the index needs an even dim
    vectors = QuantizedVectors(np.ascontiguousarray(unit).view(np.uint8), 32)
    if len(unit) > EXACT_LIMIT:
        vectors.add_index(unit[:: len(unit) // _TUNING_QUERIES], cosine=False)
    tops, cosines = vectors.search(unit, _NEIGHBOURS + 1, Bags.of([[]] * len(unit)))
    rows, ranks = np.nonzero(cosines > 0)
    cells = (described[rows], described[tops[rows, ranks]])
    return sparse.csr_array((cosines[rows, ranks], cells), shape)

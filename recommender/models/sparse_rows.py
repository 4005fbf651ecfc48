"""Prunes item-to-item weights into an `ItemMatrix`. Serving needs SciPy only for new items."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse

from embeddings.tensorfile import chunks
from recommender.models.sources import ItemMatrix

_PRODUCT_TERMS = 1 << 24  # multiply-adds per block of a sparse product


def thinned(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Return the matrix with only the `count` weights of largest magnitude in each row."""
    magnitudes, bounds = np.abs(matrix.data), matrix.indptr
    is_long = np.diff(bounds) > count
    is_kept = np.repeat(~is_long, np.diff(bounds))
    for start, stop in zip(
        bounds[:-1][is_long].tolist(), bounds[1:][is_long].tolist(), strict=True
    ):
        is_kept[start:stop][magnitudes[start:stop].argpartition(-count)[-count:]] = True
    kept = np.flatnonzero(is_kept)
    kept = kept[magnitudes[kept] > 0]
    # Either array in int64 would make SciPy widen both.
    offsets = kept.searchsorted(bounds).astype(np.int32)
    arrays = (matrix.data[kept], matrix.indices[kept].astype(np.int32), offsets)
    return sparse.csr_array(arrays, matrix.shape)


def thinned_dense(matrix: np.ndarray, count: int) -> sparse.csr_array:
    count = min(count, matrix.shape[1])
    columns = np.empty((len(matrix), count), np.int32)
    for rows in chunks(*matrix.shape):
        columns[rows] = np.argpartition(np.abs(matrix[rows]), -count, axis=1)[:, -count:]
    weights = np.take_along_axis(matrix, columns, 1)
    offsets = np.arange(len(matrix) + 1) * count
    return sparse.csr_array((weights.ravel(), columns.ravel(), offsets), matrix.shape)


def product_blocks(
    left: sparse.csr_array, right: sparse.csr_array
) -> Iterator[tuple[int, sparse.csr_array]]:
    """Yield left @ right in blocks of rows, as (index of the first row, block)."""
    terms = np.append(0, np.diff(right.indptr)[left.indices].cumsum(dtype=np.int64))[left.indptr]
    cuts = terms.searchsorted(np.arange(0, terms[-1], _PRODUCT_TERMS))
    bounds = np.unique([0, *cuts, left.shape[0]])
    for start, stop in pairwise(bounds):
        yield int(start), left[start:stop] @ right


def rows_of(matrix: sparse.csr_array) -> np.ndarray:
    """Return the row index of each stored weight."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def as_item_matrix(matrix: sparse.csr_array) -> ItemMatrix:
    offsets = matrix.indptr.astype(np.int64)
    return ItemMatrix(
        offsets, np.asarray(matrix.indices, np.int32), np.asarray(matrix.data, np.float32)
    )

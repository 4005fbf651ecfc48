"""Ridge regression from items to items, with no dense matrix beyond the most frequent ones.

With examples in rows, inputs X and targets Y, the weights are B = (X'X + l2 I)^-1 X'Y.

    sets        X = Y, a row for each user. No item may predict itself: EASE (arXiv 1905.03375).
    sequences   a row for each event. Y is its item, and X the items before it, the nearest
                weighing most, as in SLIST (arXiv 2103.16104).

The solve is blockwise. Among the head, up to `DENSE_ITEMS` frequent items, it is exact. There
the inputs are most correlated. For every other pair X'X is treated as diagonal, which is nearly
true for rare items, and the result is scaled to match the head's exact weights.
"""

import numpy as np
from scipy import linalg, sparse

from embeddings.bags import offsets_of
from embeddings.tensorfile import chunks
from recommender.models.linear.equations import NormalEquations
from recommender.models.sparse_rows import rows_of, thinned, thinned_dense

_LEAST_WEIGHT = 0.005  # weights below this share of their row's largest are dropped


def solve(equations: NormalEquations, l2: float, neighbours: int) -> sparse.csr_array:
    """Return B, [items, items], with at most `neighbours` weights in a row."""
    head = equations.head
    head_weights = _solve_head(equations, l2)
    item_count = len(equations.diagonal)
    place_in_head = np.full(item_count, -1, np.int32)
    place_in_head[head] = np.arange(len(head))
    penalised = (equations.diagonal + l2).astype(np.float32)

    both = equations.cross[head][:, head].tocoo()
    approximate = both.data / penalised[head][both.row]
    scales = _scales(both.row, approximate, head_weights[both.row, both.col], len(head))
    exact = _over_all_items(thinned_dense(head_weights, neighbours), head, place_in_head)

    blocks = []
    for items in chunks(item_count, neighbours):  # a million rows at once would take gigabytes
        others = equations.cross[items]
        rows = items.start + rows_of(others)
        is_exact = (place_in_head[rows] >= 0) & (place_in_head[others.indices] >= 0)
        others.data = others.data / penalised[rows] * scales[place_in_head[rows]] * ~is_exact
        weights = thinned(others + exact[items], neighbours) if others.nnz else exact[items]
        largest = abs(weights).max(axis=1).toarray()
        weights.data[np.abs(weights.data) < _LEAST_WEIGHT * largest[rows_of(weights)]] = 0
        weights.eliminate_zeros()
        blocks.append(weights)
    return sparse.vstack(blocks, "csr")


def _over_all_items(
    among_head: sparse.csr_array, head: np.ndarray, place_in_head: np.ndarray
) -> sparse.csr_array:
    """Expand a matrix over the head, [H, H], to [items, items]."""
    in_head = place_in_head >= 0
    rows = among_head[place_in_head[in_head]]
    lengths = np.zeros(len(in_head), np.int64)
    lengths[in_head] = np.diff(rows.indptr)
    shape = (len(in_head), len(in_head))
    arrays = (rows.data, head.astype(np.int32)[rows.indices], offsets_of(lengths).astype(np.int32))
    return sparse.csr_array(arrays, shape)


def _solve_head(equations: NormalEquations, l2: float) -> np.ndarray:
    gram = equations.head_gram.copy()
    # A penalty below 0.1% of the diagonal would be lost to rounding in float32.
    gram[np.diag_indices_from(gram)] += np.maximum(l2, 1e-3 * gram.diagonal())
    inverse: np.ndarray = linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
    if equations.head_cross is not None:
        return np.asarray(inverse @ equations.head_cross)
    inverse /= -inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    return inverse


def _scales(
    head_rows: np.ndarray, approximate: np.ndarray, exact: np.ndarray, head_size: int
) -> np.ndarray:
    """Return float32 [H + 1]: each row's least-squares factor from approximate to exact weights.

    The last factor is for all rows outside the head. It is fitted on the rarest quarter of the
    head, which they resemble most.
    """
    products = np.bincount(head_rows, approximate * exact, head_size)
    squares = np.bincount(head_rows, approximate**2, head_size)
    rarest = slice(head_size * 3 // 4, None)
    for_tail = (products[rarest].sum() + 1e-12) / (squares[rarest].sum() + 1e-12)
    by_row = (products + 1e-12 * for_tail) / (squares + 1e-12)
    return np.append(by_row, for_tail).clip(0.01, 1).astype(np.float32)

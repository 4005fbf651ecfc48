"""Ridge regression from items to items, with no dense matrix beyond the most frequent ones.

With examples in rows, inputs X and targets Y, the weights are B = (X'X + l2 I)^-1 X'Y.

    sets        X = Y, a row for each user. No item may predict itself: EASE (arXiv 1905.03375).
    sequences   a row for each event. Y is its item, and X the items before it, the nearest
                weighing most, as in SLIST (arXiv 2103.16104).

The solve is blockwise. Among the head, the `DENSE_ITEMS` most frequent items, it is exact. There
the inputs overlap most, and must share the credit for a target. For every other pair X'X is taken
to be diagonal, which is nearly so for rare items, and the result is scaled to match the head's.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from embeddings.bags import Bags, offsets_of
from recommender.models.sparse_rows import product_blocks, rows_of, thinned, thinned_dense

DENSE_ITEMS = 4096
_LONGEST_SET = 1000  # of a user's latest items; the work is the square of it
_DENSE_USERS = 4096
_DENSE_ADVANTAGE = 1000  # terms of a dense product that take as long as one of a sparse one
_LAGS = 16
_LAG_POWER = 0.8
_LEAST_WEIGHT = 0.005  # of a row's largest


@dataclass(frozen=True)
class NormalEquations:
    """The sums that a solve needs. They do not depend on `l2`."""

    head: np.ndarray
    """[H]: positions, by falling count."""
    head_gram: np.ndarray
    """[H, H]: X'X."""
    head_cross: np.ndarray | None
    """[H, H]: X'Y. None for sets, where it is the same."""
    diagonal: np.ndarray
    """[items]: that of X'X."""
    cross: sparse.csr_array
    """[items, items]: the largest of each row of X'Y. It may be empty if the head is all."""


def set_equations(
    users: Iterable[Bags], counts: np.ndarray, activity_power: float, neighbours: int
) -> NormalEquations:
    """A user's row is weighed by their number of items to the power of -`activity_power`."""
    blocks = []
    for bags in users:
        bags = bags.last(_LONGEST_SET)
        shape = (len(bags), len(counts))
        block = sparse.csr_array((bags.weights_or_ones, (bags.owners, bags.ids)), shape)
        block.data = np.log2(1 + block.data)  # repeats have been added up
        blocks.append(block)
    inputs = sparse.vstack(blocks, "csr", np.float32)
    lengths = np.diff(inputs.indptr)
    row_weights = np.repeat(np.maximum(lengths, 1.0) ** -activity_power, lengths)
    inputs.data *= np.sqrt(row_weights / row_weights.mean())

    head = _head(counts)
    diagonal = np.bincount(inputs.indices, inputs.data**2, len(counts))
    has_tail = np.count_nonzero(diagonal) > np.count_nonzero(diagonal[head])
    sparse_work = _DENSE_ADVANTAGE * np.square(lengths, dtype=np.float64).sum()
    if not has_tail and len(lengths) * len(head) ** 2 < sparse_work:
        no_cross = sparse.csr_array((len(counts), len(counts)), dtype=np.float32)
        return NormalEquations(head, _dense_gram(inputs[:, head]), None, diagonal, no_cross)
    head_gram, cross = _cross_products(inputs.T.tocsr(), inputs, head, neighbours + 1)
    cross.data[rows_of(cross) == cross.indices] = 0
    return NormalEquations(head, head_gram, None, diagonal, cross)


def sequence_equations(
    users: Iterable[Bags], counts: np.ndarray, neighbours: int
) -> NormalEquations:
    head = _head(counts)
    head_gram = np.zeros((len(head), len(head)), np.float32)
    head_cross = np.zeros_like(head_gram)
    diagonal = np.zeros(len(counts))
    cross = sparse.csr_array((len(counts), len(counts)), dtype=np.float32)
    for bags in users:
        inputs, targets = _lagged(bags, len(counts))
        by_item = inputs.T.tocsr()
        head_gram += (by_item[head] @ inputs[:, head]).toarray()
        diagonal += np.bincount(inputs.indices, inputs.data**2, len(counts))
        block = by_item @ targets
        head_cross += block[head][:, head].toarray()
        # Thinned with room to spare, as a weak link of one block may grow in the next.
        cross = thinned(cross + block, 4 * neighbours)
    return NormalEquations(head, head_gram, head_cross, diagonal, thinned(cross, neighbours))


def _head(counts: np.ndarray) -> np.ndarray:
    return np.argsort(-counts, kind="stable")[: min(DENSE_ITEMS, np.count_nonzero(counts))]


def _dense_gram(inputs: sparse.csr_array) -> np.ndarray:
    gram = np.zeros((inputs.shape[1], inputs.shape[1]), np.float32)
    for start in range(0, inputs.shape[0], _DENSE_USERS):
        block = inputs[start : start + _DENSE_USERS].toarray()
        gram += block.T @ block
    return gram


def _cross_products(
    by_item: sparse.csr_array, targets: sparse.csr_array, head: np.ndarray, neighbours: int
) -> tuple[np.ndarray, sparse.csr_array]:
    """X'Y, whole among the head and thinned for all."""
    among_head = np.zeros((len(head), len(head)), np.float32)
    blocks = []
    for start, block in product_blocks(by_item, targets):
        in_block = np.flatnonzero((head >= start) & (head < start + block.shape[0]))
        among_head[in_block] = block[head[in_block] - start][:, head].toarray()
        blocks.append(thinned(block, neighbours))
    return among_head, sparse.vstack(blocks, "csr")


def _lagged(bags: Bags, item_count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """X and Y, each [events, items]."""
    assert bags.offsets is not None
    events = np.arange(len(bags.ids))
    lag_counts = np.minimum(events - bags.offsets[bags.owners], _LAGS)
    earlier = Bags.ranges(events - lag_counts, lag_counts)
    lags = earlier.owners - earlier.ids
    strengths = bags.weights_or_ones
    weights = (np.arange(1.0, _LAGS + 1) ** -_LAG_POWER).astype(np.float32)[lags - 1]
    shape = (len(events), item_count)
    columns = bags.ids[earlier.ids]
    inputs = sparse.csr_array((weights * strengths[earlier.ids], columns, earlier.offsets), shape)
    inputs.sum_duplicates()
    return inputs, sparse.csr_array((strengths, bags.ids, np.arange(len(events) + 1)), shape)


def solve(equations: NormalEquations, l2: float, neighbours: int) -> sparse.csr_array:
    """B, [items, items], with at most `neighbours` weights in a row."""
    head = equations.head
    head_weights = _solve_head(equations, l2)
    item_count = len(equations.diagonal)
    place_in_head = np.full(item_count, -1, np.int32)
    place_in_head[head] = np.arange(len(head))

    others = equations.cross.copy()
    rows = rows_of(others)
    others.data /= (equations.diagonal + l2).astype(np.float32)[rows]
    in_head = (place_in_head[rows] >= 0) & (place_in_head[others.indices] >= 0)
    head_rows = place_in_head[rows[in_head]]
    exact = head_weights[head_rows, place_in_head[others.indices[in_head]]]
    scales = _scales(head_rows, others.data[in_head], exact, len(head))
    others.data *= scales[place_in_head[rows]] * ~in_head

    weights = _over_all_items(thinned_dense(head_weights, neighbours), head, place_in_head)
    if others.nnz:
        weights = thinned(others + weights, neighbours)
    has_weights = np.diff(weights.indptr) > 0
    largest = np.zeros(item_count, np.float32)
    largest[has_weights] = np.maximum.reduceat(
        np.abs(weights.data), weights.indptr[:-1][has_weights]
    )
    weights.data[np.abs(weights.data) < _LEAST_WEIGHT * largest[rows_of(weights)]] = 0
    weights.eliminate_zeros()
    return weights


def _over_all_items(
    among_head: sparse.csr_array, head: np.ndarray, place_in_head: np.ndarray
) -> sparse.csr_array:
    """From [H, H] to [items, items]."""
    in_head = place_in_head >= 0
    rows = among_head[place_in_head[in_head]]
    lengths = np.zeros(len(in_head), np.int64)
    lengths[in_head] = np.diff(rows.indptr)
    shape = (len(in_head), len(in_head))
    return sparse.csr_array((rows.data, head[rows.indices], offsets_of(lengths)), shape)


def _solve_head(equations: NormalEquations, l2: float) -> np.ndarray:
    gram = equations.head_gram.copy()
    # A ridge this small beside the counts would be lost to rounding in float32.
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
    """float32 [H + 1]: by least squares, what takes each row's approximate weights to the exact.

    The last is for the rows outside the head. They are most like its rarest quarter.
    """
    products = np.bincount(head_rows, approximate * exact, head_size)
    squares = np.bincount(head_rows, approximate**2, head_size)
    rarest = slice(head_size * 3 // 4, None)
    for_tail = (products[rarest].sum() + 1e-12) / (squares[rarest].sum() + 1e-12)
    by_row = (products + 1e-12 * for_tail) / (squares + 1e-12)
    return np.append(by_row, for_tail).clip(0.01, 1).astype(np.float32)

"""Many users' lists at once: their sparse histories times dense blocks of the weights."""

import numpy as np
from scipy import sparse

from embeddings.bags import Bags
from embeddings.serve.selection import TopK, no_top_k, top_k
from recommender.models.sources import ItemMatrix

_BLOCK_VALUES = 1 << 20  # so that a block of weights stays in the CPU's cache


def top_products(
    histories: Bags,
    damps_repeats: bool,
    matrix: ItemMatrix,
    k: int,
    excluded: Bags,
    allowed: np.ndarray | None,
) -> TopK:
    """The top k of [users, items] @ [items, items], with the scores that `LinearSource` gives."""
    item_count = len(matrix.offsets) - 1
    cells = (histories.owners, histories.ids)
    shape = (len(histories), item_count)
    queries = sparse.csr_array((histories.weights_or_ones, cells), shape, np.float32)
    if damps_repeats:  # they have been added up
        queries.data = np.log2(1 + queries.data)
    arrays = (matrix.weights, matrix.targets, matrix.offsets)
    by_target = sparse.csr_array(arrays, (item_count, item_count)).tocsc()

    positions = np.arange(item_count) if allowed is None else allowed
    width = _BLOCK_VALUES // item_count
    scores = np.empty((len(histories), len(positions)), np.float32)
    for start in range(0, len(positions), width):
        block = by_target[:, positions[start : start + width]].toarray(order="C")
        scores[:, start : start + width] = queries @ block
    return top_k(scores, positions, k, excluded) if len(positions) else no_top_k(len(histories), k)

"""Prunes and quantizes an item-to-item matrix. Quantizing cuts 8 bytes per weight to 3 or 5."""

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import narrowed
from recommender.models.sources import ItemMatrix

_LARGEST_CODE = 127


def saliencies(matrix: ItemMatrix, counts: np.ndarray, least_an_item: int) -> np.ndarray:
    """Return the squared error that dropping each weight w would add: w^2 x its item's events.

    Each item's `least_an_item` highest positive weights get infinity, so that a rare item still has
    neighbours.
    """
    rows = Bags(matrix.targets, matrix.offsets)
    owners, squares = rows.owners, np.square(matrix.weights)
    # The bits of positive floats sort as they do.
    rising = np.argsort(owners << 32 | matrix.weights.clip(0).view(np.int32))
    values = squares * counts[owners].astype(np.float32)
    highest = rising[rows.steps_back < least_an_item]
    values[highest[matrix.weights[highest] > 0]] = np.inf
    return np.asarray(values)


def pruned(matrix: ItemMatrix, saliency: np.ndarray, share: float) -> ItemMatrix:
    """Keep the most salient `share` of the weights, and all those of infinite saliency."""
    dropped = min(int((1 - share) * len(saliency)), len(saliency) - 1)
    if dropped <= 0:
        return matrix
    least = np.partition(saliency, dropped)[dropped]
    rows = Bags(matrix.targets, matrix.offsets, matrix.weights).where(saliency >= least)
    assert rows.offsets is not None and rows.weights is not None
    return ItemMatrix(rows.offsets, rows.ids, rows.weights)


def quantized(matrix: ItemMatrix) -> ItemMatrix:
    """Return int8 weights with a scale for each row, and positions of as few bytes as they need."""
    rows = Bags(matrix.targets, matrix.offsets)
    largest = np.maximum.reduceat(np.append(abs(matrix.weights), 0), matrix.offsets[:-1])
    scales = (largest / _LARGEST_CODE).astype(np.float32)
    codes = np.rint(matrix.weights / scales.repeat(rows.lengths)).astype(np.int8)
    return ItemMatrix(matrix.offsets, narrowed(matrix.targets), codes, scales)

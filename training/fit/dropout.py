"""Dropout of ids and of values. It follows from the seed and a row's place, never from a rank."""

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.keys import mix

# An id is replaced by the fallback row with a chance of _ALWAYS + _RARE / its count. So the
# fallback row learns from the ids that are most like those it will stand for.
_ALWAYS, _RARE = 0.005, 0.9


def uniform(values: np.ndarray, salt: int) -> np.ndarray:
    """A number in [0, 1) for each 64-bit value."""
    return (mix(values, salt) >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


def drop_ids(bags: Bags, counts: np.ndarray, names: np.ndarray, salt: int) -> Bags:
    """`counts` has an entry an id, and `names` tells the bags apart."""
    if bags.offsets is not None:
        names = mix(names).view(np.int64)[bags.owners] + bags.ids
    chance = _ALWAYS + _RARE / np.maximum(counts, 1, dtype=np.float32)
    return bags.with_ids(np.where(uniform(names, salt) < chance, 0, bags.ids))


def dropout_mask(
    entropy: list[int], first: int, rows: int, width: int, rate: float
) -> torch.Tensor:
    """[rows, width], for the rows from `first` on. Kept values are scaled up."""
    words, limit = -(-width // 8), max(1, round(rate * 256))
    draws = np.random.PCG64(entropy).advance(first * words).random_raw(rows * words)
    kept = draws.view(np.uint8).reshape(rows, words * 8)[:, :width] >= limit
    return torch.from_numpy(kept * np.float32(256 / (256 - limit)))

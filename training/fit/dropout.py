"""Dropout of ids and activations. Masks depend on the seed and the row, never on the rank."""

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.keys import mix

# An id is replaced by the fallback row with probability _ALWAYS + rare / count. So the fallback row
# learns mostly from rare ids, which resemble the unknown ids that it will stand for.
_ALWAYS = 0.005
_MASKS = 1024
_RING = 262_147  # a prime, so that rows of any width can start at every offset
_EPOCH_STRIDE = 100_003


def drop_ids(bags: Bags, counts: np.ndarray, names: np.ndarray, salt: int, rare: float) -> Bags:
    """Return the bags with random ids replaced by the fallback row, 0.

    `counts` has each id's training count. `names` has a distinct number per bag, which seeds that
    bag's random draws.
    """
    if bags.offsets is not None:
        names = mix(names).view(np.int64)[bags.owners] + bags.ids
    chance = _ALWAYS + rare / np.maximum(counts, 1, dtype=np.float32)
    return bags.with_ids(np.where(_uniform(names, salt) < chance, 0, bags.ids))


def _uniform(values: np.ndarray, salt: int) -> np.ndarray:
    """Return a number in [0, 1) for each 64-bit value, from the top 24 bits of its hash."""
    return (mix(values, salt) >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


def _factors(seed: list[int], rows: int, width: int, rate: float) -> torch.Tensor:
    """Return an inverted-dropout mask, [rows, width], using one random byte per value."""
    words_a_row = (width + 7) // 8
    least_kept_byte = max(1, round(rate * 256))
    words = np.random.PCG64(seed).random_raw(rows * words_a_row)
    is_kept = words.view(np.uint8).reshape(rows, words_a_row * 8)[:, :width] >= least_kept_byte
    return torch.from_numpy(is_kept * np.float32(256 / (256 - least_kept_byte)))


class RowDropout:
    """Dropout for rows that are identified by their index in the epoch.

    The masks are consecutive slices of one circular buffer of random factors, and each epoch starts
    at a different offset. So a mask is a view, and costs nothing to generate. The rows are
    shuffled, so the repetition does not form a pattern.
    """

    def __init__(self, seed: int, rate: float, device: torch.device) -> None:
        self._ring = _factors([seed], 1, _RING, rate)[0].to(device)

    def __call__(self, values: torch.Tensor, first_place: int, epoch: int) -> torch.Tensor:
        """Apply dropout to `values`, [rows, width], whose first row has index `first_place`."""
        start = (epoch * _EPOCH_STRIDE + first_place * values.shape[1]) % _RING
        stop = start + values.numel()
        if len(self._ring) < stop:
            self._ring = self._ring[:_RING].repeat(1 + stop // _RING)
        return values * self._ring[start:stop].view(values.shape)


class TokenDropout:
    """Dropout for sequence tokens, which have no index in the epoch that all workers agree on.

    Each step draws 1,024 masks. At each call, a token picks one by hashing its entry in `names`.
    """

    def __init__(
        self, seed: list[int], names: np.ndarray, width: int, rate: float, device: torch.device
    ) -> None:
        self._masks = _factors(seed, _MASKS, width, rate).to(device)
        self._names = names
        self._calls = 0

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        self._calls += 1
        picks = np.zeros(len(values), np.int64)  # any rows past the tokens are padding
        picks[: len(self._names)] = mix(self._names, self._calls) % np.uint64(_MASKS)
        return values * self._masks.index_select(0, torch.from_numpy(picks).to(values.device))

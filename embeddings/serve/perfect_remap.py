"""Looks keys up in the perfect hashes of a file. `perfect_hash.py` describes the format."""

from collections.abc import Mapping, Sequence

import numpy as np

from embeddings.compiled import array, compiled, prefetch
from embeddings.compress.perfect_hash import (
    HALF,
    PILOT_MULTIPLIER,
    ROW_BITS,
    SLOT_MULTIPLIER,
    MapShape,
    starts_of,
    tensors_of,
)

_ONE = np.uint64(1)


class PerfectRemap:
    """Maps the keys of several tables to their rows in one call."""

    def __init__(self, file: Mapping[str, np.ndarray], maps: Sequence[MapShape]) -> None:
        tensors = tensors_of(file)
        self._tensors = list(tensors.values())
        self._starts = np.stack([starts_of(field, maps) for field in tensors], 1).astype(np.uint64)

    def rows(self, keys: np.ndarray, table_offsets: np.ndarray) -> np.ndarray:
        """Return each key's row, or 0. `table_offsets` [tables + 1] splits `keys`."""
        rows = np.empty(len(keys), np.uint64)
        _find_rows(keys.view(np.uint64), table_offsets, self._starts, *self._tensors, rows)
        return rows.view(np.int64)


@compiled(
    (
        *(array(np.uint64), array(np.int64), array(np.uint64, 2)),
        *(array(np.uint64), array(np.uint16), array(np.uint32), array(np.uint32), array(np.uint16)),
        array(np.uint64, writable=True),
    )
)
def _find_rows(
    all_keys: np.ndarray,
    table_offsets: np.ndarray,
    starts: np.ndarray,
    multipliers: np.ndarray,
    all_pilots: np.ndarray,
    all_spares: np.ndarray,
    all_fingerprints: np.ndarray,
    all_tags: np.ndarray,
    all_rows: np.ndarray,
) -> None:
    """Write each key's row, or 0 for an unknown key, to `all_rows`.

    Each inner loop prefetches what the next one reads, so that the cache misses overlap.
    """
    for table in range(len(multipliers)):
        keys = all_keys[table_offsets[table] : table_offsets[table + 1]]
        rows = all_rows[table_offsets[table] : table_offsets[table + 1]]
        first, last = starts[table], starts[table + 1]
        pilots, spares = all_pilots[first[1] : last[1]], all_spares[first[2] : last[2]]
        fingerprints, tags = all_fingerprints[first[3] : last[3]], all_tags[first[4] : last[4]]
        count = np.uint64(len(fingerprints) + len(tags) - 1)
        if not count:
            rows[:] = 0
            continue

        buckets, slots = np.uint64(len(pilots)), count + np.uint64(len(spares))
        for at in range(len(keys)):
            rows[at] = (keys[at] * multipliers[table] >> HALF) * buckets >> HALF
            prefetch(pilots, rows[at])
        for at in range(len(keys)):
            mixed = keys[at] * multipliers[table] ^ pilots[rows[at]] * PILOT_MULTIPLIER
            slot = (mixed * SLOT_MULTIPLIER >> HALF) * slots >> HALF
            if slot >= count:  # 1 key in 100. The min keeps a damaged file's rows in bounds.
                slot = min(np.uint64(spares[slot - count]), count - _ONE)
            rows[at] = slot + _ONE
            if len(tags):
                prefetch(tags, rows[at])
            else:
                prefetch(fingerprints, rows[at])
        if len(tags):
            for at in range(len(keys)):
                tag = tags[rows[at]]
                rows[at] = np.uint8(tag) * (tag >> ROW_BITS == np.uint8(keys[at]))
        else:
            for at in range(len(keys)):
                rows[at] *= np.uint64(fingerprints[rows[at]] == np.uint32(keys[at]))

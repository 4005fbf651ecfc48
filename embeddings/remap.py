"""FBGEMM's pruned hashmap, which takes id keys to the rows that were kept.

The operators are called directly: the int-nbit module's own remapping takes only int32 keys.
"""

from collections.abc import Sequence

import numpy as np
import torch

from embeddings.bags import offsets_of
from embeddings.keys import MISSING_KEY
from embeddings.ops import fbgemm

SLOT_BYTES = 16
_LOAD = 0.8


def capacity(keys: int) -> int:
    """Slots for `keys` keys. One is always free: a miss in a full map never returns, and a
    map without slots hands keys back as if they were rows."""
    return int(keys / _LOAD) + 1


def clear(slots: np.ndarray) -> None:
    slots[...] = MISSING_KEY


def insert(slots: np.ndarray, keys: np.ndarray, first_row: int) -> None:
    """Map `keys` to consecutive rows. `slots` is int64 [capacity, 2]; row 0 is the fallback."""
    fbgemm.pruned_hashmap_insert(
        torch.from_numpy(np.ascontiguousarray(keys)),
        # Rows are stored less one, so that adding one turns a miss (-1) into the fallback row.
        torch.arange(first_row - 1, first_row - 1 + len(keys)),
        torch.tensor([0, len(keys)]),
        torch.from_numpy(slots),
        torch.tensor([0, len(slots)]),
    )


class Remap:
    """The maps of several tables, laid end to end."""

    def __init__(self, slots: np.ndarray, capacities: Sequence[int]) -> None:
        self._slots = torch.from_numpy(slots)
        self._starts = torch.from_numpy(offsets_of(np.array(capacities, np.int64)))

    def rows(self, keys: np.ndarray, table_offsets: np.ndarray) -> np.ndarray:
        """The row of each key, 0 when absent. `table_offsets` cuts `keys` by table."""
        found: torch.Tensor = fbgemm.pruned_hashmap_lookup.default(
            torch.from_numpy(keys), torch.from_numpy(table_offsets), self._slots, self._starts
        )
        rows = found.numpy()
        rows += 1
        return rows

"""FBGEMM's pruned hashmap, which maps id keys to the rows that were kept.

It is an open-addressing hash table with linear probing: int64 [capacity, 2], a key and a row in
each slot. (These slots have nothing to do with `Slot`, the sparse feature.)

The operators are called directly: the int-nbit module's own remapping takes only int32 keys.
"""

from collections.abc import Sequence

import numpy as np
import torch

from embeddings.bags import offsets_of
from embeddings.keys import MISSING_KEY
from embeddings.ops import fbgemm

_SLOT_BYTES = 16
_LOAD_FACTOR = 0.8
_SLOTS_PER_MEGABYTE = (1 << 20) // _SLOT_BYTES
_SEARCHED_SLOTS = 4096  # at this load factor, runs of occupied slots are far shorter


def capacity(keys: int) -> int:
    """Return the number of slots in a map of `keys` keys.

    At least one slot is always free. In a full map, the lookup of an absent key never returns. A
    map without slots returns the keys themselves as row numbers.
    """
    return int(keys / _LOAD_FACTOR) + 1


def size(keys: int) -> int:
    """Return the size in bytes of a map of `keys` keys."""
    return capacity(keys) * _SLOT_BYTES


def clear(slots: np.ndarray) -> None:
    slots[...] = MISSING_KEY


def insert(slots: np.ndarray, keys: np.ndarray, first_row: int) -> None:
    """Map `keys` to consecutive rows. `slots` is int64 [capacity, 2]; row 0 is the fallback."""
    fbgemm.pruned_hashmap_insert(
        torch.from_numpy(np.ascontiguousarray(keys)),
        # Store row - 1, so that adding 1 after a lookup turns a miss (-1) into fallback row 0.
        torch.arange(first_row - 1, first_row - 1 + len(keys)),
        torch.tensor([0, len(keys)]),
        torch.from_numpy(slots),
        torch.tensor([0, len(slots)]),
    )


def pin_free_slots(slots: np.ndarray, capacities: Sequence[int]) -> None:
    """Make sure that every probe ends, even if the file behind `slots` is overwritten.

    A probe continues until it meets a free slot, and holds the GIL meanwhile. `slots` is mapped
    copy-on-write, so writing to a free slot gives this process its own copy of that page. One page
    per megabyte is enough, and the other pages stay shared.
    """
    for table_slots in np.split(slots, np.cumsum(capacities))[:-1]:
        for start in range(0, len(table_slots), _SLOTS_PER_MEGABYTE):
            keys = table_slots[start : start + _SEARCHED_SLOTS, 0]
            first_free = np.flatnonzero(keys == MISSING_KEY)[:1]
            keys[first_free] = MISSING_KEY  # the same value: the write is what copies the page
        if not (table_slots[:_SEARCHED_SLOTS, 0] == MISSING_KEY).any():
            raise ValueError("an id map has no free slot")


class HashmapRemap:
    """Looks keys up in the hash maps of several tables, which are concatenated in `slots`."""

    def __init__(self, slots: np.ndarray, capacities: Sequence[int]) -> None:
        self._slots = torch.from_numpy(slots)
        self._starts = torch.from_numpy(offsets_of(np.array(capacities, np.int64)))

    def rows(self, keys: np.ndarray, table_offsets: np.ndarray) -> np.ndarray:
        """Return each key's row, or 0 if absent. `table_offsets` [tables + 1] splits `keys`."""
        stored_rows: torch.Tensor = fbgemm.pruned_hashmap_lookup.default(
            torch.from_numpy(keys), torch.from_numpy(table_offsets), self._slots, self._starts
        )
        rows = stored_rows.numpy()
        rows += 1  # see `insert`
        return rows

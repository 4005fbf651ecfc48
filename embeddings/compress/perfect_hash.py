"""A minimal perfect hash, which takes a table's n keys to its rows 1 to n in 4.5 bytes a key.

It is PTHash (arXiv 2104.10402), with a fingerprint for each row:

    hash    = key * the table's multiplier
    bucket  = the hash's high bits, scaled to n / 4 buckets
    slot    = the hash mixed with its bucket's 16-bit pilot, scaled to 1.01 n slots
    row - 1 = the slot, or for the few slots from n on, `spares[slot - n]`

The pilots are chosen so that no two keys share a slot. Any other key also arrives at some row. It
is taken for that row's key only if their low 32 bits agree, which has a chance of 1 in 4.3 billion.

The arithmetic is a stored format: change none of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embeddings.bags import offsets_of
from embeddings.tensorfile import Shapes

_KEYS_A_BUCKET = 4
_KEYS_A_SPARE = 100  # without spare slots, the last buckets would find no pilot
_LEAST_SPARES = 4
_PILOT_MULTIPLIER = np.uint64(0x517CC1B727220A95)
_SLOT_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_MANY_KEYS = 4096


@dataclass(frozen=True)
class PerfectHash:
    """One table's arrays. In a file, those of all tables lie end to end."""

    multipliers: np.ndarray  # uint64 [1], odd
    pilots: np.ndarray  # uint16 [buckets]
    spares: np.ndarray  # uint32 [slots - n]
    fingerprints: np.ndarray  # uint32 [n + 1], by row

    @property
    def key_count(self) -> int:
        return len(self.fingerprints) - 1

    @property
    def slot_count(self) -> int:
        return self.key_count + len(self.spares)

    def rows_of_members(self, keys: np.ndarray) -> np.ndarray:
        """int64 [keys], for keys that it was built from."""
        hashes = keys.view(np.uint64) * self.multipliers
        pilots = self.pilots[scaled(hashes, np.uint64(len(self.pilots)))]
        slots = slots_of(hashes, pilots, np.uint64(self.slot_count))
        is_spare = slots >= self.key_count
        slots[is_spare] = self.spares[slots[is_spare] - self.key_count]
        return slots + 1


def _arrays(keys: int) -> dict[str, tuple[type[np.generic], int]]:
    """By field of `PerfectHash`: its type and length."""
    return {
        "multipliers": (np.uint64, 1),
        "pilots": (np.uint16, keys // _KEYS_A_BUCKET + 1),
        "spares": (np.uint32, keys // _KEYS_A_SPARE + _LEAST_SPARES),
        "fingerprints": (np.uint32, keys + 1),
    }


def size(keys: int) -> int:
    """In bytes."""
    return sum(np.dtype(dtype).itemsize * length for dtype, length in _arrays(keys).values())


def shapes(key_counts: Sequence[int]) -> Shapes:
    """The tensors of a file whose tables have so many keys."""
    return {
        f"perfect/{field}": (dtype, (int(_starts(field, key_counts)[-1]),))
        for field, (dtype, _) in _arrays(0).items()
    }


def is_in(file: Mapping[str, np.ndarray]) -> bool:
    return "perfect/pilots" in file


def by_table(file: Mapping[str, np.ndarray], key_counts: Sequence[int]) -> list[PerfectHash]:
    """Views of the file's tensors."""
    fields = [
        np.split(file[f"perfect/{field}"], _starts(field, key_counts)[1:])[:-1]
        for field in _arrays(0)
    ]
    return [PerfectHash(*arrays) for arrays in zip(*fields, strict=True)]


def _starts(field: str, key_counts: Sequence[int]) -> np.ndarray:
    return offsets_of(np.array([_arrays(keys)[field][1] for keys in key_counts], np.int64))


def scaled(hashes: np.ndarray, count: np.ndarray | np.uint64) -> np.ndarray:
    """From uint64 to int64 below `count`, keeping their order. A division would be slower."""
    values: np.ndarray = hashes >> _HALF
    values *= count
    values >>= _HALF
    return values.view(np.int64)


def slots_of(hashes: np.ndarray, pilots: np.ndarray, count: np.ndarray | np.uint64) -> np.ndarray:
    """int64 below `count`, in the shape to which the arguments broadcast."""
    mixed = hashes ^ (pilots * _PILOT_MULTIPLIER)
    mixed *= _SLOT_MULTIPLIER
    return scaled(mixed, count)


def fingerprints_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.uint32)


class PerfectRemap:
    """Looks keys up in the perfect hashes of several tables at once, with no branch for a key."""

    def __init__(self, file: Mapping[str, np.ndarray], key_counts: Sequence[int]) -> None:
        self._pilots = file["perfect/pilots"]
        self._spares = file["perfect/spares"]
        self._fingerprints = file["perfect/fingerprints"]
        bucket_starts = _starts("pilots", key_counts)
        spare_starts = _starts("spares", key_counts)
        counts = np.array(key_counts, np.int64)
        self._spare_shifts = spare_starts[:-1] - counts
        self._constants = np.stack(  # [6, tables]
            [
                file["perfect/multipliers"].view(np.int64),
                np.diff(bucket_starts),
                counts + np.diff(spare_starts),
                bucket_starts[:-1],
                counts,
                _starts("fingerprints", key_counts)[:-1],
            ]
        )

    def rows(self, keys: np.ndarray, table_offsets: np.ndarray) -> np.ndarray:
        """The row of each key, 0 when absent. `table_offsets` [tables + 1] splits `keys`."""
        lengths = table_offsets[1:] - table_offsets[:-1]
        if len(keys) >= _MANY_KEYS and (lengths == lengths[0]).all():
            keys = keys.reshape(len(lengths), -1)
            constants = self._constants[:, :, None]  # broadcast, which spares a copy for each key
        else:
            constants = self._constants.repeat(lengths, axis=1)
        multipliers, bucket_counts, slot_counts = constants[:3].view(np.uint64)
        bucket_starts, key_counts, row_starts = constants[3:]

        hashes = keys.view(np.uint64) * multipliers
        buckets = scaled(hashes, bucket_counts)
        buckets += bucket_starts
        slots = slots_of(hashes, self._pilots.take(buckets), slot_counts)
        spare = np.flatnonzero(slots >= key_counts)
        if len(spare):
            shifts = self._spare_shifts[table_offsets.searchsorted(spare, "right") - 1]
            slots.put(spare, self._spares[slots.take(spare) + shifts])

        rows = slots + 1
        # A table without keys has no row 1, and whatever is read in its place counts for nothing.
        is_member = self._fingerprints.take(rows + row_starts, mode="clip") == fingerprints_of(keys)
        is_member &= rows <= key_counts
        rows *= is_member
        return rows.ravel()

"""A minimal perfect hash, which maps a table's n keys to its rows 1 to n in 4.5 bytes per key.

It is PTHash (arXiv 2104.10402), with a fingerprint for each row:

    hash    = key * the table's multiplier
    bucket  = the hash's high bits, scaled to n / 4 buckets
    slot    = the hash mixed with its bucket's 16-bit pilot, scaled to 1.01 n slots
    row - 1 = the slot, or for the few slots from n on, `spares[slot - n]`

The pilots are chosen so that no two keys share a slot. An unknown key also maps to some row. It is
mistaken for that row's key only if their low 32 bits agree, which has a chance of 1 in 4.3 billion.

In a table whose keys share 255 rows, a slot has a 16-bit tag in place of the fingerprint: the key's
low 8 bits, and then its row. That takes 2.5 bytes per key, and 1 in 256 unknown keys gets a row.

The arithmetic is a stored format: change none of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embeddings.bags import offsets_of
from embeddings.tensorfile import Shapes

_KEYS_A_BUCKET = 4
_KEYS_A_SPARE = 100  # without spare slots, the last buckets would find no pilot
_LEAST_SPARES = 4
PILOT_MULTIPLIER = np.uint64(0x517CC1B727220A95)
SLOT_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
HALF = np.uint64(32)
ROW_BITS = 8
SHARED_ROWS = 1 << ROW_BITS  # includes row 0, which a miss reads


class MapShape(NamedTuple):
    """The parameters that determine the size of one table's map."""

    keys: int
    shares_rows: bool = False


@dataclass(frozen=True)
class PerfectHash:
    """The arrays of one table's perfect hash. A file concatenates those of all tables."""

    multipliers: np.ndarray  # uint64 [1], odd
    pilots: np.ndarray  # uint16 [buckets]
    spares: np.ndarray  # uint32 [slots - n]
    fingerprints: np.ndarray  # uint32 [n + 1], by row
    tags: np.ndarray  # uint16 [n + 1], if the keys share rows. One of these two is empty.

    @property
    def key_count(self) -> int:
        return len(self.fingerprints) + len(self.tags) - 1

    @property
    def slot_count(self) -> int:
        return self.key_count + len(self.spares)

    def rows_of_members(self, keys: np.ndarray) -> np.ndarray:
        """Return the rows, int64 [keys], of keys that the hash was built from."""
        hashes = keys.view(np.uint64) * self.multipliers
        pilots = self.pilots[scaled(hashes, np.uint64(len(self.pilots)))]
        slots = slots_of(hashes, pilots, np.uint64(self.slot_count))
        is_spare = slots >= self.key_count
        slots[is_spare] = self.spares[slots[is_spare] - self.key_count]
        return slots + 1


def _arrays(shape: MapShape) -> dict[str, tuple[type[np.generic], int]]:
    """Return the type and the length of each field of `PerfectHash`."""
    keys = shape.keys
    return {
        "multipliers": (np.uint64, 1),
        "pilots": (np.uint16, keys // _KEYS_A_BUCKET + 1),
        "spares": (np.uint32, keys // _KEYS_A_SPARE + _LEAST_SPARES),
        "fingerprints": (np.uint32, 0 if shape.shares_rows else keys + 1),
        "tags": (np.uint16, keys + 1 if shape.shares_rows else 0),
    }


_FIELDS = {field: dtype for field, (dtype, _) in _arrays(MapShape(0)).items()}


def size(shape: MapShape) -> int:
    """Return the map's size in bytes."""
    return sum(np.dtype(dtype).itemsize * length for dtype, length in _arrays(shape).values())


def shapes(maps: Sequence[MapShape]) -> Shapes:
    """Return the dtype and shape of each tensor that a file needs for these maps."""
    return {
        f"perfect/{field}": (dtype, (int(starts_of(field, maps)[-1]),))
        for field, dtype in _FIELDS.items()
    }


def is_in(file: Mapping[str, np.ndarray]) -> bool:
    return "perfect/pilots" in file


def tensors_of(file: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the tensor of each field of `PerfectHash`. Format 6 has no tags."""
    return {name: file.get(f"perfect/{name}", np.empty(0, each)) for name, each in _FIELDS.items()}


def by_table(file: Mapping[str, np.ndarray], maps: Sequence[MapShape]) -> list[PerfectHash]:
    """Return each table's `PerfectHash`, as views of the file's tensors."""
    fields = [
        np.split(tensor, starts_of(field, maps)[1:])[:-1]
        for field, tensor in tensors_of(file).items()
    ]
    return [PerfectHash(*arrays) for arrays in zip(*fields, strict=True)]


def starts_of(field: str, maps: Sequence[MapShape]) -> np.ndarray:
    """Return the offset of each map in the tensor of `field`, [maps + 1]."""
    return offsets_of(np.array([_arrays(shape)[field][1] for shape in maps], np.int64))


def scaled(hashes: np.ndarray, count: np.ndarray | np.uint64) -> np.ndarray:
    """Scale uint64 hashes to int64 in [0, count), keeping their order. A division is slower."""
    values: np.ndarray = hashes >> HALF
    values *= count
    values >>= HALF
    return values.view(np.int64)


def slots_of(hashes: np.ndarray, pilots: np.ndarray, count: np.ndarray | np.uint64) -> np.ndarray:
    """Return each hash's slot under its pilot, int64 in [0, count). The arguments broadcast."""
    mixed = hashes ^ (pilots * PILOT_MULTIPLIER)
    mixed *= SLOT_MULTIPLIER
    return scaled(mixed, count)


def fingerprints_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.uint32)


def tags_of(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.asarray(keys << ROW_BITS | rows).astype(np.uint16)

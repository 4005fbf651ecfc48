"""Prune, remap and quantize tables into one file for serving."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from embeddings.compress import hashmap, perfect_hash, pilot_search
from embeddings.compress.perfect_hash import PerfectHash
from embeddings.compress.prune import FullTable, RowPruner
from embeddings.compress.quantize import quantize, row_bytes
from embeddings.formats import PackedTableNote, RemapKind
from embeddings.tensorfile import TensorFile, round_up

_TABLE_ALIGNMENT = 16


@dataclass(frozen=True)
class TablePacking:
    """How one table is stored. `rows` counts the fallback row."""

    name: str
    dim: int
    bits: int
    rows: int
    remap: RemapKind = "hashmap"
    """The same for all tables of a file."""

    @staticmethod
    def from_note(note: PackedTableNote) -> "TablePacking":
        remap = note.get("remap", "hashmap")
        return TablePacking(note["name"], note["dim"], note["bits"], note["rows"], remap)

    def note(self) -> PackedTableNote:
        return {
            "name": self.name,
            "dim": self.dim,
            "bits": self.bits,
            "rows": self.rows,
            "remap": self.remap,
        }

    @property
    def bytes(self) -> int:
        """The size of the quantized rows."""
        return self.rows * row_bytes(self.dim, self.bits)

    @property
    def slots(self) -> int:
        """The capacity of the table's hash map."""
        return hashmap.capacity(self.rows - 1)

    @property
    def remap_bytes(self) -> int:
        size = perfect_hash.size if self.remap == "perfect" else hashmap.size
        return size(self.rows - 1)


def compress(
    path: Path,
    tables: Sequence[FullTable],
    packings: Sequence[TablePacking],
    by_hessian: bool,
    only: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write the tables, chunk by chunk. `by_hessian` picks saliency pruning and GPTQ.

    `only` lists per table the keys that will be asked for. Those get the answers that the whole
    file would give, at a cost that follows their number: it makes trying a setting cheap.
    """
    pruners = [
        RowPruner(table, packing.rows - 1, by_hessian, path.parent)
        for table, packing in zip(tables, packings, strict=True)
    ]
    only = only or {}
    pruned = {}
    if only:
        packings = [_shrunk_to_keys(packing, only.get(packing.name)) for packing in packings]
    else:
        pruned = {pruner.table.name: pruner.table.rows - 1 - pruner.kept for pruner in pruners}
    file = _create_file(path, packings, pruned)
    for pruner, packing, id_map in zip(pruners, packings, _id_maps(file, packings), strict=True):
        rows = file[f"rows/{packing.name}"][: packing.bytes].reshape(packing.rows, -1)
        if isinstance(id_map, PerfectHash):
            pilot_search.build(id_map, partial(_kept_keys, pruner), path.parent)
        _write_table(rows, id_map, pruner, packing.bits, by_hessian, only.get(packing.name))
        if pruned.get(packing.name):
            _list_pruned_keys(file[f"pruned/{packing.name}"], pruner)


def key_fingerprints(keys: np.ndarray) -> np.ndarray:
    """int32. Among n pruned keys, a new one passes for pruned with a chance of n / 2^32."""
    return (keys >> 32).astype(np.int32)


def _list_pruned_keys(fingerprints: np.ndarray, pruner: RowPruner) -> None:
    filled = 0
    for chunk, is_kept in pruner.masks():
        keys = pruner.table.keys[chunk][~is_kept]
        keys = keys[1:] if chunk.start == 0 else keys  # the fallback row has no key
        fingerprints[filled : filled + len(keys)] = key_fingerprints(keys)
        filled += len(keys)
    fingerprints.sort()


def _shrunk_to_keys(packing: TablePacking, keys: np.ndarray | None) -> TablePacking:
    """With a hashmap, which gives the same answers and takes no search."""
    rows = packing.rows if keys is None else min(packing.rows, len(keys) + 1)
    return replace(packing, rows=rows, remap="hashmap")


def _kept_keys(pruner: RowPruner) -> Iterator[np.ndarray]:
    for chunk, is_kept in pruner.masks():
        yield pruner.table.keys[chunk][is_kept]


def _create_file(
    path: Path, packings: Sequence[TablePacking], pruned: Mapping[str, int]
) -> TensorFile:
    """A file with room for each table's rows, and for their id maps."""
    shapes: dict[str, tuple[type[np.generic], tuple[int, ...]]] = {
        f"rows/{packing.name}": (np.uint8, (round_up(packing.bytes, _TABLE_ALIGNMENT),))
        for packing in packings
    }
    if any(packing.remap == "perfect" for packing in packings):
        shapes |= perfect_hash.shapes([packing.rows - 1 for packing in packings])
    else:
        shapes["remap"] = (np.int64, (sum(packing.slots for packing in packings), 2))
    shapes |= {f"pruned/{name}": (np.int32, (count,)) for name, count in pruned.items() if count}
    return TensorFile.create(path, shapes, notes=[packing.note() for packing in packings])


def _id_maps(
    file: TensorFile, packings: Sequence[TablePacking]
) -> Sequence[PerfectHash | np.ndarray]:
    """For each table, with no key in it yet: its perfect hash, or its hashmap's slots."""
    if perfect_hash.is_in(file):
        return perfect_hash.by_table(file, [packing.rows - 1 for packing in packings])
    hashmap.clear(file["remap"])
    return np.split(file["remap"], np.cumsum([packing.slots for packing in packings]))[:-1]


def _write_table(
    rows: np.ndarray,
    id_map: PerfectHash | np.ndarray,
    pruner: RowPruner,
    bits: int,
    by_hessian: bool,
    only_keys: np.ndarray | None,
) -> None:
    """Quantize the fallback and the kept rows into `rows`, and enter their keys in `id_map`."""
    table = pruner.table
    hessian = table.hessian if by_hessian else None
    rows[:1] = quantize(pruner.fallback[None], bits, hessian).packed()
    next_row = 1
    for chunk, is_kept in pruner.masks():
        if only_keys is not None:
            is_kept &= np.isin(table.keys[chunk], only_keys)
        count = int(is_kept.sum())
        if not count:
            continue
        keys = table.keys[chunk][is_kept]
        packed = quantize(table.weights[chunk][is_kept], bits, hessian).packed()
        if isinstance(id_map, PerfectHash):
            places = id_map.rows_of_members(keys)
            rows[places] = packed
            id_map.fingerprints[places] = perfect_hash.fingerprints_of(keys)
        else:
            rows[next_row : next_row + count] = packed
            hashmap.insert(id_map, keys, next_row)
            next_row += count

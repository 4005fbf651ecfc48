"""Prune, remap and quantize tables into one file for serving."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embeddings.compress import remap
from embeddings.compress.prune import FullTable, RowPruner
from embeddings.compress.quantize import quantize, row_bytes
from embeddings.formats import PackedTableNote
from embeddings.tensorfile import TensorFile, round_up

_TABLE_ALIGNMENT = 16


@dataclass(frozen=True)
class TablePacking:
    """How one table is stored. `rows` counts the fallback row."""

    name: str
    dim: int
    bits: int
    rows: int

    @staticmethod
    def from_note(note: PackedTableNote) -> "TablePacking":
        return TablePacking(note["name"], note["dim"], note["bits"], note["rows"])

    def note(self) -> PackedTableNote:
        return {"name": self.name, "dim": self.dim, "bits": self.bits, "rows": self.rows}

    @property
    def bytes(self) -> int:
        """The size of the quantized rows."""
        return self.rows * row_bytes(self.dim, self.bits)

    @property
    def slots(self) -> int:
        """The capacity of the table's hash map."""
        return remap.capacity(self.rows - 1)

    @property
    def remap_bytes(self) -> int:
        return self.slots * remap.SLOT_BYTES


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
    packings = [_shrunk_to_keys(packing, only.get(packing.name)) for packing in packings]
    pruned = {}
    if not only:
        pruned = {pruner.table.name: pruner.table.rows - 1 - pruner.kept for pruner in pruners}
    file = _create_file(path, packings, pruned)
    first_slot = 0
    for pruner, packing in zip(pruners, packings, strict=True):
        rows = file[f"rows/{packing.name}"][: packing.bytes].reshape(packing.rows, -1)
        hash_slots = file["remap"][first_slot : first_slot + packing.slots]
        _write_table(rows, hash_slots, pruner, packing.bits, by_hessian, only.get(packing.name))
        first_slot += packing.slots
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
    if keys is None:
        return packing
    return replace(packing, rows=min(packing.rows, len(keys) + 1))


def _create_file(
    path: Path, packings: Sequence[TablePacking], pruned: Mapping[str, int]
) -> TensorFile:
    """A file with room for each table's rows, and with all their hash maps empty."""
    shapes: dict[str, tuple[type[np.generic], tuple[int, ...]]] = {
        f"rows/{packing.name}": (np.uint8, (round_up(packing.bytes, _TABLE_ALIGNMENT),))
        for packing in packings
    }
    shapes["remap"] = (np.int64, (sum(packing.slots for packing in packings), 2))
    shapes |= {f"pruned/{name}": (np.int32, (count,)) for name, count in pruned.items() if count}
    file = TensorFile.create(path, shapes, notes=[packing.note() for packing in packings])
    remap.clear(file["remap"])
    return file


def _write_table(
    rows: np.ndarray,
    hash_slots: np.ndarray,
    pruner: RowPruner,
    bits: int,
    by_hessian: bool,
    only_keys: np.ndarray | None,
) -> None:
    """Quantize the fallback and the kept rows into `rows`, and map their keys in `hash_slots`."""
    table = pruner.table
    hessian = table.hessian if by_hessian else None
    rows[:1] = quantize(pruner.fallback[None], bits, hessian).packed()
    next_row = 1
    for chunk, is_kept in pruner.masks():
        if only_keys is not None:
            is_kept &= np.isin(table.keys[chunk], only_keys)
        count = int(is_kept.sum())
        if count:
            kept_weights = table.weights[chunk][is_kept]
            rows[next_row : next_row + count] = quantize(kept_weights, bits, hessian).packed()
            remap.insert(hash_slots, table.keys[chunk][is_kept], next_row)
            next_row += count

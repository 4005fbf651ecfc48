"""Prune, remap and quantize tables into one file for serving."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.compress import remap
from embeddings.compress.prune import FullTable, RowPruner
from embeddings.compress.quantize import quantize, row_bytes
from embeddings.formats import PackedTableNote
from embeddings.tensorfile import TensorFile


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
        return self.rows * row_bytes(self.dim, self.bits)

    @property
    def slots(self) -> int:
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
    """Write the tables, chunk by chunk.

    `only` lists per table the keys that will be asked for. Those get the answers that the whole
    file would give, at a cost that follows their number: it makes trying a setting cheap.
    """
    prunings = [
        RowPruner(table, packing.rows - 1, by_hessian, path.parent)
        for table, packing in zip(tables, packings, strict=True)
    ]
    only = only or {}
    packings = [
        TablePacking(p.name, p.dim, p.bits, min(p.rows, len(only[p.name]) + 1))
        if p.name in only
        else p
        for p in packings
    ]
    # Padding to 16 bytes keeps the next table aligned.
    shapes = {f"rows/{p.name}": (np.uint8, (p.bytes + -p.bytes % 16,)) for p in packings}
    file = TensorFile.create(
        path,
        {**shapes, "remap": (np.int64, (sum(p.slots for p in packings), 2))},
        notes=[packing.note() for packing in packings],
    )
    remap.clear(file["remap"])
    first_slot = 0
    for pruning, packing in zip(prunings, packings, strict=True):
        rows = file[f"rows/{packing.name}"][: packing.bytes].reshape(packing.rows, -1)
        slots = file["remap"][first_slot : first_slot + packing.slots]
        _fill(rows, slots, pruning, packing.bits, by_hessian, only.get(packing.name))
        first_slot += packing.slots


def _fill(
    rows: np.ndarray,
    slots: np.ndarray,
    pruning: RowPruner,
    bits: int,
    by_hessian: bool,
    only: np.ndarray | None,
) -> None:
    table = pruning.table
    hessian = table.hessian if by_hessian else None
    rows[:1] = quantize(pruning.fallback[None], bits, hessian).packed()
    filled = 1
    for part, stays in pruning.masks():
        if only is not None:
            stays &= np.isin(table.keys[part], only)
        if count := int(stays.sum()):
            kept = table.weights[part][stays]
            rows[filled : filled + count] = quantize(kept, bits, hessian).packed()
            remap.insert(slots, table.keys[part][stays], filled)
            filled += count

"""Pooled lookups in compressed tables, on FBGEMM's int-nbit kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embeddings.bags import Bags, offsets_of
from embeddings.compress import remap
from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import row_bytes
from embeddings.compress.writer import TablePacking
from embeddings.ops import fbgemm
from embeddings.tables import Slot
from embeddings.tensorfile import TensorFile, chunks

# FBGEMM's SparseType codes and argument names, by bit width.
_TYPES = {32: 0, 16: 1, 8: 2, 4: 3, 2: 4}
_WIDEST = {32: "float32", 16: "float16", 8: "int8", 4: "int4", 2: "int2"}
_ON_DEVICE, _ON_HOST = 0, 3
_CUDA_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class PooledBags:
    vectors: torch.Tensor  # [bags, sum of the slots' dims]
    found: list[np.ndarray]  # per slot, per id: whether it has a row of its own


@dataclass(frozen=True)
class _Call:
    """What the kernel needs for one choice of slots."""

    order: list[int]  # the slots by table, as the remap wants their keys
    table_ends: np.ndarray  # how many of the ordered slots come before each table
    columns: torch.Tensor | None  # from the kernel's output to the caller's order and dims
    arguments: dict[str, Any]


def device_rows(rows: np.ndarray, packing: TablePacking) -> tuple[np.ndarray, int]:
    """Rows as the CUDA kernel wants them, and their dim: whole words of codes, 16-byte rows."""
    dim = packing.dim + -packing.dim % (32 // packing.bits)
    width = row_bytes(dim, packing.bits)
    padded = np.zeros((packing.rows, width + -width % _CUDA_ALIGNMENT), np.uint8)
    padded[:, : packing.bytes // packing.rows] = rows[: packing.bytes].reshape(packing.rows, -1)
    return padded, dim


class QuantizedTables:
    """Tables that share one buffer, so that any set of slots is one remap and one kernel call."""

    def __init__(
        self,
        packings: Sequence[TablePacking],
        buffer: np.ndarray,
        starts: Sequence[int],
        slots: np.ndarray,
        device: str = "cpu",
    ) -> None:
        self.packings = list(packings)
        self.device = torch.device(device)
        self._numbers = {packing.name: number for number, packing in enumerate(packings)}
        self._remap = remap.IdRemap(slots, [packing.slots for packing in packings])
        self._starts = list(starts)
        self._dims = [packing.dim for packing in packings]
        if self.device.type == "cuda":
            moved = [device_rows(buffer[s:], p) for s, p in zip(starts, packings, strict=True)]
            buffer = np.concatenate([rows.ravel() for rows, _ in moved])
            self._starts = offsets_of(np.array([rows.size for rows, _ in moved]))[:-1].tolist()
            self._dims = [dim for _, dim in moved]
        self._buffer = torch.from_numpy(buffer).to(self.device)
        self._calls: dict[tuple[str, ...], _Call] = {}

    @classmethod
    def open(cls, path: Path, device: str = "cpu") -> QuantizedTables:
        file = TensorFile(path)
        packings = [TablePacking.from_note(note) for note in file.notes]
        starts = [file.starts[f"rows/{packing.name}"] for packing in packings]
        slots = file.private("remap")
        remap.pin_free_slots(slots, [packing.slots for packing in packings])
        return cls(packings, file.raw, starts, slots, device)

    @classmethod
    def uncompressed(
        cls, tables: Sequence[FullTable], buffer: np.ndarray, starts: Mapping[str, int], maps: Path
    ) -> QuantizedTables:
        """Serve fp32 weights where they lie in `buffer`. Only the maps are written, to `maps`."""
        packings = [TablePacking(table.name, table.dim, 32, table.rows) for table in tables]
        ends = offsets_of(np.array([packing.slots for packing in packings], np.int64))
        slots = TensorFile.create(maps, {"remap": (np.int64, (ends[-1], 2))})["remap"]
        remap.clear(slots)
        for number, table in enumerate(tables):
            own = slots[ends[number] : ends[number + 1]]
            for part in chunks(table.rows - 1, 8):
                remap.insert(own, table.keys[1:][part], 1 + part.start)
        return cls(packings, buffer, [starts[table.name] for table in tables], slots)

    def lookup(self, slots: Sequence[Slot], bags: Sequence[Bags]) -> PooledBags:
        """Pool bags of keys. Every slot has as many bags, and no bag is empty."""
        size = len(bags[0]) if bags else 0
        if not size:
            empty = torch.zeros((0, sum(slot.dim for slot in slots)), device=self.device)
            return PooledBags(empty, [np.zeros(0, bool) for _ in slots])
        call = self._call(tuple(slot.table for slot in slots))
        ordered = [bags[i] for i in call.order]
        keys = np.concatenate([part.ids for part in ordered])
        if len(keys) == size * len(bags):
            offsets = _counting(len(keys) + 1)
        else:
            offsets = offsets_of(np.concatenate([part.lengths for part in ordered]))
        rows = self._remap.rows(keys, offsets[call.table_ends * size])
        weights = _weights([slots[i] for i in call.order], ordered, offsets[::size])
        vectors = fbgemm.int_nbit_split_embedding_codegen_lookup_function.default(
            indices=self._indices(rows),
            offsets=self._indices(offsets),
            indice_weights=None if weights is None else torch.from_numpy(weights).to(self.device),
            **call.arguments,
        )
        if call.columns is not None:
            vectors = vectors.index_select(1, call.columns)
        known, ends = rows > 0, offsets[::size].tolist()
        found = [known] * len(slots)
        for place, i in enumerate(call.order):
            found[i] = known[ends[place] : ends[place + 1]]
        return PooledBags(vectors, found)

    def _indices(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor if self.device.type == "cpu" else tensor.to(self.device, torch.int32)

    def _call(self, names: tuple[str, ...]) -> _Call:
        if names not in self._calls:
            if len(self._calls) >= 256:  # requests choose their slots, so the cache needs a bound
                self._calls.clear()
            self._calls[names] = self._plan([self._numbers[name] for name in names])
        return self._calls[names]

    def _plan(self, numbers: list[int]) -> _Call:
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
        tables = [numbers[i] for i in order]
        ends = offsets_of(np.array([self._dims[t] for t in tables]))
        columns = np.concatenate(
            [ends[order.index(i)] + np.arange(self.packings[t].dim) for i, t in enumerate(numbers)]
        )
        on_cpu = self.device.type == "cpu"

        def tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=self.device)

        arguments = {
            "dev_weights": self._buffer,
            "uvm_weights": tensor([], torch.uint8),
            "weights_placements": tensor(
                [_ON_HOST if on_cpu else _ON_DEVICE] * len(tables), torch.int32
            ),
            "weights_offsets": tensor([self._starts[t] for t in tables], torch.int64),
            "weights_tys": tensor([_TYPES[self.packings[t].bits] for t in tables], torch.uint8),
            "D_offsets": tensor(ends, torch.int32),
            "total_D": int(ends[-1]),
            "pooling_mode": 0,  # always a sum: a mean is a sum with weights
            "output_dtype": _TYPES[32],
            "row_alignment": 1 if on_cpu else _CUDA_ALIGNMENT,
        }
        for bits, name in _WIDEST.items():
            dims = [self._dims[t] for t in tables if self.packings[t].bits == bits]
            arguments[f"max_{name}_D"] = max(dims, default=0)
        in_place = np.array_equal(columns, np.arange(ends[-1]))
        table_ends = np.searchsorted(tables, np.arange(len(self.packings) + 1))
        return _Call(
            order, table_ends, None if in_place else tensor(columns, torch.int64), arguments
        )


@lru_cache(maxsize=16)
def _counting(stop: int) -> np.ndarray:
    return np.arange(stop)


def _weights(slots: Sequence[Slot], bags: Sequence[Bags], ends: np.ndarray) -> np.ndarray | None:
    weights = None
    for place, (slot, part) in enumerate(zip(slots, bags, strict=True)):
        scaled = slot.pooling != "sum" and len(part.ids) != len(part)
        if scaled or part.weights is not None:
            weights = np.ones(ends[-1], np.float32) if weights is None else weights
            own = weights[ends[place] : ends[place + 1]]
            if part.weights is not None:
                own *= part.weights
            if scaled:
                lengths = part.lengths
                own *= np.repeat(slot.scale(lengths), lengths)
    return weights

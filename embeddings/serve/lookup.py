"""Pooled lookups in compressed tables, on FBGEMM's int-nbit kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from embeddings.bags import Bags, offsets_of
from embeddings.compress import hashmap, perfect_hash
from embeddings.compress.hashmap import HashmapRemap
from embeddings.compress.packing import TablePacking, rare_table
from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import row_bytes
from embeddings.compress.writer import key_fingerprints
from embeddings.keys import MISSING_KEY, is_among
from embeddings.ops import fbgemm
from embeddings.tables import Slot
from embeddings.tensorfile import TensorFile, round_up

if TYPE_CHECKING:
    from embeddings.serve.perfect_remap import PerfectRemap

# FBGEMM's SparseType codes, and the types' names in its arguments, by bit width.
_TYPE_CODES = {32: 0, 16: 1, 8: 2, 4: 3, 2: 4}
_TYPE_NAMES = {32: "float32", 16: "float16", 8: "int8", 4: "int4", 2: "int2"}
# FBGEMM's EmbeddingLocation codes.
_ON_DEVICE = 0
_ON_HOST = 3
_CUDA_ALIGNMENT = 16
_MAX_CACHED_CALLS = 256  # requests choose their slots, so the cache needs a bound


@dataclass(frozen=True, slots=True)
class PooledBags:
    """The result of a lookup."""

    vectors: torch.Tensor  # [bags, sum of the slots' dims]
    has_row: list[np.ndarray]  # per slot, per id: False where the fallback row was read


@dataclass(frozen=True)
class _KernelCall:
    """The parts of a lookup that depend only on which slots are asked for, and so are cached."""

    slot_order: list[int]  # the slots' indices sorted by table, the order that the remap needs
    table_offsets: np.ndarray  # [tables + 1]: how many of the sorted slots come before each table
    columns: torch.Tensor | None  # picks the caller's order and dims from the kernel's output
    arguments: dict[str, Any]


def device_rows(rows: np.ndarray, packing: TablePacking) -> tuple[np.ndarray, int]:
    """Pad rows for the CUDA kernel to whole 32-bit words of codes and a multiple of 16 bytes.

    `rows` is a flat byte array that starts with this table. Return uint8 [rows, padded width], and
    the padded dim.
    """
    codes_per_word = 32 // packing.bits
    padded_dim = round_up(packing.dim, codes_per_word)
    padded_width = round_up(row_bytes(padded_dim, packing.bits), _CUDA_ALIGNMENT)
    stored = rows[: packing.bytes].reshape(packing.rows, -1)
    padded = np.zeros((packing.rows, padded_width), np.uint8)
    padded[:, : stored.shape[1]] = stored
    return padded, padded_dim


class QuantizedTables:
    """Tables that share one buffer, so that any set of slots is one remap and one kernel call.

    `starts` has each table's byte offset in `buffer`. `pruned` has, by table, the sorted
    fingerprints of the pruned keys. `decoders` has a matrix [columns, dim] for each table with a
    `Narrowing`.
    """

    def __init__(
        self,
        packings: Sequence[TablePacking],
        buffer: np.ndarray,
        starts: Sequence[int],
        remap: HashmapRemap | PerfectRemap,
        device: str = "cpu",
        pruned: Mapping[str, np.ndarray] | None = None,
        decoders: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._pruned = pruned or {}
        self.packings = list(packings)
        self.device = torch.device(device)
        self._decoders = {
            name: self._tensor(matrix, torch.float32) for name, matrix in (decoders or {}).items()
        }
        self._table_index = {packing.name: i for i, packing in enumerate(packings)}
        self.remap = remap
        self._starts = list(starts)
        self._dims = [packing.dim for packing in packings]
        if self.device.type == "cuda":
            padded_tables = []
            for table, packing in enumerate(packings):
                rows, padded_dim = device_rows(buffer[starts[table] :], packing)
                padded_tables.append(rows.ravel())
                self._dims[table] = padded_dim
            buffer = np.concatenate(padded_tables)
            sizes = np.array([rows.size for rows in padded_tables])
            self._starts = offsets_of(sizes)[:-1].tolist()
        self._buffer = torch.from_numpy(buffer).to(self.device)
        self._calls: dict[tuple[str, ...], _KernelCall] = {}
        self._withheld: dict[str, np.ndarray] = {}

    @classmethod
    def open(cls, path: Path, device: str = "cpu") -> QuantizedTables:
        file = TensorFile(path)
        file.use_huge_pages()
        packings = [TablePacking.from_note(note) for note in file.notes]
        starts = [file.starts[f"rows/{packing.name}"] for packing in packings]
        pruned, decoders = (
            {name.removeprefix(kind): file[name] for name in file if name.startswith(kind)}
            for kind in ("pruned/", "decoder/")
        )
        remap = _open_remap(file, packings)
        return cls(packings, file.raw, starts, remap, device, pruned, decoders)

    @classmethod
    def uncompressed(
        cls, tables: Sequence[FullTable], buffer: np.ndarray, starts: Mapping[str, int], maps: Path
    ) -> QuantizedTables:
        """Serve fp32 weights in place from `buffer`. `maps` is a file from `write_full_maps`."""
        packings = [TablePacking(table.name, table.dim, 32, table.rows) for table in tables]
        remap = HashmapRemap(TensorFile(maps)["remap"], [packing.slots for packing in packings])
        return cls(packings, buffer, [starts[table.name] for table in tables], remap)

    def withholding(self, table: str, keys: np.ndarray) -> QuantizedTables:
        """Return a copy in which the sorted `keys` of `table` read its fallback row."""
        tables = copy(self)
        tables._withheld = {table: keys}
        return tables

    def _without_withheld(self, slot: Slot, bags: Bags) -> Bags:
        if slot.table not in self._withheld:
            return bags
        is_withheld = is_among(bags.ids, self._withheld[slot.table])
        return bags.with_ids(np.where(is_withheld, MISSING_KEY, bags.ids))

    def lookup(self, slots: Sequence[Slot], bags: Sequence[Bags]) -> PooledBags:
        """Pool bags of keys. All slots must have the same number of bags, and none may be empty."""
        if self._withheld:
            bags = list(map(self._without_withheld, slots, bags))
        if self._decoders:
            return self._pool_with_rare_rows(slots, bags)
        return self._pool(slots, bags)

    def _pool_with_rare_rows(self, slots: Sequence[Slot], bags: Sequence[Bags]) -> PooledBags:
        """Pool in one kernel call, with the rare-id part of a narrowed table as an extra slot."""
        narrowed = [number for number, slot in enumerate(slots) if slot.table in self._decoders]
        decoders = [self._decoders[slots[number].table] for number in narrowed]
        all_slots = list(slots) + [
            replace(slots[number], table=rare_table(slots[number].table), dim=len(decoder))
            for number, decoder in zip(narrowed, decoders, strict=True)
        ]
        pooled = self._pool(all_slots, [*bags, *(bags[number] for number in narrowed)])
        vectors = pooled.vectors.split([slot.dim for slot in all_slots], 1)
        has_row = pooled.has_row[: len(slots)]
        for rare, (number, decoder) in enumerate(zip(narrowed, decoders, strict=True), len(slots)):
            vectors[number].add_(vectors[rare] @ decoder)
            has_row[number] = has_row[number] | pooled.has_row[rare]
        width = sum(slot.dim for slot in slots)
        return PooledBags(pooled.vectors[:, :width].contiguous(), has_row)

    def _pool(self, slots: Sequence[Slot], bags: Sequence[Bags]) -> PooledBags:
        batch_size = len(bags[0]) if bags else 0
        if not batch_size:
            empty = torch.zeros((0, sum(slot.dim for slot in slots)), device=self.device)
            return PooledBags(empty, [np.zeros(0, bool) for _ in slots])
        call = self._cached_call(tuple(slot.table for slot in slots))
        sorted_slots = [slots[i] for i in call.slot_order]
        sorted_bags = [bags[i] for i in call.slot_order]

        # All bags in one CSR layout, slot after slot: `offsets` is [slots * batch_size + 1].
        keys = np.concatenate([slot_bags.ids for slot_bags in sorted_bags])
        if len(keys) == batch_size * len(bags):  # one key in every bag
            offsets = _cached_arange(len(keys) + 1)
        else:
            offsets = offsets_of(np.concatenate([slot_bags.lengths for slot_bags in sorted_bags]))
        slot_offsets = offsets[::batch_size]

        rows = self.remap.rows(keys, offsets[call.table_offsets * batch_size])
        weights = _per_sample_weights(sorted_slots, sorted_bags, slot_offsets)
        vectors = fbgemm.int_nbit_split_embedding_codegen_lookup_function.default(
            indices=self._index_tensor(rows),
            offsets=self._index_tensor(offsets),
            indice_weights=None if weights is None else torch.from_numpy(weights).to(self.device),
            **call.arguments,
        )
        if call.columns is not None:
            vectors = vectors.index_select(1, call.columns)

        has_row = rows > 0
        bounds = slot_offsets.tolist()
        has_row_by_slot = [has_row] * len(slots)  # placeholders, filled in the caller's order
        for position, slot_index in enumerate(call.slot_order):
            has_row_by_slot[slot_index] = has_row[bounds[position] : bounds[position + 1]]
        return PooledBags(vectors, has_row_by_slot)

    def was_pruned(self, table: str, keys: np.ndarray, has_no_row: np.ndarray) -> np.ndarray | None:
        """Return whether each key was pruned, bool [keys], or None if none can have been."""
        pruned = self._pruned.get(table)
        if pruned is None or not has_no_row.any():
            return None
        if table in self._withheld:
            has_no_row = has_no_row & ~is_among(keys, self._withheld[table])
        return np.asarray(has_no_row & is_among(key_fingerprints(keys), pruned))

    def _index_tensor(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor if self.device.type == "cpu" else tensor.to(self.device, torch.int32)

    def _cached_call(self, table_names: tuple[str, ...]) -> _KernelCall:
        if table_names not in self._calls:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            slot_tables = [self._table_index[name] for name in table_names]
            self._calls[table_names] = self._prepare_call(slot_tables)
        return self._calls[table_names]

    def _prepare_call(self, slot_tables: list[int]) -> _KernelCall:
        """Build the kernel call. `slot_tables` has each slot's table index, in the given order."""
        slot_order = sorted(range(len(slot_tables)), key=lambda slot: slot_tables[slot])
        sorted_tables = [slot_tables[slot] for slot in slot_order]
        table_offsets = np.searchsorted(sorted_tables, np.arange(len(self.packings) + 1))
        dim_offsets = offsets_of(np.array([self._dims[table] for table in sorted_tables]))

        # The kernel's output has the slots in sorted order, and on CUDA with padded dims.
        slot_columns = []
        for slot, table in enumerate(slot_tables):
            first_column = dim_offsets[slot_order.index(slot)]
            slot_columns.append(first_column + np.arange(self.packings[table].dim))
        columns = np.concatenate(slot_columns)
        is_identity = np.array_equal(columns, np.arange(dim_offsets[-1]))
        return _KernelCall(
            slot_order=slot_order,
            table_offsets=table_offsets,
            columns=None if is_identity else self._tensor(columns, torch.int64),
            arguments=self._kernel_arguments(sorted_tables, dim_offsets),
        )

    def _kernel_arguments(self, tables: list[int], dim_offsets: np.ndarray) -> dict[str, Any]:
        """Return the kernel's arguments except ids and weights. `tables` has one entry per slot."""
        on_cpu = self.device.type == "cpu"
        location = _ON_HOST if on_cpu else _ON_DEVICE
        type_codes = [_TYPE_CODES[self.packings[table].bits] for table in tables]
        arguments = {
            "dev_weights": self._buffer,
            "uvm_weights": self._tensor([], torch.uint8),
            "weights_placements": self._tensor([location] * len(tables), torch.int32),
            "weights_offsets": self._tensor([self._starts[table] for table in tables], torch.int64),
            "weights_tys": self._tensor(type_codes, torch.uint8),
            "D_offsets": self._tensor(dim_offsets, torch.int32),
            "total_D": int(dim_offsets[-1]),
            "pooling_mode": 0,  # always a sum: a mean is a sum with weights
            "output_dtype": _TYPE_CODES[32],
            "row_alignment": 1 if on_cpu else _CUDA_ALIGNMENT,
        }
        for bits, type_name in _TYPE_NAMES.items():
            dims = [self._dims[table] for table in tables if self.packings[table].bits == bits]
            arguments[f"max_{type_name}_D"] = max(dims, default=0)
        return arguments

    def _tensor(self, values: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def _open_remap(file: TensorFile, packings: Sequence[TablePacking]) -> HashmapRemap | PerfectRemap:
    if perfect_hash.is_in(file):
        from embeddings.serve.perfect_remap import PerfectRemap  # Numba is slow to import

        return PerfectRemap(file, [packing.map_shape for packing in packings])
    capacities = [packing.slots for packing in packings]
    hash_slots = file.private("remap")
    hashmap.pin_free_slots(hash_slots, capacities)
    return HashmapRemap(hash_slots, capacities)


@lru_cache(maxsize=16)
def _cached_arange(stop: int) -> np.ndarray:
    return np.arange(stop)


def _per_sample_weights(
    slots: Sequence[Slot], bags: Sequence[Bags], slot_offsets: np.ndarray
) -> np.ndarray | None:
    """Return each id's weight, divided by its bag's length for mean pooling.

    Return None if no slot needs weights.
    """
    weights = None
    for i, (slot, slot_bags) in enumerate(zip(slots, bags, strict=True)):
        # The mean of a single id is its sum.
        needs_mean = slot.pooling != "sum" and len(slot_bags.ids) != len(slot_bags)
        if not needs_mean and slot_bags.weights is None:
            continue
        if weights is None:
            weights = np.ones(slot_offsets[-1], np.float32)
        slot_weights = weights[slot_offsets[i] : slot_offsets[i + 1]]
        if slot_bags.weights is not None:
            slot_weights *= slot_bags.weights
        if needs_mean:
            lengths = slot_bags.lengths
            slot_weights *= np.repeat(slot.scale(lengths), lengths)
    return weights

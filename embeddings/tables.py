"""Descriptions of tables and of where their shards go. Importing this needs no torch."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
Placement = Literal["auto", "memory", "cached"]
Precision = Literal["fp32", "fp16"]
Pooling = Literal["sum", "mean"]
Kernel = Literal["fused", "fused_uvm_caching", "fused_mapped", "dense"]
Optimizer = Literal[
    "sgd",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "lamb",
    "lars_sgd",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
]

CPU_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")
# Each optimizer's state tensors: True for one value per row, False for one value per weight.
STATES: dict[str, tuple[bool, ...]] = {
    "sgd": (),
    "adagrad": (False,),
    "rowwise_adagrad": (True,),
    "adam": (False, False),
    "lamb": (False, False),
    "lars_sgd": (False,),
    "partial_rowwise_adam": (False, True),
    "partial_rowwise_lamb": (False, True),
}

_STATE_VALUE_BYTES = 4  # optimizer state is fp32, whatever the weights are
# What FBGEMM's UVM cache keeps on the GPU besides the cached rows.
_CACHE_INDEX_BYTES_PER_ROW = 4
_CACHE_METADATA_BYTES_PER_LINE = 20


def state_shape(rows: int, columns: int, per_row: bool) -> tuple[int, ...]:
    """Return the shape of one of an optimizer's state tensors. See `STATES`."""
    return (rows,) if per_row else (rows, columns)


@dataclass(frozen=True)
class Slot:
    """A sparse feature: one pooled lookup per example. Several slots may read one table."""

    name: str
    table: str
    dim: int
    pooling: Pooling = "sum"
    weighted: bool = False

    def scale(self, lengths: np.ndarray) -> np.ndarray:
        """Return the factors that turn the sums of bags of these lengths into pooled vectors."""
        divisors = np.maximum(lengths, 1) if self.pooling == "mean" else np.ones(len(lengths))
        return (1 / divisors).astype(np.float32)


@dataclass(frozen=True)
class Table:
    """A table to train. `rows` counts row 0, the fallback row for ids that are not in it."""

    name: str
    rows: int
    dim: int
    sharding: Sharding = "auto"
    placement: Placement = "auto"
    dtype: Precision = "fp32"
    cache_fraction: float = 0.2
    ids_per_example: float = 1.0

    def shard_bytes(self, optimizer: str, rows: int, columns: int) -> int:
        """Return the size in bytes of a shard's weights and optimizer state."""
        state_values = sum(1 if per_row else columns for per_row in STATES[optimizer])
        return rows * (columns * self.value_bytes + state_values * _STATE_VALUE_BYTES)

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    def card_bytes(self, optimizer: str, rows: int, columns: int) -> int:
        """Return the bytes that a shard keeps on its GPU.

        With a UVM cache, these are the cache lines with FBGEMM's bookkeeping, plus a cache index
        entry and any row-wise optimizer state for every row of the shard. Other state stays on the
        host.
        """
        if self.placement != "cached":
            return self.shard_bytes(optimizer, rows, columns)
        rowwise_states = STATES[optimizer].count(True)
        row_bytes = _CACHE_INDEX_BYTES_PER_ROW + rowwise_states * _STATE_VALUE_BYTES
        cache_lines = math.ceil(rows * self.cache_fraction)
        line_bytes = columns * self.value_bytes + _CACHE_METADATA_BYTES_PER_LINE
        return rows * row_bytes + cache_lines * line_bytes


@dataclass(frozen=True)
class Hardware:
    """The number of workers, and the device and memory that each has for its tables."""

    workers: int
    device: Literal["cpu", "cuda"]
    memory_bytes: int
    gpu_bytes: int = 0
    workers_per_host: int | None = None
    note: str | None = None
    """A note for the job's report that says why the available GPUs are not used."""


@dataclass(frozen=True)
class Shard:
    """One rank's share of a table in a plan. `bytes` counts weights and optimizer state."""

    rank: int
    rows: int
    columns: int
    bytes: int


@dataclass(frozen=True)
class TablePlan:
    """Where a table goes. `kernel` is TorchRec's name, or `fused_mapped` for a mapped file."""

    table: Table
    sharding: Sharding
    kernel: Kernel
    shards: tuple[Shard, ...]

    @property
    def placement(self) -> Placement:
        return "cached" if self.kernel in ("fused_uvm_caching", "fused_mapped") else "memory"

"""Descriptions of tables and of where their shards go. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Sharding = Literal["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
Placement = Literal["auto", "memory", "cached"]
Precision = Literal["fp32", "fp16"]
Pooling = Literal["sum", "mean"]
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
# Each optimizer's state tensors: True for one value a row, False for one a weight.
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


@dataclass(frozen=True)
class Slot:
    """One pooled lookup per example. Several slots may read one table."""

    name: str
    table: str
    dim: int
    pooling: Pooling = "sum"
    weighted: bool = False

    def scale(self, lengths: np.ndarray) -> np.ndarray:
        """The factor that turns the sums of bags of these lengths into their pooled vectors."""
        divisors = np.maximum(lengths, 1) if self.pooling == "mean" else np.ones(len(lengths))
        return (1 / divisors).astype(np.float32)


@dataclass(frozen=True)
class Table:
    """A table to train. `rows` counts the fallback row."""

    name: str
    rows: int
    dim: int
    sharding: Sharding = "auto"
    placement: Placement = "auto"
    dtype: Precision = "fp32"
    cache_fraction: float = 0.2
    ids_per_example: float = 1.0

    def shard_bytes(self, optimizer: str, rows: int, columns: int) -> int:
        """Weights and optimizer state."""
        state = sum(4 if per_row else 4 * columns for per_row in STATES[optimizer])
        return rows * (columns * (4 if self.dtype == "fp32" else 2) + state)


@dataclass(frozen=True)
class Hardware:
    """What each worker has for its tables."""

    workers: int
    device: Literal["cpu", "cuda"]
    memory_bytes: int
    gpu_bytes: int = 0
    workers_per_host: int | None = None


@dataclass(frozen=True)
class Shard:
    rank: int
    rows: int
    columns: int
    bytes: int


@dataclass(frozen=True)
class TablePlan:
    """Where a table goes. `kernel` is TorchRec's name, or `fused_mapped` for a mapped file."""

    table: Table
    sharding: Sharding
    kernel: Literal["fused", "fused_uvm_caching", "fused_mapped", "dense"]
    shards: tuple[Shard, ...]

    @property
    def placement(self) -> Placement:
        return "cached" if self.kernel in ("fused_uvm_caching", "fused_mapped") else "memory"

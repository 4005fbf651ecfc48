"""Decides which tables stay in memory, and refuses those that fit nowhere.

Plain arithmetic, so that a job is refused before TorchRec is imported or a worker starts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from embeddings.tables import Hardware, Shard, Sharding, Table

# Above this a table is always spread by rows, so that no worker holds all of it.
LARGE_BYTES = 64 << 20
_CACHE_FRACTIONS = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)


class DoesNotFitError(ValueError):
    """The message names a setting that would make the tables fit."""


def shards_of(
    table: Table, sharding: Sharding, optimizer: str, workers: int, rank: int = 0
) -> tuple[Shard, ...]:
    rows, columns, ranks = table.rows, table.dim, list(range(workers))
    if sharding == "table_wise":
        ranks = [rank]
    elif sharding == "row_wise":
        rows = math.ceil(rows / workers)
    elif sharding == "column_wise":
        # FBGEMM's kernels take columns four at a time.
        parts = max(n for n in range(1, workers + 1) if table.dim % (4 * n) == 0)
        columns, ranks = table.dim // parts, [(rank + n) % workers for n in range(parts)]
    size = table.shard_bytes(optimizer, rows, columns)
    return tuple(Shard(rank, rows, columns, size) for rank in ranks)


def _fullest(tables: Sequence[Table], optimizer: str, workers: int, on_card: bool) -> int:
    """The bytes on the fullest worker, with each table put where there is most room."""
    loads = [0] * workers
    for table in sorted(tables, key=lambda table: -table.rows * table.dim):
        sharding = "row_wise" if table.sharding == "auto" else table.sharding
        size = table.card_bytes if on_card else table.shard_bytes
        for shard in shards_of(table, sharding, optimizer, workers, loads.index(min(loads))):
            loads[shard.rank] += size(optimizer, shard.rows, shard.columns)
    return max(loads)


def _needed(tables: Sequence[Table], optimizer: str, hardware: Hardware) -> int:
    """On a GPU, or in a CPU worker's memory, where a cached table is a mapped file."""
    cuda = hardware.device == "cuda"
    resident = [table for table in tables if cuda or table.placement != "cached"]
    return _fullest(resident, optimizer, hardware.workers, on_card=cuda)


def place(tables: Sequence[Table], optimizer: str, hardware: Hardware) -> list[Table]:
    """Resolve `placement: auto`. The largest tables are cached first, until the rest fit."""
    cuda = hardware.device == "cuda"
    room = hardware.gpu_bytes if cuda else hardware.memory_bytes
    placed = _resolved(tables, optimizer, hardware, room)
    needed = _needed(placed, optimizer, hardware)
    if needed > room:
        raise DoesNotFitError(
            f"The tables need {size_text(needed)} on a worker that has {size_text(room)} for "
            f"them. {_remedy(placed, optimizer, hardware, room)}"
        )
    cached = [table for table in placed if table.placement == "cached"]
    on_host = _fullest(cached, optimizer, hardware.workers, on_card=False)
    if cuda and on_host > hardware.memory_bytes:
        raise DoesNotFitError(
            f"The cached tables need {size_text(on_host)} of host memory for a worker that has "
            f"{size_text(hardware.memory_bytes)}. Set `train.device: cpu`, which maps them from "
            "disk, or shrink them with `tables.dtype: fp16`, `max_rows` or a smaller `dim`."
        )
    return placed


def _resolved(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, room: int
) -> list[Table]:
    placed = {table.name: table for table in tables}
    for table in sorted(tables, key=lambda table: -table.rows * table.dim):
        if table.placement == "auto":
            is_over = _needed(list(placed.values()), optimizer, hardware) > room
            cache = is_over and table.sharding != "data_parallel"
            placed[table.name] = replace(table, placement="cached" if cache else "memory")
    return list(placed.values())


def _remedy(tables: Sequence[Table], optimizer: str, hardware: Hardware, room: int) -> str:
    resident = [table for table in tables if table.placement == "memory"]
    largest = max(resident or tables, key=lambda table: table.rows * table.dim)
    if hardware.device == "cuda" and (not resident or largest.rows < 1000):
        for fraction in _CACHE_FRACTIONS:
            smaller = [replace(table, cache_fraction=fraction) for table in tables]
            if _needed(smaller, optimizer, hardware) <= room:
                return f"Set `tables.cache_fraction: {fraction}`, or use more GPUs."
        return (
            "Even the smallest cache keeps some bytes of every row on the GPU. Use more GPUs, set "
            "`max_rows` or `min_count`, or set `train.device: cpu`."
        )
    if largest.sharding == "data_parallel":
        return f"Set `sharding: row_wise` and `placement: auto` for {largest.name}."
    return f"Set `tables.placement: auto`, or `placement: cached` for {largest.name}."


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"

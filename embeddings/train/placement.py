"""Decides which tables stay in memory, and refuses those that fit nowhere.

It needs only arithmetic, so a job can be refused before TorchRec is imported or a worker starts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from embeddings.tables import Hardware, Shard, Sharding, Table

# With `sharding: auto`, a larger table is always sharded by rows, so no worker holds all of it.
LARGE_BYTES = 64 << 20
_CACHE_FRACTIONS = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)


class DoesNotFitError(ValueError):
    """The tables do not fit in memory. The message names a setting that would make them fit."""


def largest_first(tables: Sequence[Table]) -> list[Table]:
    return sorted(tables, key=lambda table: -table.rows * table.dim)


def default_sharding(table: Table) -> Sharding:
    """Return the sharding to use without TorchRec's planner. Row-wise balances the load best."""
    return "row_wise" if table.sharding == "auto" else table.sharding


def shards_of(
    table: Table, sharding: Sharding, optimizer: str, workers: int, first_rank: int = 0
) -> tuple[Shard, ...]:
    """Return a table's shards, which are all the same size.

    Table-wise and column-wise shards are placed starting from `first_rank`.
    """
    rows = table.rows
    columns = table.dim
    ranks = list(range(workers))
    if sharding == "table_wise":
        ranks = [first_rank]
    elif sharding == "row_wise":
        rows = math.ceil(rows / workers)
    elif sharding == "column_wise":
        # FBGEMM's kernels take columns four at a time.
        shard_count = max(n for n in range(1, workers + 1) if table.dim % (4 * n) == 0)
        columns = table.dim // shard_count
        ranks = [(first_rank + n) % workers for n in range(shard_count)]
    size = table.shard_bytes(optimizer, rows, columns)
    return tuple(Shard(rank, rows, columns, size) for rank in ranks)


def _max_worker_bytes(tables: Sequence[Table], optimizer: str, workers: int, on_card: bool) -> int:
    """Return the bytes on the fullest worker, packing largest table first onto the emptiest."""
    rank_bytes = [0] * workers
    for table in largest_first(tables):
        size_of = table.card_bytes if on_card else table.shard_bytes
        emptiest_rank = rank_bytes.index(min(rank_bytes))
        for shard in shards_of(table, default_sharding(table), optimizer, workers, emptiest_rank):
            rank_bytes[shard.rank] += size_of(optimizer, shard.rows, shard.columns)
    return max(rank_bytes)


def _needed_bytes(tables: Sequence[Table], optimizer: str, hardware: Hardware) -> int:
    """Return the bytes of device memory that the fullest worker needs."""
    if hardware.device == "cuda":
        return _max_worker_bytes(tables, optimizer, hardware.workers, on_card=True)
    # On CPU a cached table is a mapped file, which does not count.
    resident = [table for table in tables if table.placement != "cached"]
    return _max_worker_bytes(resident, optimizer, hardware.workers, on_card=False)


def place(tables: Sequence[Table], optimizer: str, hardware: Hardware) -> list[Table]:
    """Resolve `placement: auto`. The largest tables are cached first, until the rest fit."""
    cuda = hardware.device == "cuda"
    budget_bytes = hardware.gpu_bytes if cuda else hardware.memory_bytes
    placed = _resolve_auto(tables, optimizer, hardware, budget_bytes)
    needed = _needed_bytes(placed, optimizer, hardware)
    if needed > budget_bytes:
        raise DoesNotFitError(
            f"The tables need {size_text(needed)} on a worker that has {size_text(budget_bytes)} "
            f"for them. {_remedy(placed, optimizer, hardware, budget_bytes)}"
        )
    cached = [table for table in placed if table.placement == "cached"]
    host_bytes = _max_worker_bytes(cached, optimizer, hardware.workers, on_card=False)
    if cuda and host_bytes > hardware.memory_bytes:
        raise DoesNotFitError(
            f"The cached tables need {size_text(host_bytes)} of host memory for a worker that has "
            f"{size_text(hardware.memory_bytes)}. Set `train.device: cpu`, which maps them from "
            "disk, or shrink them with `tables.dtype: fp16`, `max_rows` or a smaller `dim`."
        )
    return placed


def _resolve_auto(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, budget_bytes: int
) -> list[Table]:
    placed = {table.name: table for table in tables}
    for table in largest_first(tables):
        if table.placement == "auto":
            is_over = _needed_bytes(list(placed.values()), optimizer, hardware) > budget_bytes
            cache = is_over and table.sharding != "data_parallel"
            placed[table.name] = replace(table, placement="cached" if cache else "memory")
    return list(placed.values())


def _remedy(tables: Sequence[Table], optimizer: str, hardware: Hardware, budget_bytes: int) -> str:
    """Return the advice for a `DoesNotFitError`: a setting that would make the tables fit."""
    resident = [table for table in tables if table.placement == "memory"]
    largest = max(resident or tables, key=lambda table: table.rows * table.dim)
    nothing_left_to_cache = not resident or largest.rows < 1000
    if hardware.device == "cuda" and nothing_left_to_cache:
        for fraction in _CACHE_FRACTIONS:
            smaller = [replace(table, cache_fraction=fraction) for table in tables]
            if _needed_bytes(smaller, optimizer, hardware) <= budget_bytes:
                return f"Set `tables.cache_fraction: {fraction}`, or use more GPUs."
        return (
            "Even the smallest cache keeps some bytes of every row on the GPU. Use more GPUs, set "
            "`max_rows` or `min_count`, or set `train.device: cpu`."
        )
    if largest.sharding == "data_parallel":
        return f"Set `sharding: row_wise` and `placement: auto` for {largest.name}."
    return f"Set `tables.placement: auto`, or `placement: cached` for {largest.name}."


def size_text(size: float) -> str:
    """Format a number of bytes for a message, such as "9.68 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"

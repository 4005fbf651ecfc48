"""Chooses each table's shards with TorchRec's planner."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from embeddings.tables import Hardware, Sharding, Table, TablePlan
from embeddings.train.placement import LARGE_BYTES, place, shards_of

_SMALL_BYTES = 4 << 20


class TableSharder(EmbeddingBagCollectionSharder):
    """The stock sharder withholds row-wise sharding on CPU, where it works as well."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["table_wise", "row_wise", "column_wise", "data_parallel"]


def collection(
    tables: Mapping[str, tuple[Table, int, list[str]]], weighted: bool = False
) -> EmbeddingBagCollection:
    """Unallocated tables, from TorchRec's name for each to (table, rows, feature names)."""
    configs = [
        EmbeddingBagConfig(
            name=name,
            num_embeddings=rows,
            embedding_dim=table.dim,
            feature_names=features,
            data_type=DataType.FP32 if table.dtype == "fp32" else DataType.FP16,
            init_fn=lambda weights: weights,  # rows are filled later, from the seed alone
        )
        for name, (table, rows, features) in tables.items()
    ]
    return EmbeddingBagCollection(configs, is_weighted=weighted, device=torch.device("meta"))


def plan(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, batch_size: int
) -> list[TablePlan]:
    tables = place(tables, optimizer, hardware)
    chosen = _ask_planner(tables, optimizer, hardware, batch_size)
    loads = [0] * hardware.workers
    plans = {}
    for table in sorted(tables, key=lambda table: -table.rows * table.dim):
        spread: Sharding = "row_wise" if table.sharding == "auto" else table.sharding
        sharding, rank = chosen.get(table.name, (spread, loads.index(min(loads))))
        shards = shards_of(table, sharding, optimizer, hardware.workers, rank)
        for shard in shards:
            loads[shard.rank] += shard.bytes
        plans[table.name] = TablePlan(table, sharding, _kernel(table, hardware), shards)
    return [plans[table.name] for table in tables]


def _kernel(table: Table, hardware: Hardware) -> Any:
    if table.sharding == "data_parallel":
        return "dense"
    if table.placement == "cached":
        return "fused_uvm_caching" if hardware.device == "cuda" else "fused_mapped"
    return "fused"


def _choices(table: Table, optimizer: str, workers: int) -> list[str]:
    """`auto` never cuts by columns, which would change what a row-wise optimizer does."""
    if table.sharding != "auto":
        return [table.sharding]
    size = table.shard_bytes(optimizer, table.rows, table.dim)
    if workers == 1 or size < _SMALL_BYTES:
        return ["table_wise"]
    return ["row_wise"] if size > LARGE_BYTES else ["table_wise", "row_wise"]


def _ask_planner(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, batch_size: int
) -> dict[str, tuple[Sharding, int]]:
    """The sharding and first rank of the tables that leave the planner a choice."""
    planned = {
        f"t{number}": table
        for number, table in enumerate(tables)
        if table.sharding in ("auto", "table_wise", "row_wise")
        # The planner would count a mapped file as memory.
        and _kernel(table, hardware) != "fused_mapped"
    }
    if hardware.workers == 1:
        return {t.name: ("table_wise", 0) for t in tables if t.sharding == "auto"}
    if not planned:
        return {}
    constraints = {
        name: ParameterConstraints(
            sharding_types=_choices(table, optimizer, hardware.workers),
            compute_kernels=[_kernel(table, hardware)],
            pooling_factors=[table.ids_per_example],
            cache_params=CacheParams(load_factor=table.cache_fraction),
        )
        for name, table in planned.items()
    }
    planner = EmbeddingShardingPlanner(
        # Left alone, the topology assumes 32 GB a card and 128 GB a host.
        Topology(
            world_size=hardware.workers,
            compute_device=hardware.device,
            hbm_cap=hardware.gpu_bytes,
            ddr_cap=hardware.memory_bytes,
            local_world_size=hardware.workers_per_host or hardware.workers,
        ),
        batch_size=max(1, batch_size // hardware.workers),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0.0),
        stats=[],
    )
    module = collection({name: (table, table.rows, [name]) for name, table in planned.items()})
    sharder = TableSharder()
    try:
        found = planner.plan(module, [sharder]).plan[""]
    except PlannerError:
        # `place` has shown that the tables fit when spread by rows.
        return {}
    return {
        t.name: (found[name].sharding_type, found[name].ranks[0]) for name, t in planned.items()
    }

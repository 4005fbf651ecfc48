"""Chooses each table's shards with TorchRec's planner."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from embeddings.tables import Hardware, Kernel, Sharding, Table, TablePlan
from embeddings.train.placement import (
    LARGE_BYTES,
    default_sharding,
    largest_first,
    place,
    shards_of,
)

_SMALL_BYTES = 4 << 20  # below this, `auto` keeps a table whole


@dataclass(frozen=True)
class _ShardingChoice:
    """How one table is split, and the rank of its first shard."""

    sharding: Sharding
    first_rank: int


class TableSharder(EmbeddingBagCollectionSharder):
    """TorchRec's sharder, plus row-wise sharding on CPU, which works but TorchRec does not list."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["table_wise", "row_wise", "column_wise", "data_parallel"]


def table_config(name: str, table: Table, rows: int, features: list[str]) -> EmbeddingBagConfig:
    """Return TorchRec's config for `table`, under `name`. `rows` may include padding."""
    return EmbeddingBagConfig(
        name=name,
        num_embeddings=rows,
        embedding_dim=table.dim,
        feature_names=features,
        data_type=DataType.FP32 if table.dtype == "fp32" else DataType.FP16,
        init_fn=lambda weights: weights,  # rows are filled later, from the seed alone
    )


def meta_collection(
    configs: list[EmbeddingBagConfig], weighted: bool = False
) -> EmbeddingBagCollection:
    """Return a collection on the meta device: nothing is allocated until it is sharded."""
    return EmbeddingBagCollection(configs, is_weighted=weighted, device=torch.device("meta"))


def plan(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, batch_size: int
) -> list[TablePlan]:
    """Return a plan for each table, in the order of `tables`.

    Tables that TorchRec's planner does not decide go, largest first, to the least loaded rank.
    """
    tables = place(tables, optimizer, hardware)
    choices = _ask_planner(tables, optimizer, hardware, batch_size)
    rank_bytes = [0] * hardware.workers
    plans = {}
    for table in largest_first(tables):
        choice = choices.get(table.name)
        if choice is None:
            emptiest_rank = rank_bytes.index(min(rank_bytes))
            choice = _ShardingChoice(default_sharding(table), emptiest_rank)
        shards = shards_of(table, choice.sharding, optimizer, hardware.workers, choice.first_rank)
        for shard in shards:
            rank_bytes[shard.rank] += shard.bytes
        plans[table.name] = TablePlan(table, choice.sharding, _kernel(table, hardware), shards)
    return [plans[table.name] for table in tables]


def _kernel(table: Table, hardware: Hardware) -> Kernel:
    if table.sharding == "data_parallel":
        return "dense"
    if table.placement == "cached":
        return "fused_uvm_caching" if hardware.device == "cuda" else "fused_mapped"
    return "fused"


def _allowed_shardings(table: Table, optimizer: str, workers: int) -> list[str]:
    """Return the shardings that the planner may choose from.

    `auto` never shards by columns, because that would change the updates of a row-wise optimizer.
    """
    if table.sharding != "auto":
        return [table.sharding]
    size = table.shard_bytes(optimizer, table.rows, table.dim)
    if workers == 1 or size < _SMALL_BYTES:
        return ["table_wise"]
    if size > LARGE_BYTES:
        return ["row_wise"]
    return ["table_wise", "row_wise"]


def _ask_planner(
    tables: Sequence[Table], optimizer: str, hardware: Hardware, batch_size: int
) -> dict[str, _ShardingChoice]:
    """Return the planner's choice by table name. Tables that it does not decide are left out."""
    if hardware.workers == 1:
        whole = _ShardingChoice("table_wise", first_rank=0)
        return {table.name: whole for table in tables if table.sharding == "auto"}
    planned = {
        f"t{number}": table
        for number, table in enumerate(tables)
        if table.sharding in ("auto", "table_wise", "row_wise")
        # The planner would count a mapped file as memory.
        and _kernel(table, hardware) != "fused_mapped"
    }
    if not planned:
        return {}
    constraints = {
        name: ParameterConstraints(
            sharding_types=_allowed_shardings(table, optimizer, hardware.workers),
            compute_kernels=[_kernel(table, hardware)],
            pooling_factors=[table.ids_per_example],
            cache_params=CacheParams(load_factor=table.cache_fraction),
        )
        for name, table in planned.items()
    }
    planner = EmbeddingShardingPlanner(
        # By default the topology assumes 32 GB per GPU and 128 GB per host.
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
    configs = [table_config(name, table, table.rows, [name]) for name, table in planned.items()]
    module = meta_collection(configs)
    sharder = TableSharder()
    try:
        shardings = planner.plan(module, [sharder]).plan[""]  # "" is the root module's path
    except PlannerError:
        # `place` has shown that the tables fit when spread by rows.
        return {}
    return {
        table.name: _ShardingChoice(shardings[name].sharding_type, shardings[name].ranks[0])
        for name, table in planned.items()
    }

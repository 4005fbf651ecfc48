"""One sharded TorchRec collection, made from our plans."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.types import CacheParams, ShardingEnv, ShardMetadata

from embeddings.bags import Bags
from embeddings.tables import Slot, TablePlan
from embeddings.train.planner import TableSharder, collection
from embeddings.train.weights import TablePiece


def module_plan(
    plans: Mapping[str, TablePlan], module: Any, devices: Sequence[torch.device]
) -> Any:
    """TorchRec's form of our plans, by its name for each table. `devices` has each rank's."""
    workers = len(devices)
    makers = {}
    for name, plan in plans.items():
        # Unless told, TorchRec picks the dense kernel, under which the rows never change.
        kernel = "fused" if plan.kernel == "fused_mapped" else plan.kernel
        ranks = [shard.rank for shard in plan.shards]
        if plan.sharding == "table_wise":
            makers[name] = sharding_plan.table_wise(ranks[0], compute_kernel=kernel)
        elif plan.sharding == "row_wise":
            makers[name] = sharding_plan.row_wise(compute_kernel=kernel)
        elif plan.sharding == "column_wise":
            makers[name] = sharding_plan.column_wise(ranks, compute_kernel=kernel)
        else:
            makers[name] = sharding_plan.data_parallel()
    result = sharding_plan.construct_module_sharding_plan(
        module,
        makers,
        sharder=TableSharder(),
        local_size=get_local_size(workers),
        world_size=workers,
        device_type=devices[0].type,
    )
    for name, plan in plans.items():
        if plan.sharding != "data_parallel":
            _place_on_real_devices(result[name], devices)
        if plan.kernel == "fused_uvm_caching":
            fraction = plan.table.cache_fraction
            result[name].cache_params = CacheParams(load_factor=fraction, prefetch_pipeline=True)
    return result


def _place_on_real_devices(sharding: Any, devices: Sequence[torch.device]) -> None:
    """TorchRec takes a rank's card to be its rank modulo the ranks of a host. That is wrong when
    hosts are unevenly filled, or when another job holds a host's first card."""
    sharding.sharding_spec.shards = [
        ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{rank}/{devices[rank]}")
        for shard, rank in zip(sharding.sharding_spec.shards, sharding.ranks, strict=True)
    ]


class ShardedCollection:
    """Tables that travel together: one TorchRec collection."""

    def __init__(
        self,
        plans: Sequence[TablePlan],
        slots: Sequence[Slot],
        devices: Sequence[torch.device],
        parameters: dict[str, Any],
    ) -> None:
        # TorchRec gets numbered names: a user's may hold dots, which modules cannot.
        self.plans = {f"t{number}": plan for number, plan in enumerate(plans)}
        self.slots = [slot for plan in plans for slot in slots if slot.table == plan.table.name]
        self.keys = [f"s{number}" for number in range(len(self.slots))]
        self.weighted = any(slot.weighted for slot in self.slots)
        self._workers = dist.get_world_size()
        self._blocks = {p.table.name: p.shards[0].rows for p in plans if p.sharding == "row_wise"}
        tables = {}
        for name, plan in self.plans.items():
            table = plan.table
            rows = self._blocks.get(table.name, 0) * self._workers or table.rows
            readers = zip(self.keys, self.slots, strict=True)
            tables[name] = (table, rows, [key for key, slot in readers if slot.table == table.name])
        module = collection(tables, self.weighted)
        self.module = TableSharder(fused_params=parameters).shard(
            module,
            module_plan(self.plans, module, devices),
            ShardingEnv.from_process_group(dist.group.WORLD),
            devices[dist.get_rank()],
        )

    def features(self, bags: Mapping[str, Bags], size: int) -> KeyedJaggedTensor:
        """Empty bags pad the batch to `size`, so that every worker sends the same number."""
        lengths = np.zeros((len(self.slots), size), np.int32)
        ids = []
        for number, slot in enumerate(self.slots):
            own = bags[slot.name]
            lengths[number, : len(own)] = own.lengths
            rows = own.ids
            if block := self._blocks.get(slot.table):
                # Rows go by falling count. Dealing them out gives each worker an equal share of
                # the hot ones, together at the front of its shard.
                rows = rows % self._workers * block + rows // self._workers
            ids.append(rows)
        weights = None
        if self.weighted:
            parts = [bags[slot.name].weights_or_ones for slot in self.slots]
            weights = torch.from_numpy(np.concatenate(parts))
        return KeyedJaggedTensor(
            keys=self.keys,
            values=torch.from_numpy(np.concatenate(ids, dtype=np.int64)),
            weights=weights,
            lengths=torch.from_numpy(lengths.ravel()),
            stride=size,
            length_per_key=[len(rows) for rows in ids],
        )

    def kernels(self) -> Iterator[Any]:
        """TorchRec's wrappers of this worker's FBGEMM modules. It has no public way to them."""
        for lookup in self.module._lookups:
            yield from getattr(lookup, "module", lookup)._emb_modules

    def piece(self, config: Any) -> TablePiece:
        plan = self.plans[config.name]
        first, stride, column = 0, 1, 0
        if plan.sharding == "row_wise":
            first, stride = dist.get_rank(), self._workers
        elif plan.sharding == "column_wise":
            column = config.local_metadata.shard_offsets[1]
        rows = len(range(first, plan.table.rows, stride))
        return TablePiece(plan.table.name, first, stride, rows, column, config.local_cols)

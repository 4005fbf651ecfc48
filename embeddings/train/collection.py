"""A sharded TorchRec collection that is built from `TablePlan`s."""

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
from embeddings.train.planner import TableSharder, meta_collection, table_config
from embeddings.train.weights import TablePiece


def module_plan(
    plans: Mapping[str, TablePlan], module: Any, devices: Sequence[torch.device]
) -> Any:
    """Convert `plans`, keyed by TorchRec's table names, to a TorchRec sharding plan.

    `devices` has each rank's device.
    """
    workers = len(devices)
    generators = {}
    for name, plan in plans.items():
        # By default TorchRec picks the dense kernel, under which the rows are never updated.
        kernel = "fused" if plan.kernel == "fused_mapped" else plan.kernel
        ranks = [shard.rank for shard in plan.shards]
        if plan.sharding == "table_wise":
            generators[name] = sharding_plan.table_wise(ranks[0], compute_kernel=kernel)
        elif plan.sharding == "row_wise":
            generators[name] = sharding_plan.row_wise(compute_kernel=kernel)
        elif plan.sharding == "column_wise":
            generators[name] = sharding_plan.column_wise(ranks, compute_kernel=kernel)
        else:
            generators[name] = sharding_plan.data_parallel()
    shardings = sharding_plan.construct_module_sharding_plan(
        module,
        generators,
        sharder=TableSharder(),
        local_size=get_local_size(workers),
        world_size=workers,
        device_type=devices[0].type,
    )
    for name, plan in plans.items():
        if plan.sharding != "data_parallel":
            _place_on_real_devices(shardings[name], devices)
        if plan.kernel == "fused_uvm_caching":
            fraction = plan.table.cache_fraction
            shardings[name].cache_params = CacheParams(load_factor=fraction, prefetch_pipeline=True)
    return shardings


def _place_on_real_devices(sharding: Any, devices: Sequence[torch.device]) -> None:
    """Put each shard on the device that its rank really has.

    TorchRec assumes that a rank's GPU is its rank modulo the ranks per host. That is wrong when
    hosts have different numbers of ranks, or when another job holds a host's first GPU.
    """
    sharding.sharding_spec.shards = [
        ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{rank}/{devices[rank]}")
        for shard, rank in zip(sharding.sharding_spec.shards, sharding.ranks, strict=True)
    ]


class ShardedCollection:
    """A sharded EmbeddingBagCollection: tables whose ids and vectors are exchanged together.

    `keys` has TorchRec's feature name for each of `slots`. Row-wise tables are sharded
    round-robin: row r is on rank r % workers. Frequent ids come first in a table, so each worker
    gets an equal share of the hot rows, at the front of its shard.
    """

    def __init__(
        self,
        plans: Sequence[TablePlan],
        slots: Sequence[Slot],
        devices: Sequence[torch.device],
        fused_parameters: dict[str, Any],
    ) -> None:
        # TorchRec gets numbered names: a user's name may hold dots, and a module's name cannot.
        self.plans = {f"t{number}": plan for number, plan in enumerate(plans)}
        self.slots: list[Slot] = []
        for plan in plans:
            self.slots += [slot for slot in slots if slot.table == plan.table.name]
        self.keys = [f"s{number}" for number in range(len(self.slots))]
        self.weighted = any(slot.weighted for slot in self.slots)
        self._workers = dist.get_world_size()
        self._rows_per_shard = {
            plan.table.name: plan.shards[0].rows for plan in plans if plan.sharding == "row_wise"
        }
        configs = []
        for name, plan in self.plans.items():
            table = plan.table
            rows = table.rows
            if plan.sharding == "row_wise":  # padded, so that all shards are the same size
                rows = self._rows_per_shard[table.name] * self._workers
            keyed_slots = zip(self.keys, self.slots, strict=True)
            features = [key for key, slot in keyed_slots if slot.table == table.name]
            configs.append(table_config(name, table, rows, features))
        module = meta_collection(configs, self.weighted)
        self.module = TableSharder(fused_params=fused_parameters).shard(
            module,
            module_plan(self.plans, module, devices),
            ShardingEnv.from_process_group(dist.group.WORLD),
            devices[dist.get_rank()],
        )

    def features(self, bags: Mapping[str, Bags], size: int) -> KeyedJaggedTensor:
        """Return the batch as TorchRec's input, padded with empty bags to `size` examples.

        The padding makes every worker send the same number of examples.
        """
        lengths = np.zeros((len(self.slots), size), np.int32)
        ids = []
        for number, slot in enumerate(self.slots):
            slot_bags = bags[slot.name]
            lengths[number, : len(slot_bags)] = slot_bags.lengths
            rows = slot_bags.ids
            rows_per_shard = self._rows_per_shard.get(slot.table)
            if rows_per_shard:
                # TorchRec gives each rank a contiguous block. This renumbering is round-robin.
                ranks = rows % self._workers
                rows = ranks * rows_per_shard + rows // self._workers
            ids.append(rows)
        weights = None
        if self.weighted:
            slot_weights = [bags[slot.name].weights_or_ones for slot in self.slots]
            weights = torch.from_numpy(np.concatenate(slot_weights))
        return KeyedJaggedTensor(
            keys=self.keys,
            values=torch.from_numpy(np.concatenate(ids, dtype=np.int64)),
            weights=weights,
            lengths=torch.from_numpy(lengths.ravel()),
            stride=size,
            length_per_key=[len(rows) for rows in ids],
        )

    def kernels(self) -> Iterator[Any]:
        """Yield TorchRec's wrappers of this worker's FBGEMM modules. TorchRec has no API for it."""
        for lookup in self.module._lookups:
            # DistributedDataParallel wraps the lookup of replicated tables.
            unwrapped = getattr(lookup, "module", lookup)
            yield from unwrapped._emb_modules

    def piece(self, config: Any) -> TablePiece:
        """Return the rows and columns that the local shard with TorchRec's `config` holds."""
        plan = self.plans[config.name]
        first = 0
        stride = 1
        column = 0
        if plan.sharding == "row_wise":
            first = dist.get_rank()
            stride = self._workers
        elif plan.sharding == "column_wise":
            _, column = config.local_metadata.shard_offsets
        rows = len(range(first, plan.table.rows, stride))
        return TablePiece(plan.table.name, first, stride, rows, column, config.local_cols)

"""Tables sharded over a process group by TorchRec, and updated by FBGEMM during backward."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UVMCacheStatsIndex
from torchrec import KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.types import CacheParams, ShardingEnv

from embeddings.bags import Bags
from embeddings.mapped import HostBuffers, mapped_buffer
from embeddings.optimizers import fused_parameters, replica_step
from embeddings.planner import Sharder, collection
from embeddings.tables import STATES, Optimizer, Slot, TablePlan
from embeddings.weights import LocalShard, Piece

# How much of a mapped table stays in memory: a share of each, and a cap for all on a worker.
_HOT_SHARE, _HOT_BYTES = 0.2, 400 << 20


@dataclass(frozen=True)
class Staged:
    """A batch whose ids are on their way to the workers that hold their rows."""

    bags: Mapping[str, Bags]
    size: int
    requests: list[tuple[Any, Any]]  # per group: TorchRec's context and its pending ids


def module_plan(plans: Mapping[str, TablePlan], module: Any, workers: int, device: str) -> Any:
    """TorchRec's form of our plans, by its name for each table."""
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
        sharder=Sharder(),
        local_size=get_local_size(workers),
        world_size=workers,
        device_type=device,
    )
    for name, plan in plans.items():
        if plan.kernel == "fused_uvm_caching":
            fraction = plan.table.cache_fraction
            result[name].cache_params = CacheParams(load_factor=fraction, prefetch_pipeline=True)
    return result


class _Group:
    """Tables that travel together: one TorchRec collection."""

    def __init__(
        self,
        plans: Sequence[TablePlan],
        slots: Sequence[Slot],
        device: torch.device,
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
        self.module = Sharder(fused_params=parameters).shard(
            module,
            module_plan(self.plans, module, self._workers, device.type),
            ShardingEnv.from_process_group(dist.group.WORLD),
            device,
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

    def piece(self, config: Any) -> Piece:
        plan = self.plans[config.name]
        first, stride, column = 0, 1, 0
        if plan.sharding == "row_wise":
            first, stride = dist.get_rank(), self._workers
        elif plan.sharding == "column_wise":
            column = config.local_metadata.shard_offsets[1]
        rows = len(range(first, plan.table.rows, stride))
        return Piece(plan.table.name, first, stride, rows, column, config.local_cols)


class ShardedTables:
    """Every worker calls each method at the same point. Ids are row numbers, 0 the fallback."""

    def __init__(
        self,
        plans: Sequence[TablePlan],
        slots: Sequence[Slot],
        optimizer: Optimizer,
        epsilon: float,
        device: torch.device,
        scratch: Path,
    ) -> None:
        # The loss is a sum over the global batch; TorchRec would divide by the worker count.
        set_gradient_division(False)
        self.slots, self._device = list(slots), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._rate, self._epsilon = 0.0, epsilon
        self._groups = [
            _Group(
                members,
                slots,
                device,
                _parameters(members, plans, optimizer, scratch) | {"eps": epsilon},
            )
            for members in _grouped(plans, slots)
        ]
        self.shards: list[LocalShard] = []
        self.fused: list[Any] = []
        self._replicas: list[tuple[Any, list[LocalShard]]] = []
        for group in self._groups:
            for kernel in group.kernels():
                self._adopt(group, kernel, optimizer)
        self._caches = [kernel for kernel in self.fused if kernel.lxu_cache_weights.numel()]

    def _adopt(self, group: _Group, kernel: Any, optimizer: Optimizer) -> None:
        module = kernel.emb_module
        weights = [tensor.detach() for tensor in module.split_embedding_weights()]
        replica = not hasattr(module, "split_optimizer_states")
        if replica:
            kinds = STATES[optimizer]
            states = [[w.new_zeros(w.shape[: 2 - per_row]) for per_row in kinds] for w in weights]
        else:
            states = module.split_optimizer_states() if STATES[optimizer] else [[]] * len(weights)
        shards = []
        for config, own, state in zip(kernel.config.embedding_tables, weights, states, strict=True):
            piece = group.piece(config)
            shards.append(
                LocalShard(piece, [part[: piece.rows] for part in (own, *state)], replica)
            )
        self.shards += shards
        if replica:
            self._replicas.append((module, shards))
        else:
            self.fused.append(module)

    def stage(self, bags: Mapping[str, Bags], size: int) -> Staged:
        """Start sending a batch's ids. Call it a step ahead, so that it overlaps with compute."""
        requests = []
        for group in self._groups:
            context = group.module.create_context()
            features = group.features(bags, size)
            features = features if self._stream is None else features.to(self._device)
            pending = group.module.input_dist(context, features).wait()
            if any(plan.kernel == "fused_uvm_caching" for plan in group.plans.values()):
                pending = self._prefetch(group, context, pending)
            requests.append((context, pending))
        return Staged(bags, size, requests)

    def _prefetch(self, group: _Group, context: Any, pending: Any) -> Any:
        """Fill the UVM cache on a side stream, while the batch before this one computes."""
        assert self._stream is not None
        ids, main = pending.wait(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            ids.record_stream(self._stream)
            group.module.prefetch(ids, forward_stream=main, ctx=context)
        return ids

    def lookup(self, staged: Staged) -> torch.Tensor:
        """[size, sum of the slots' dims]. Its backward pass updates the fused tables."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        outputs = []
        for group, (context, ids) in zip(self._groups, staged.requests, strict=True):
            ids = ids.wait() if hasattr(ids, "wait") else ids
            outputs.append(group.module.compute_and_output_dist(context, ids))
        sums: dict[str, torch.Tensor] = {}
        for group, output in zip(self._groups, outputs, strict=True):
            vectors = output.wait().to_dict()
            sums |= {
                slot.name: vectors[key] for slot, key in zip(group.slots, group.keys, strict=True)
            }
        columns = []
        for slot in self.slots:
            column = sums[slot.name]
            if slot.pooling != "sum":
                # Divided here, because a shard sees only its own part of a bag.
                scale = np.ones((staged.size, 1), np.float32)
                bags = staged.bags[slot.name]
                scale[: len(bags), 0] = slot.scale(bags.lengths)
                column = column * torch.from_numpy(scale).to(self._device)
            columns.append(column)
        return (
            torch.cat(columns, 1) if columns else torch.zeros(staged.size, 0, device=self._device)
        )

    def read(self, bags: Mapping[str, Bags], size: int) -> torch.Tensor:
        """A lookup that changes nothing."""
        with torch.no_grad():
            pooled = self.lookup(self.stage(bags, size))
        for module in self._caches:  # else it is backward that unlocks prefetched cache lines
            module.lxu_cache_locking_counter.zero_()
        return pooled

    def set_rate(self, rate: float) -> None:
        if rate != self._rate or not rate:
            self._rate = rate
            for module in self.fused:
                module.set_learning_rate(rate)

    def set_step(self, step: int) -> None:
        """Adam and LAMB correct their bias by the step count."""
        for module in self.fused:
            module.set_optimizer_step(step)
            module.iter_cpu.fill_(step)

    def step_replicas(self) -> None:
        """After backward: update the tables that no fused kernel has updated."""
        for module, shards in self._replicas:
            # DistributedDataParallel has averaged what should be a sum.
            gradients = module.weights.grad * dist.get_world_size()
            module.weights.grad = None
            sizes = [shard.parts[0].numel() for shard in shards]
            for shard, gradient in zip(shards, gradients.split(sizes), strict=True):
                replica_step(
                    shard.parts, gradient.view_as(shard.parts[0]), self._rate, self._epsilon
                )

    def flush(self) -> None:
        """Write UVM caches back, so that `shards` hold the current rows."""
        for module in self._caches:
            module.flush()

    def cache_hit_rate(self) -> float | None:
        if not self._caches:
            return None
        stats = torch.stack([own.get_uvm_cache_stats() for own in self._caches]).sum(0).tolist()
        asked = stats[UVMCacheStatsIndex.num_unique_indices]
        return 1 - stats[UVMCacheStatsIndex.num_unique_misses] / asked if asked else None


def _grouped(plans: Sequence[TablePlan], slots: Sequence[Slot]) -> list[list[TablePlan]]:
    """A collection is weighted or not as a whole, and a mapped buffer serves one table."""
    groups: dict[object, list[TablePlan]] = {}
    for plan in plans:
        if readers := [slot for slot in slots if slot.table == plan.table.name]:
            own = plan.table.name if plan.kernel == "fused_mapped" else None
            key = (any(slot.weighted for slot in readers), plan.placement, own)
            groups.setdefault(key, []).append(plan)
    return list(groups.values())


def _parameters(
    members: Sequence[TablePlan], plans: Sequence[TablePlan], optimizer: Optimizer, scratch: Path
) -> dict[str, Any]:
    plan, rank = members[0], dist.get_rank()
    parameters = fused_parameters(optimizer, uvm_cache=plan.kernel == "fused_uvm_caching")
    count = sum(shard.rows * shard.columns for shard in plan.shards if shard.rank == rank)
    if plan.kernel == "fused_mapped" and count:
        mapped = [p for p in plans if p.kernel == "fused_mapped"]
        total = sum(shard.bytes for p in mapped for shard in p.shards if shard.rank == rank)
        share = min(_HOT_SHARE, _HOT_BYTES / total)
        types = {"weights": torch.float32 if plan.table.dtype == "fp32" else torch.float16}
        if STATES[optimizer] == (False,):
            types["momentum1"] = torch.float32
        parameters["preallocated_host_buffers"] = HostBuffers(
            (name, mapped_buffer(scratch, count, dtype, int(share * count * dtype.itemsize)))
            for name, dtype in types.items()
        )
    return parameters

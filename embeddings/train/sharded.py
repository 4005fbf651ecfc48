"""Tables sharded over a process group by TorchRec, and updated by FBGEMM during backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UVMCacheStatsIndex
from torchrec.distributed.comm_ops import set_gradient_division

from embeddings.bags import Bags
from embeddings.tables import STATES, Optimizer, Slot, TablePlan, state_shape
from embeddings.train.collection import ShardedCollection
from embeddings.train.mapped import HostBuffers, mapped_buffer
from embeddings.train.optimizers import fused_parameters, replica_step
from embeddings.train.prefetch import PrefetchStream
from embeddings.train.single_rank import SingleRankLookup
from embeddings.train.weights import LocalShard

# A worker keeps this fraction of each mapped table in memory, up to _HOT_BYTES for all of them.
_HOT_SHARE = 0.2
_HOT_BYTES = 400 << 20


@dataclass(slots=True)
class _InputDist:
    """TorchRec's all-to-all exchange of one collection's ids, once it has been started."""

    context: Any
    ids: Any  # an awaitable, or the ids themselves if a cache prefetch has waited for them


@dataclass(frozen=True)
class StagedLookup:
    """A batch whose ids are on their way to the workers that hold their rows."""

    bags: Mapping[str, Bags]
    size: int
    requests: list[Any]  # per collection: an _InputDist, or on a single rank its KernelInputs
    cache_fills: list[torch.cuda.Event]


class ShardedTables:
    """This worker's part of all tables in training: their lookups and their optimizer steps.

    Every worker must call each method at the same point. Ids are row numbers, and row 0 is the
    fallback. `shards` has the rows that this worker holds, and `fused` has the FBGEMM modules that
    update them.
    """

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
        self.slots = list(slots)
        self._device = device
        devices = [device] * dist.get_world_size()
        if len(devices) > 1:
            dist.all_gather_object(devices, device)
        self._rate = 0.0
        self._epsilon = epsilon
        self._groups = [
            ShardedCollection(
                group_plans,
                slots,
                devices,
                _kernel_parameters(group_plans, plans, optimizer, scratch) | {"eps": epsilon},
            )
            for group_plans in _split_into_collections(plans, slots)
        ]
        self._single_rank = {
            group: SingleRankLookup(group)
            for group in self._groups
            if _needs_no_exchange(group, device)
        }
        self.shards: list[LocalShard] = []
        self.fused: list[Any] = []
        self._replicas: list[tuple[Any, list[LocalShard]]] = []
        for group in self._groups:
            for kernel in group.kernels():
                self._register_kernel(group, kernel, optimizer)
        self._caches = [module for module in self.fused if module.lxu_cache_weights.numel()]

    def _register_kernel(self, group: ShardedCollection, kernel: Any, optimizer: Optimizer) -> None:
        """Add a kernel's tables to `shards`, as views of its weights and optimizer state."""
        module = kernel.emb_module
        is_replica = not hasattr(module, "split_optimizer_states")  # a dense kernel has none
        weights = [tensor.detach() for tensor in module.split_embedding_weights()]
        if is_replica:
            states = [_zero_states(table_weights, optimizer) for table_weights in weights]
        elif STATES[optimizer]:
            states = module.split_optimizer_states()
        else:
            states = [[] for _ in weights]
        configs = kernel.config.embedding_tables
        shards = []
        for config, table_weights, table_states in zip(configs, weights, states, strict=True):
            piece = group.piece(config)
            # A row-wise shard may end in padding.
            parts = [tensor[: piece.rows] for tensor in (table_weights, *table_states)]
            shards.append(LocalShard(piece, parts, is_replica))
        self.shards += shards
        if is_replica:
            self._replicas.append((module, shards))
        else:
            self.fused.append(module)

    def stage(self, bags: Mapping[str, Bags], size: int) -> StagedLookup:
        """Start sending a batch's ids. Call it a step ahead, so that it overlaps with compute."""
        requests: list[Any] = []
        cache_fills = []
        for group in self._groups:
            if group in self._single_rank:
                requests.append(self._single_rank[group].inputs(bags, size))
                continue
            context = group.module.create_context()
            features = group.features(bags, size)
            if self._device.type != "cpu":
                features = features.to(self._device)
            # There are two exchanges to wait for: of the sizes, and then of the ids.
            ids = group.module.input_dist(context, features).wait()
            if any(plan.kernel == "fused_uvm_caching" for plan in group.plans.values()):
                ids = ids.wait()
                cache_fills.append(self._fill_cache(group, context, ids))
            requests.append(_InputDist(context, ids))
        return StagedLookup(bags, size, requests, cache_fills)

    def _fill_cache(self, group: ShardedCollection, context: Any, ids: Any) -> torch.cuda.Event:
        def fill(stream: torch.cuda.Stream, compute: torch.cuda.Stream) -> None:
            ids.record_stream(stream)
            group.module.prefetch(ids, forward_stream=compute, ctx=context)

        return self._prefetch.start(fill)

    @cached_property
    def _prefetch(self) -> PrefetchStream:
        return PrefetchStream(self._device)

    def lookup(self, staged: StagedLookup) -> torch.Tensor:
        """Return pooled vectors, [size, sum of the slots' dims]. Backward updates fused tables."""
        for filled in staged.cache_fills:
            self._prefetch.wait_for(filled)
        sums = self._sum_bags(staged)
        columns = []
        for slot in self.slots:
            column = sums[slot.name]
            if slot.pooling != "sum":
                # Take the mean here, because a shard sees only its own part of a bag.
                scale = np.ones((staged.size, 1), np.float32)
                bags = staged.bags[slot.name]
                scale[: len(bags), 0] = slot.scale(bags.lengths)
                column = column * torch.from_numpy(scale).to(self._device)
            columns.append(column)
        if not columns:
            return torch.zeros(staged.size, 0, device=self._device)
        return torch.cat(columns, 1)

    def _sum_bags(self, staged: StagedLookup) -> dict[str, torch.Tensor]:
        """Return each slot's sums, [size, dim]. All exchanges start before any is awaited."""
        sums: dict[str, torch.Tensor] = {}
        pending_outputs = {}
        for group, request in zip(self._groups, staged.requests, strict=True):
            if group in self._single_rank:
                sums |= self._single_rank[group].look_up(request)
            else:
                ids = request.ids.wait() if hasattr(request.ids, "wait") else request.ids
                pending_outputs[group] = group.module.compute_and_output_dist(request.context, ids)
        for group, output in pending_outputs.items():
            vectors = output.wait().to_dict()
            for slot, key in zip(group.slots, group.keys, strict=True):
                sums[slot.name] = vectors[key]
        return sums

    def read(self, bags: Mapping[str, Bags], size: int) -> torch.Tensor:
        """Look up pooled vectors without changing the tables or the optimizer's step count."""
        step = int(self.fused[0].iter_cpu) if self.fused else 0
        with torch.no_grad():
            pooled = self.lookup(self.stage(bags, size))
        self.set_step(step)  # FBGEMM counts every forward pass as a step
        # Prefetching locks cache lines until a backward pass, and none follows here.
        for module in self._caches:
            module.lxu_cache_locking_counter.zero_()
        return pooled

    def set_rate(self, rate: float) -> None:
        """Set the learning rate."""
        # `_rate` starts at 0 while the kernels start at FBGEMM's default, so 0 is always passed on.
        if rate != self._rate or rate == 0:
            self._rate = rate
            for module in self.fused:
                module.set_learning_rate(rate)

    def set_step(self, step: int) -> None:
        """Set the optimizer's step count, which Adam and LAMB use for bias correction."""
        for module in self.fused:
            module.set_optimizer_step(step)
            module.iter_cpu.fill_(step)

    def step_replicas(self) -> None:
        """Update the replicated tables, which have no fused kernel. Call it after backward."""
        for module, shards in self._replicas:
            # DistributedDataParallel has averaged what should be a sum.
            gradients = module.weights.grad * dist.get_world_size()
            module.weights.grad = None
            sizes = [shard.weights.numel() for shard in shards]
            for shard, flat_gradient in zip(shards, gradients.split(sizes), strict=True):
                gradient = flat_gradient.view_as(shard.weights)
                replica_step(shard.parts, gradient, self._rate, self._epsilon)

    def flush(self) -> None:
        """Write UVM caches back, so that `shards` hold the current rows."""
        for module in self._caches:
            module.flush()

    def cache_hit_rate(self) -> float | None:
        """Return the UVM caches' hit rate over each batch's distinct ids, or None if unused."""
        if not self._caches:
            return None
        stats_by_cache = [module.get_uvm_cache_stats() for module in self._caches]
        stats = torch.stack(stats_by_cache).sum(0).tolist()
        lookups = stats[UVMCacheStatsIndex.num_unique_indices]
        if not lookups:
            return None
        return 1 - stats[UVMCacheStatsIndex.num_unique_misses] / lookups


def _zero_states(weights: torch.Tensor, optimizer: Optimizer) -> list[torch.Tensor]:
    rows, columns = weights.shape
    return [weights.new_zeros(state_shape(rows, columns, per_row)) for per_row in STATES[optimizer]]


def _needs_no_exchange(group: ShardedCollection, device: torch.device) -> bool:
    is_whole = all(plan.sharding == "table_wise" for plan in group.plans.values())
    return is_whole and device.type == "cpu" and dist.get_world_size() == 1


def _split_into_collections(
    plans: Sequence[TablePlan], slots: Sequence[Slot]
) -> list[list[TablePlan]]:
    """Split the tables into collections, leaving out those that no slot reads.

    The tables of a collection are all weighted or all unweighted, and share one placement and one
    set of kernel parameters. A mapped buffer is such a parameter and serves one table, so each
    mapped table gets a collection of its own.
    """
    groups: dict[object, list[TablePlan]] = {}
    for plan in plans:
        table_slots = [slot for slot in slots if slot.table == plan.table.name]
        if not table_slots:
            continue
        is_weighted = any(slot.weighted for slot in table_slots)
        mapped_name = plan.table.name if plan.kernel == "fused_mapped" else None
        groups.setdefault((is_weighted, plan.placement, mapped_name), []).append(plan)
    return list(groups.values())


def _kernel_parameters(
    group_plans: Sequence[TablePlan],
    all_plans: Sequence[TablePlan],
    optimizer: Optimizer,
    scratch: Path,
) -> dict[str, Any]:
    """Return one collection's fused parameters. For a mapped table, also create its buffers."""
    plan = group_plans[0]
    rank = dist.get_rank()
    parameters = fused_parameters(optimizer, uvm_cache=plan.kernel == "fused_uvm_caching")
    value_count = sum(shard.rows * shard.columns for shard in plan.shards if shard.rank == rank)
    if plan.kernel != "fused_mapped" or not value_count:
        return parameters

    dtypes = {"weights": torch.float32 if plan.table.dtype == "fp32" else torch.float16}
    # Adagrad's state is as large as the weights. Row-wise state is small, and stays in memory.
    if STATES[optimizer] == (False,):
        dtypes["momentum1"] = torch.float32
    hot_share = _hot_share(all_plans, rank)
    buffers = HostBuffers()
    for name, dtype in dtypes.items():
        hot_bytes = int(hot_share * value_count * dtype.itemsize)
        buffers[name] = mapped_buffer(scratch, value_count, dtype, hot_bytes)
    parameters["preallocated_host_buffers"] = buffers
    return parameters


def _hot_share(plans: Sequence[TablePlan], rank: int) -> float:
    """Return the fraction of each mapped table that `rank` keeps in memory."""
    mapped_bytes = 0
    for plan in plans:
        if plan.kernel == "fused_mapped":
            mapped_bytes += sum(shard.bytes for shard in plan.shards if shard.rank == rank)
    return min(_HOT_SHARE, _HOT_BYTES / mapped_bytes)

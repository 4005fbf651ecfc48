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
from embeddings.tables import STATES, Optimizer, Slot, TablePlan
from embeddings.train.collection import ShardedCollection
from embeddings.train.mapped import HostBuffers, mapped_buffer
from embeddings.train.optimizers import fused_parameters, replica_step
from embeddings.train.prefetch import PrefetchStream
from embeddings.train.single_rank import SingleRankLookup
from embeddings.train.weights import LocalShard

# How much of a mapped table stays in memory: a share of each, and a cap for all on a worker.
_HOT_SHARE, _HOT_BYTES = 0.2, 400 << 20


@dataclass(frozen=True)
class StagedLookup:
    """A batch whose ids are on their way to the workers that hold their rows."""

    bags: Mapping[str, Bags]
    size: int
    requests: list[Any]  # per group: the kernels' inputs, or TorchRec's context and pending ids
    cache_fills: list[torch.cuda.Event]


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
        devices = [device] * dist.get_world_size()
        if len(devices) > 1:
            dist.all_gather_object(devices, device)
        self._rate, self._epsilon = 0.0, epsilon
        self._groups = [
            ShardedCollection(
                members,
                slots,
                devices,
                _parameters(members, plans, optimizer, scratch) | {"eps": epsilon},
            )
            for members in _grouped(plans, slots)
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
                self._adopt(group, kernel, optimizer)
        self._caches = [kernel for kernel in self.fused if kernel.lxu_cache_weights.numel()]

    def _adopt(self, group: ShardedCollection, kernel: Any, optimizer: Optimizer) -> None:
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
            features = features if self._device.type == "cpu" else features.to(self._device)
            pending = group.module.input_dist(context, features).wait()
            if any(plan.kernel == "fused_uvm_caching" for plan in group.plans.values()):
                pending = pending.wait()
                cache_fills.append(self._fill_cache(group, context, pending))
            requests.append((context, pending))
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
        """[size, sum of the slots' dims]. Its backward pass updates the fused tables."""
        for filled in staged.cache_fills:
            self._prefetch.wait_for(filled)
        sums: dict[str, torch.Tensor] = {}
        outputs = {}
        for group, request in zip(self._groups, staged.requests, strict=True):
            if group in self._single_rank:
                sums |= self._single_rank[group].look_up(request)
            else:
                context, ids = request
                ids = ids.wait() if hasattr(ids, "wait") else ids
                outputs[group] = group.module.compute_and_output_dist(context, ids)
        for group, output in outputs.items():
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
        step = int(self.fused[0].iter_cpu) if self.fused else 0
        with torch.no_grad():
            pooled = self.lookup(self.stage(bags, size))
        self.set_step(step)  # FBGEMM counts every forward pass as a step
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


def _needs_no_exchange(group: ShardedCollection, device: torch.device) -> bool:
    is_whole = all(plan.sharding == "table_wise" for plan in group.plans.values())
    return is_whole and device.type == "cpu" and dist.get_world_size() == 1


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

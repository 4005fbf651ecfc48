"""Lookups for a job with one rank on CPU, which call FBGEMM's fused kernels directly.

TorchRec still places the tables and builds the kernels. Its input and output distribution is
skipped: one rank has nothing to exchange, and that Python code would take longer than a small
network does.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags, offsets_of
from embeddings.tables import Slot
from embeddings.train.collection import ShardedCollection


@dataclass(frozen=True)
class KernelInput:
    """The bags of one kernel's slots, slot after slot, in FBGEMM's CSR layout."""

    ids: Tensor
    offsets: Tensor
    """[slots * batch size + 1]"""
    weights: Tensor | None


class SingleRankLookup:
    """Pools the bags of a collection whose tables are all whole, and on this rank."""

    def __init__(self, group: ShardedCollection) -> None:
        self._is_weighted = group.weighted
        slot_of_key = dict(zip(group.keys, group.slots, strict=True))
        self._kernels = [kernel.emb_module for kernel in group.kernels()]
        self._slots_of_kernel = [
            [slot_of_key[key] for key in kernel.config.feature_names()]
            for kernel in group.kernels()
        ]

    def inputs(self, bags: Mapping[str, Bags], size: int) -> list[KernelInput]:
        """Return the input of each kernel. Empty bags pad every slot to `size`."""
        return [self._input(slots, bags, size) for slots in self._slots_of_kernel]

    def _input(self, slots: list[Slot], bags: Mapping[str, Bags], size: int) -> KernelInput:
        bags_by_slot = [bags[slot.name] for slot in slots]
        lengths = np.zeros((len(slots), size), np.int64)
        for slot_lengths, slot_bags in zip(lengths, bags_by_slot, strict=True):
            # `Bags.lengths` would allocate an array of ones for bags without offsets.
            slot_lengths[: len(slot_bags)] = 1 if slot_bags.offsets is None else slot_bags.lengths
        ids = np.concatenate([slot_bags.ids for slot_bags in bags_by_slot], dtype=np.int64)
        weights = None
        if self._is_weighted:
            slot_weights = [slot_bags.weights_or_ones for slot_bags in bags_by_slot]
            weights = torch.from_numpy(np.concatenate(slot_weights))
        offsets = offsets_of(lengths.ravel())
        return KernelInput(torch.from_numpy(ids), torch.from_numpy(offsets), weights)

    def look_up(self, inputs: list[KernelInput]) -> dict[str, Tensor]:
        """Return each slot's sums, [size, dim]."""
        sums = {}
        for kernel, slots, batch in zip(self._kernels, self._slots_of_kernel, inputs, strict=True):
            pooled = kernel(batch.ids, batch.offsets, batch.weights)
            columns = pooled.split([slot.dim for slot in slots], 1)
            for slot, column in zip(slots, columns, strict=True):
                sums[slot.name] = column
        return sums

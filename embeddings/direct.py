"""A short way to whole tables on one machine's CPUs.

TorchRec places the tables and builds their kernels. Its general exchange takes five collectives
and much Python a step, which on CPU is more than a small network costs. This takes three swaps.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embeddings.bags import Bags, offsets_of
from embeddings.group import Group
from embeddings.mesh import Mesh

_Input = tuple[Tensor, Tensor, Tensor | None]  # a kernel's ids, offsets and weights


class _Swap(torch.autograd.Function):
    """From this rank's columns of every rank's rows, to every rank's columns of its own rows."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, mesh: Mesh, widths: list[int]) -> tuple[Tensor, ...]:
        context.mesh, context.shape = mesh, vectors.shape
        size = len(vectors) // mesh.size
        found = mesh.swap([*vectors.numpy().reshape(mesh.size, size, vectors.shape[1])])
        pairs = zip(found, widths, strict=True)
        return tuple(torch.from_numpy(own.reshape(size, width)) for own, width in pairs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        found = np.concatenate(context.mesh.swap([own.numpy() for own in gradients]))
        return torch.from_numpy(found).view(context.shape), None, None


class Direct:
    def __init__(self, group: Group, mesh: Mesh) -> None:
        self._mesh, self._weighted = mesh, group.weighted
        by_key, kernels = dict(zip(group.keys, group.slots, strict=True)), list(group.kernels())
        self._kernels = [(own.emb_module, own.config.num_features()) for own in kernels]
        held = [by_key[key] for own in kernels for key in own.config.feature_names()]
        self._held = [held] * mesh.size
        """By rank, the slots that it serves, in the order of its kernels' columns."""
        if mesh.size > 1:
            dist.all_gather_object(self._held, held)

    def send(self, bags: Mapping[str, Bags], size: int) -> list[_Input]:
        mesh, count = self._mesh, len(self._held[self._mesh.rank])
        wanted = [[bags[slot.name] for slot in slots] for slots in self._held]
        messages = mesh.swap([_message(own, size) for own in wanted])
        lengths = np.stack([own[: count * size].reshape(count, size) for own in messages], 1)
        totals = lengths.sum(axis=2)
        ids = _by_slot([own[count * size :] for own in messages], totals)
        weights = None
        if self._weighted:
            none = np.empty(0, np.float32)
            parts = [np.concatenate([none, *(b.weights_or_ones for b in own)]) for own in wanted]
            weights = _by_slot(mesh.swap(parts), totals)
        inputs, start = [], 0
        for _, slots in self._kernels:
            own = slice(start, start := start + slots)
            offsets = torch.from_numpy(offsets_of(lengths[own].ravel()))
            inputs.append((_joined(ids[own]), offsets, _joined(weights[own]) if weights else None))
        return inputs

    def look_up(self, inputs: list[_Input], size: int) -> dict[str, Tensor]:
        """Each slot's sums, [size, dim]."""
        outputs = [kernel(*own) for (kernel, _), own in zip(self._kernels, inputs, strict=True)]
        # A rank without tables still takes part in the backward swap.
        outputs = outputs or [torch.zeros(size * self._mesh.size, 0, requires_grad=True)]
        blocks = [outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)]
        dims = [[slot.dim for slot in slots] for slots in self._held]
        if self._mesh.size > 1:
            blocks = _Swap.apply(blocks[0], self._mesh, [sum(own) for own in dims])
        return {
            slot.name: column
            for block, slots, own in zip(blocks, self._held, dims, strict=True)
            if slots
            for slot, column in zip(slots, block.split(own, 1), strict=True)
        }


def _message(bags: Sequence[Bags], size: int) -> np.ndarray:
    """Every slot's lengths, padded with empty bags to `size`, and then their ids."""
    lengths = np.zeros((len(bags), size), np.int64)
    for row, own in zip(lengths, bags, strict=True):
        row[: len(own)] = 1 if own.offsets is None else own.lengths
    return np.concatenate([lengths.ravel(), *(own.ids for own in bags)])


def _by_slot(messages: list[np.ndarray], totals: np.ndarray) -> list[list[np.ndarray]]:
    """For each slot, each sender's part. `totals` is [slots, senders]."""
    ends = totals.cumsum(axis=0)
    return [
        [message[start:stop] for message, start, stop in zip(messages, *spans, strict=True)]
        for spans in zip((ends - totals).tolist(), ends.tolist(), strict=True)
    ]


def _joined(parts: list[list[np.ndarray]]) -> Tensor:
    return torch.from_numpy(np.concatenate([part for own in parts for part in own]))

"""Building blocks of the networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from recommender.models.neural.onednn import Linear


class Mlp(nn.Module):
    """Linear layers, each followed by a ReLU. `width` is that of its output."""

    def __init__(self, width: int, layers: Sequence[int]) -> None:
        super().__init__()
        widths = [width, *layers]
        self.layers = nn.ModuleList(Linear(before, after) for before, after in pairwise(widths))
        self.width = widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, relu=True)
        return x


class FieldProjection(nn.Module):
    """Maps [rows, sum of the slots' dims] to [rows, slots, dim], projecting slots of other dims."""

    def __init__(self, slot_dims: Sequence[int], dim: int) -> None:
        super().__init__()
        self._slot_dims = list(slot_dims)
        self._dim = dim
        self.maps = nn.ModuleList(
            nn.Identity() if slot_dim == dim else nn.Linear(slot_dim, dim, bias=False)
            for slot_dim in slot_dims
        )

    def forward(self, pooled: Tensor) -> Tensor:
        if any(slot_dim != self._dim for slot_dim in self._slot_dims):
            parts = zip(self.maps, pooled.split(self._slot_dims, 1), strict=True)
            pooled = torch.cat([project(part) for project, part in parts], 1)
        return pooled.reshape(len(pooled), len(self._slot_dims), self._dim)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Tower(nn.Module):
    """The sum of the slots' vectors, plus what the numbers and any hidden layers add."""

    def __init__(
        self, slot_dims: Sequence[int], numbers: int, dim: int, layers: Sequence[int]
    ) -> None:
        super().__init__()
        self.dim = dim
        self.fields = FieldProjection(slot_dims, dim)
        self.numbers = _zeroed(nn.Linear(2 * numbers, dim, bias=False)) if numbers else None
        self.deep = None
        if layers:
            hidden = Mlp(sum(slot_dims) + 2 * numbers, layers)
            self.deep = nn.Sequential(hidden, _zeroed(nn.Linear(hidden.width, dim)))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the tower's vectors, [rows, dim]."""
        vectors: Tensor = self.fields(pooled).sum(1)
        if self.numbers is not None:
            vectors = vectors + self.numbers(numbers)
        if self.deep is not None:
            vectors = vectors + self.deep(torch.cat([pooled, numbers], 1))
        return vectors

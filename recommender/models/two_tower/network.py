"""The two-tower network: a score is the inner product of a user's vector and an item's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recommender.features.schema import Schema, numbers_of, slots_of
from recommender.models.ranking.networks import Fields, Mlp

_USER_SCALE = 4.5
# At full strength a user's own row just remembers their items, and the history learns nothing.
_OWN_ROW_SCALE = 0.02


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Tower(nn.Module):
    """The sum of the slots' vectors, plus what the numbers and any hidden layers add."""

    def __init__(self, dims: Sequence[int], numbers: int, dim: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.fields = Fields(dims, dim)
        self.numbers = _zeroed(nn.Linear(2 * numbers, dim, bias=False)) if numbers else None
        self.deep = None
        if layers:
            hidden = Mlp(sum(dims) + 2 * numbers, layers)
            self.deep = nn.Sequential(hidden, _zeroed(nn.Linear(hidden.width, dim)))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        vectors: Tensor = self.fields(pooled).sum(1)
        if self.numbers is not None:
            vectors = vectors + self.numbers(numbers)
        if self.deep is not None:
            vectors = vectors + self.deep(torch.cat([pooled, numbers], 1))
        return vectors


class TwoTower(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        user_dims = [slot.dim for slot in schema.user_slots]
        item_dims = [slot.dim for slot in slots_of(schema.item_features)]
        self.user_width, self._own, self._history = sum(user_dims), user_dims[0], user_dims[-1]
        dim, layers = schema.dim, schema.layers
        self.user = Tower(user_dims, len(numbers_of(schema.row_features)), dim, layers)
        self.item = Tower(item_dims, len(numbers_of(schema.item_features)), dim, layers)

    def with_unit_history(self, pooled: Tensor) -> Tensor:
        """A history counts by its direction, so a basket of two speaks as loudly as a lifetime."""
        others, history = pooled.split([self.user_width - self._history, self._history], 1)
        return torch.cat([others, normalize(history, eps=1e-6)], 1)

    def users(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """[rows, dim], from the user's slots after `with_unit_history`."""
        own, others = pooled[:, : self._own], pooled[:, self._own :]
        pooled = torch.cat([own * _OWN_ROW_SCALE, others], 1)
        vectors: Tensor = self.user(pooled, numbers) * _USER_SCALE
        return vectors

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Scores, from the user's slots with the item's finished vector after them."""
        users = self.users(pooled[:, : self.user_width], numbers)
        return (users * pooled[:, self.user_width :]).sum(1)

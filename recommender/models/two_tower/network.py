"""The two-tower network: a score is the inner product of a user's vector and an item's.

The names of the modules' attributes are the names of the stored weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recommender.features.encoder import number_count, slots_of
from recommender.features.schema import Schema
from recommender.models.neural.layers import Tower
from recommender.models.two_tower.slots import user_slots

_USER_SCALE = 4.5  # one over the softmax's temperature
# Unscaled, the user id's embedding memorises the user's items, and the history is not learnt.
_USER_ID_SCALE = 0.02


class TwoTower(nn.Module):
    """A tower for the user, their context and their history, and one for the item."""

    def __init__(self, schema: Schema, dim: int, layers: Sequence[int]) -> None:
        super().__init__()
        user_dims = [slot.dim for slot in user_slots(schema)]
        item_dims = [slot.dim for slot in slots_of(schema.item_features)]
        self.dim = dim
        self.user_width = sum(user_dims)
        self._user_id_dim = user_dims[0]
        self._history_dim = user_dims[-1]
        self.user = Tower(user_dims, number_count(schema.context_features), dim, layers)
        self.item = Tower(item_dims, number_count(schema.item_features), dim, layers)

    def with_unit_history(self, pooled: Tensor) -> Tensor:
        """L2-normalise the history's sum, so that its length does not set the logits' scale."""
        others, history = pooled.split([self.user_width - self._history_dim, self._history_dim], 1)
        return torch.cat([others, normalize(history, eps=1e-6)], 1)

    def users(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the user vectors, [rows, dim], from the result of `with_unit_history`."""
        user_id = pooled[:, : self._user_id_dim] * _USER_ID_SCALE
        pooled = torch.cat([user_id, pooled[:, self._user_id_dim :]], 1)
        vectors: Tensor = self.user(pooled, numbers) * _USER_SCALE
        return vectors

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the scores, [rows]. `pooled` has the user's slots, then the item's vector."""
        users = self.users(pooled[:, : self.user_width], numbers)
        return (users * pooled[:, self.user_width :]).sum(1)

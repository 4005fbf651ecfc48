"""The linear part inside a network. Its weights are buffers: `linear_part.py` solves for them."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from recommender.models.ranking.linear_layout import RAMPS, WEIGHT_SCALE, linear_columns


class NumberRamps(nn.Module):
    """Appends the centred ramps to a [rows, 2 * numbers] input. See `quantile_ramps`."""

    columns: Tensor
    starts: Tensor
    widths: Tensor
    centres: Tensor

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns).long(), persistent=False)
        self.register_buffer("starts", torch.zeros(len(columns), RAMPS))
        self.register_buffer("widths", torch.ones(len(columns), RAMPS))
        self.register_buffer("centres", torch.zeros(len(columns), RAMPS))

    def forward(self, numbers: Tensor) -> Tensor:
        if not len(self.columns):
            return numbers
        scores = numbers.index_select(1, self.columns)[:, :, None]
        ramps = ((scores - self.starts) / self.widths).clamp(0, 1) - self.centres
        return torch.cat([numbers, ramps.flatten(1)], 1)


class LinearPart(nn.Module):
    """Sums each slot's linear columns, and the weighted numbers and ramps: [rows, targets]."""

    id_weights: Tensor
    is_free: Tensor
    number_weights: Tensor
    bias: Tensor

    def __init__(
        self, slot_dims: Sequence[int], pooled_width: int, number_width: int, targets: int
    ) -> None:
        super().__init__()
        id_weights = torch.zeros(pooled_width, targets)
        for dim, end in zip(slot_dims, accumulate(slot_dims), strict=True):
            if linear_columns(dim, targets):
                id_weights[end - targets : end] = WEIGHT_SCALE * torch.eye(targets)
        self.register_buffer("id_weights", id_weights, persistent=False)
        self.register_buffer("is_free", (id_weights.sum(1) == 0).float(), persistent=False)
        self.register_buffer("number_weights", torch.zeros(number_width, targets))
        self.register_buffer("bias", torch.zeros(targets))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        return pooled @ self.id_weights + numbers @ self.number_weights + self.bias

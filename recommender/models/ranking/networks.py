"""The ranking networks. They take pooled vectors, and know nothing of tables or sharding.

`pooled` is [rows, sum of the slots' dims] and `numbers` is [rows, 2 * number features].
The result is [rows]: a logit, or a standardised label. The names of the modules' attributes are
the names of the stored weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recommender.models.neural.layers import FieldProjection, Mlp
from recommender.models.neural.onednn import Linear
from recommender.models.ranking.family import CROSS_LAYERS, FULL_RANK_WIDTH


def _cross_layer(width: int) -> nn.Module:
    if width <= FULL_RANK_WIDTH:
        return Linear(width, width)
    rank = FULL_RANK_WIDTH // 2
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))


class Dcn(nn.Module):
    """DCNv2 (arXiv 2008.13535), with the cross and deep parts side by side."""

    def __init__(self, dims: Sequence[int], numbers: int, dim: int, layers: Sequence[int]) -> None:
        super().__init__()
        width = sum(dims) + 2 * numbers
        self.cross = nn.ModuleList(_cross_layer(width) for _ in range(CROSS_LAYERS))
        self.deep = Mlp(width, layers)
        self.head = nn.Linear(width + self.deep.width, 1)
        if len(dims) > 1 and width <= FULL_RANK_WIDTH:
            self._start_as_factorization_machine(dims)

    def _start_as_factorization_machine(self, dims: Sequence[int]) -> None:
        """Makes the first cross layer multiply each slot's column j by the others' column j.

        From random weights, an effect that lies only in a pair of ids takes many epochs to show.
        """
        first = self.cross[0]
        assert isinstance(first, nn.Linear)
        column_in_slot = torch.cat([torch.arange(slot_dim) for slot_dim in dims])
        pooled_width = len(column_in_slot)
        same_column = (column_in_slot[:, None] == column_in_slot).fill_diagonal_(False)
        first.weight.data[:pooled_width, :pooled_width] += same_column * 3 / (len(dims) - 1)
        self.head.weight.data[0, :pooled_width] = 0.5

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        first = torch.cat([pooled, numbers], 1) if numbers.shape[1] else pooled
        x = first
        for layer in self.cross:
            x = (first * layer(x)).add_(x)  # addcmul's backward makes two more passes
        # The head, without copying its two inputs side by side.
        crossed, deep = self.head.weight[0].split([x.shape[1], self.deep.width])
        return x.mv(crossed) + self.deep(first).mv(deep) + self.head.bias


class Dlrm(nn.Module):
    """DLRM (arXiv 1906.00091), with two short cuts. The top layers also see the vectors, so one
    feature is enough, and the products also go straight to the score, so they learn at once."""

    def __init__(self, dims: Sequence[int], numbers: int, dim: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.fields = FieldProjection(dims, dim)
        self.bottom = Mlp(2 * numbers, [64, dim]) if numbers else None
        count = len(dims) + min(numbers, 1)  # all numbers together are one more field
        row, column = torch.triu_indices(count, count, 1)
        self.pairs: Tensor
        self.register_buffer("pairs", row * count + column, persistent=False)
        self.top = Mlp(len(row) + count * dim, layers)
        self.head = nn.Linear(self.top.width, 1)
        self.direct = nn.Parameter(torch.full((len(row),), 3 / count))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        fields = self.fields(pooled)
        if self.bottom is not None:
            fields = torch.cat([fields, self.bottom(numbers).unsqueeze(1)], 1)
        products = (fields @ fields.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        out: Tensor = self.head(self.top(torch.cat([products, fields.flatten(1)], 1)))
        return out.squeeze(1) + products @ self.direct


class DeepFm(nn.Module):
    """DeepFM (arXiv 1703.04247). First-order terms are read from the vectors, not extra tables."""

    def __init__(self, dims: Sequence[int], numbers: int, dim: int, layers: Sequence[int]) -> None:
        super().__init__()
        width = sum(dims) + 2 * numbers
        self.fields = FieldProjection(dims, dim)
        self.number_fields = nn.Parameter(torch.randn(numbers, dim) * 0.01)
        self.deep = Mlp(width, layers)
        self.head = nn.Linear(width + self.deep.width, 1)

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        scores = numbers[:, : len(self.number_fields), None]
        fields = torch.cat([self.fields(pooled), scores * self.number_fields], 1)
        second_order = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        x = torch.cat([pooled, numbers], 1)
        out: Tensor = self.head(torch.cat([x, self.deep(x)], 1))
        return out.squeeze(1) + second_order


NETWORKS = {"dcn": Dcn, "dlrm": Dlrm, "deepfm": DeepFm}

"""The interface of a ranking network, and the built-in ones. They see no tables or shards.

The names of the modules' attributes are the names of the stored weights.
"""

import torch
from torch import Tensor, nn

from recommender.config.section import Section
from recommender.models.neural.layers import FieldProjection, Mlp
from recommender.models.neural.onednn import Linear
from recommender.models.ranking.shape import NetworkShape

_CROSS_LAYERS = 2
_FULL_RANK_WIDTH = 512  # a wider cross layer is factorised to a low rank


class RankingNetwork(nn.Module):
    """Scores rows from their embeddings and numbers. A subclass builds its layers from `shape`."""

    class Options(Section):
        """The network's keys under `model`. A subclass may declare its own `Options`."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """Return logits, or for a regression standardised labels: [batch, targets].

        `embeddings` is [batch, features, dim], and `numbers` is [batch, numbers]. With one target,
        the result may be [batch]. A row's result must not depend on the other rows.
        """
        raise NotImplementedError

    def flattened(self, embeddings: Tensor) -> Tensor:
        """Return the embeddings side by side without their padding: [batch, sum of `dims`]."""
        dims = self.shape.dims
        if len(set(dims)) < 2:
            return embeddings.flatten(1)
        pairs = zip(embeddings.unbind(1), dims, strict=True)
        return torch.cat([each[:, :dim] for each, dim in pairs], 1)


def _cross_layer(width: int) -> nn.Module:
    if width <= _FULL_RANK_WIDTH:
        return Linear(width, width)
    rank = _FULL_RANK_WIDTH // 2
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))


class Dcn(RankingNetwork):
    """DCNv2 (arXiv 2008.13535), with the cross and deep parts side by side."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        width = shape.width
        self.cross = nn.ModuleList(_cross_layer(width) for _ in range(_CROSS_LAYERS))
        self.deep = Mlp(width, shape.options.layers)
        self.head = nn.Linear(width + self.deep.width, shape.targets)
        if len(shape.dims) > 1 and width <= _FULL_RANK_WIDTH:
            self._start_as_factorization_machine(shape.dims)

    def _start_as_factorization_machine(self, dims: list[int]) -> None:
        """Make the first cross layer multiply each slot's column j by the other slots' column j.

        From random weights, a pure interaction of two ids takes many epochs to learn. With several
        targets, the columns are assigned to them in turn, so that they do not start out identical.
        """
        first = self.cross[0]
        assert isinstance(first, nn.Linear)
        column_in_slot = torch.cat([torch.arange(slot_dim) for slot_dim in dims])
        pooled_width = len(column_in_slot)
        same_column = (column_in_slot[:, None] == column_in_slot).fill_diagonal_(False)
        first.weight.data[:pooled_width, :pooled_width] += same_column * 3 / (len(dims) - 1)
        targets = len(self.head.weight)
        is_own = column_in_slot % targets == torch.arange(targets)[:, None]
        self.head.weight.data[:, :pooled_width] = 0.5 * is_own

    @staticmethod
    def input_of(pooled: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([pooled, numbers], 1) if numbers.shape[1] else pooled

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        first = self.input_of(self.flattened(embeddings), numbers)
        x = first
        for layer in self.cross:
            x = (first * layer(x)).add_(x)  # addcmul's backward makes two more passes
        # The head, without copying its two inputs side by side.
        crossed, deep = self.head.weight.T.split([x.shape[1], self.deep.width])
        outputs: Tensor = x @ crossed + self.deep(first) @ deep + self.head.bias
        return outputs


class Dlrm(RankingNetwork):
    """DLRM (arXiv 1906.00091), with two skip connections.

    The top layers also see the vectors, so the model works with a single feature. The pairwise
    products are also added directly to the main score, so they are learnt from the first step.
    """

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        dim = shape.options.dim
        self.fields = FieldProjection(shape.dims, dim)
        self.bottom = Mlp(shape.numbers, [64, dim]) if shape.numbers else None
        count = len(shape.dims) + min(shape.numbers, 1)  # all numbers together are one more field
        row, column = torch.triu_indices(count, count, 1)
        self.pairs: Tensor
        self.register_buffer("pairs", row * count + column, persistent=False)
        self.top = Mlp(len(row) + count * dim, shape.options.layers)
        self.head = nn.Linear(self.top.width, shape.targets)
        self.direct = nn.Parameter(torch.full((len(row),), 3 / count))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        fields = self.fields(self.flattened(embeddings))
        if self.bottom is not None:
            fields = torch.cat([fields, self.bottom(numbers).unsqueeze(1)], 1)
        products = (fields @ fields.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        outputs = self.head(self.top(torch.cat([products, fields.flatten(1)], 1)))
        return _added_to_main(outputs, products @ self.direct)


class DeepFm(RankingNetwork):
    """DeepFM (arXiv 1703.04247). First-order terms are read from the vectors, not extra tables."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        self.fields = FieldProjection(shape.dims, shape.options.dim)
        self.number_fields = nn.Parameter(
            torch.randn(shape.number_columns, shape.options.dim) * 0.01
        )
        self.deep = Mlp(shape.width, shape.options.layers)
        self.head = nn.Linear(shape.width + self.deep.width, shape.targets)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        pooled = self.flattened(embeddings)
        scores = numbers[:, : len(self.number_fields), None]
        fields = torch.cat([self.fields(pooled), scores * self.number_fields], 1)
        second_order = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        x = torch.cat([pooled, numbers], 1)
        return _added_to_main(self.head(torch.cat([x, self.deep(x)], 1)), second_order)


def _added_to_main(outputs: Tensor, term: Tensor) -> Tensor:
    """Add `term` to the main target only. Adding it to all targets would couple them."""
    return outputs + nn.functional.pad(term[:, None], (0, outputs.shape[1] - 1))


NETWORKS = {"dcn": Dcn, "dlrm": Dlrm, "deepfm": DeepFm}

"""The ranking networks. They take pooled vectors, and know nothing of tables or sharding.

`pooled` is [rows, sum of the slots' dims], with any summary of the history after those, and
`numbers` is [rows, 2 * number columns]. The result is [rows, targets]: logits, or standardised
labels. All targets share the network up to its last layer. The names of the modules' attributes
are the names of the stored weights.
"""

import torch
from torch import Tensor, nn

from recommender.models.neural.layers import FieldProjection, Mlp
from recommender.models.neural.onednn import Linear
from recommender.models.ranking.linear_modules import LinearPart, NumberRamps
from recommender.models.ranking.shape import (
    CROSS_LAYERS,
    FULL_RANK_WIDTH,
    HISTORY_HEADS,
    NetworkShape,
)

_NEVER = -1e4  # the attention logit of padding
_SCALARS = 4  # of an event: its sign, its age, whether it is the candidate, and that with its sign


class HistoryAttention(nn.Module):
    """Target attention, as in DIN (arXiv 1706.06978), with several heads.

    A head weighs each event by its item's likeness to the candidate, by whether it is that item,
    and by its place and its age. One more logit, of 0, stands for no event: a short or unrelated
    history so gives a small summary, and an empty one gives none.
    """

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.queries = nn.Linear(dim, HISTORY_HEADS * dim)
        # From a head that starts by reading all events alike to one that reads the last few.
        decays = torch.linspace(0, 1, HISTORY_HEADS).square() / 2
        self.by_place = nn.Parameter(-decays[:, None] * torch.arange(length))
        self.by_age = nn.Parameter(torch.zeros(HISTORY_HEADS, 1))
        self.by_sameness = nn.Parameter(torch.full((HISTORY_HEADS, 1), 2.0))
        self.mix = nn.Linear(HISTORY_HEADS * (2 * dim + _SCALARS), dim, bias=False)

    def forward(
        self, candidates: Tensor, items: Tensor, signals: Tensor, is_same: Tensor
    ) -> Tensor:
        """[rows, 2 * dim]: the liked items less the others, and then a mix of all that was read.

        candidates   [rows, dim]
        items        [rows or 1, length, dim]
        signals      [rows or 1, length, 2+]  see `RecentEvents.signals`
        is_same      [rows, length]           1 where the event's item is the candidate
        """
        rows, dim = candidates.shape
        signs = signals[:, None, :, 0]
        ages = signals[:, None, :, 1]
        same = is_same[:, None]
        queries = self.queries(candidates).view(rows, HISTORY_HEADS, dim)
        logits = _product(queries, items.transpose(1, 2))  # [rows, heads, length]
        logits = logits + (self.by_place + self.by_age * ages) + self.by_sameness * same
        logits = nn.functional.pad(logits.masked_fill(signs == 0, _NEVER), (0, 1))
        weights = logits.softmax(2)[:, :, :-1]

        signed = weights * signs
        both = torch.cat([signed, weights], 1)
        vectors = _product(both, items)  # [rows, 2 * heads, dim]
        scalars = [signed.sum(2), (weights * ages).sum(2), (both * same).sum(2)]
        mixed = self.mix(torch.cat([vectors.flatten(1), *scalars], 1))
        return torch.cat([vectors[:, :HISTORY_HEADS].mean(1), mixed], 1)


def _product(by_row: Tensor, matrices: Tensor) -> Tensor:
    """A matrix that all rows share makes it one large product, and not many small ones."""
    return by_row @ (matrices[0] if len(matrices) == 1 else matrices)


class RankingNetwork(nn.Module):
    """What the three types have in common: the linear part beside them, and the history.

    The two parts are trained apart and mixed afterwards. Their errors then differ, which on little
    data is worth more than training them as one.
    """

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        self.ramps = NumberRamps(shape.ramped) if shape.has_linear_part else nn.Identity()
        self.linear = None
        if shape.has_linear_part:
            self.linear = LinearPart(
                shape.slot_dims, sum(shape.dims), shape.number_width, shape.targets
            )
        self.attention = None
        self._item_columns = shape.item_columns
        if shape.history_length:
            self.attention = HistoryAttention(shape.item_dim, shape.history_length)

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """The network alone."""
        return self.interact(*self.parts_of(pooled, numbers))

    def parts_of(self, pooled: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """What `interact` takes."""
        return self._without_linear_columns(pooled), self.ramps(numbers)

    def interact(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        raise NotImplementedError

    def linear_outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor | None:
        """The linear part alone, if there is one."""
        return None if self.linear is None else self.linear(pooled, self.ramps(numbers))

    def with_history(self, pooled: Tensor, items: Tensor, signals: Tensor, same: Tensor) -> Tensor:
        """The slots' vectors, with the summary after them. See `HistoryAttention` for shapes."""
        assert self.attention is not None
        candidates = pooled[:, self._item_columns]
        if self.linear is not None:
            candidates = candidates * self.linear.is_free[self._item_columns]
        return torch.cat([pooled, self.attention(candidates, items, signals, same)], 1)

    def _without_linear_columns(self, pooled: Tensor) -> Tensor:
        """They have been fitted to the training labels, so a network would trust them too far."""
        return pooled if self.linear is None else pooled * self.linear.is_free


def _cross_layer(width: int) -> nn.Module:
    if width <= FULL_RANK_WIDTH:
        return Linear(width, width)
    rank = FULL_RANK_WIDTH // 2
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))


class Dcn(RankingNetwork):
    """DCNv2 (arXiv 2008.13535), with the cross and deep parts side by side."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        width = shape.width
        self.cross = nn.ModuleList(_cross_layer(width) for _ in range(CROSS_LAYERS))
        self.deep = Mlp(width, shape.layers)
        self.head = nn.Linear(width + self.deep.width, shape.targets)
        if len(shape.dims) > 1 and width <= FULL_RANK_WIDTH:
            self._start_as_factorization_machine(shape.dims)

    def _start_as_factorization_machine(self, dims: list[int]) -> None:
        """Makes the first cross layer multiply each slot's column j by the others' column j.

        From random weights, an effect that lies only in a pair of ids takes many epochs to show.
        Several targets take the columns in turn, or they would start out as one.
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

    def interact(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        first = self.input_of(pooled, numbers)
        x = first
        for layer in self.cross:
            x = (first * layer(x)).add_(x)  # addcmul's backward makes two more passes
        # The head, without copying its two inputs side by side.
        crossed, deep = self.head.weight.T.split([x.shape[1], self.deep.width])
        outputs: Tensor = x @ crossed + self.deep(first) @ deep + self.head.bias
        return outputs


class Dlrm(RankingNetwork):
    """DLRM (arXiv 1906.00091), with two short cuts. The top layers also see the vectors, so one
    feature is enough, and the products also go straight to the main score, to learn at once."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        dim = shape.dim
        self.fields = FieldProjection(shape.dims, dim)
        self.bottom = Mlp(shape.number_width, [64, dim]) if shape.numbers else None
        count = len(shape.dims) + min(shape.numbers, 1)  # all numbers together are one more field
        row, column = torch.triu_indices(count, count, 1)
        self.pairs: Tensor
        self.register_buffer("pairs", row * count + column, persistent=False)
        self.top = Mlp(len(row) + count * dim, shape.layers)
        self.head = nn.Linear(self.top.width, shape.targets)
        self.direct = nn.Parameter(torch.full((len(row),), 3 / count))

    def interact(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        fields = self.fields(pooled)
        if self.bottom is not None:
            fields = torch.cat([fields, self.bottom(numbers).unsqueeze(1)], 1)
        products = (fields @ fields.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        outputs = self.head(self.top(torch.cat([products, fields.flatten(1)], 1)))
        return _added_to_main(outputs, products @ self.direct)


class DeepFm(RankingNetwork):
    """DeepFM (arXiv 1703.04247). First-order terms are read from the vectors, not extra tables."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__(shape)
        self.fields = FieldProjection(shape.dims, shape.dim)
        self.number_fields = nn.Parameter(torch.randn(shape.numbers, shape.dim) * 0.01)
        self.deep = Mlp(shape.width, shape.layers)
        self.head = nn.Linear(shape.width + self.deep.width, shape.targets)

    def interact(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        scores = numbers[:, : len(self.number_fields), None]
        fields = torch.cat([self.fields(pooled), scores * self.number_fields], 1)
        second_order = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        x = torch.cat([pooled, numbers], 1)
        return _added_to_main(self.head(torch.cat([x, self.deep(x)], 1)), second_order)


def _added_to_main(outputs: Tensor, term: Tensor) -> Tensor:
    """A term with no weights for each target would tie them all together."""
    return outputs + nn.functional.pad(term[:, None], (0, outputs.shape[1] - 1))


NETWORKS = {"dcn": Dcn, "dlrm": Dlrm, "deepfm": DeepFm}

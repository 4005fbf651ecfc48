"""A ranking network together with its linear part, history attention and position bias.

`pooled` is [rows, sum of the slots' dims], with any summary of the history after those, and
`numbers` is [rows, 2 * number columns]. The result is [rows, targets]: logits, or standardised
labels. The names of the modules' attributes are the names of the stored weights.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recommender.features.positions import POSITION_RAMPS
from recommender.models.ranking.linear_modules import LinearPart, NumberRamps
from recommender.models.ranking.networks import RankingNetwork
from recommender.models.ranking.shape import HISTORY_HEADS, NetworkShape

_NEVER = -1e4  # the attention logit of padding
_SCALARS = 4  # per event: its sign, its age, whether it is the candidate, and that times its sign


class HistoryAttention(nn.Module):
    """Target attention, as in DIN (arXiv 1706.06978), with several heads.

    A head weighs each event by its item's similarity to the candidate, by whether it is the
    candidate, and by its place and its age. An extra logit of 0 stands for "no event". So a short
    or unrelated history gives a small summary, and an empty one gives zeros.
    """

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.queries = nn.Linear(dim, HISTORY_HEADS * dim)
        # At the start, the heads range from uniform attention to attention on the last few events.
        decays = torch.linspace(0, 1, HISTORY_HEADS).square() / 2
        self.by_place = nn.Parameter(-decays[:, None] * torch.arange(length))
        self.by_age = nn.Parameter(torch.zeros(HISTORY_HEADS, 1))
        self.by_sameness = nn.Parameter(torch.full((HISTORY_HEADS, 1), 2.0))
        self.mix = nn.Linear(HISTORY_HEADS * (2 * dim + _SCALARS), dim, bias=False)

    def forward(
        self, candidates: Tensor, items: Tensor, signals: Tensor, is_same: Tensor
    ) -> Tensor:
        """Return the history's summary, [rows, 2 * dim].

        The first half is the attention-weighted sum of the liked items minus that of the others.
        The second half is a learned projection of the outputs of all heads.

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
        logits = pad(logits.masked_fill(signs == 0, _NEVER), (0, 1))
        weights = logits.softmax(2)[:, :, :-1]

        signed = weights * signs
        both = torch.cat([signed, weights], 1)
        vectors = _product(both, items)  # [rows, 2 * heads, dim]
        scalars = [signed.sum(2), (weights * ages).sum(2), (both * same).sum(2)]
        mixed = self.mix(torch.cat([vectors.flatten(1), *scalars], 1))
        return torch.cat([vectors[:, :HISTORY_HEADS].mean(1), mixed], 1)


def _product(by_row: Tensor, matrices: Tensor) -> Tensor:
    """Return by_row @ matrices, as one large product if all rows share one matrix."""
    return by_row @ (matrices[0] if len(matrices) == 1 else matrices)


class RankingModel(nn.Module):
    """A network and a linear part, which are trained separately and mixed afterwards.

    Their errors then differ, which on little data is worth more than training them jointly.
    """

    position_weights: Tensor

    def __init__(self, network_type: type[RankingNetwork], shape: NetworkShape) -> None:
        super().__init__()
        self._shape = shape
        # Cached: `shape` recomputes them on each access.
        self._dims, self._dim = shape.dims, shape.dim
        self.ramps = NumberRamps(shape.ramped) if shape.options.linear else nn.Identity()
        self.linear = None
        if shape.options.linear:
            self.linear = LinearPart(shape.slot_dims, sum(shape.dims), shape.numbers, shape.targets)
        self.attention = None
        if shape.options.history:
            self.attention = HistoryAttention(shape.item_dim, shape.options.history)
        self.network = network_type(shape)
        if shape.has_positions:  # the linear part's estimate, and the network's change to it
            self.register_buffer("position_weights", torch.zeros(POSITION_RAMPS, shape.targets))
            self.position_changes = nn.Parameter(torch.zeros(POSITION_RAMPS, shape.targets))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Return the outputs of the network alone."""
        pooled, numbers = self.network_input(pooled, numbers)
        dims, dim, rows = self._dims, self._dim, len(pooled)
        if len(set(dims)) > 1:
            parts = pooled.split(dims, 1)
            pooled = torch.cat([pad(each, (0, dim - each.shape[1])) for each in parts], 1)
        outputs: Tensor = self.network(pooled.reshape(rows, len(dims), dim), numbers)
        return outputs.reshape(rows, self._shape.targets)

    def network_input(self, pooled: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's input, with ramps added and the linear weights zeroed.

        The linear weights were fitted to the labels, so a network that read them would overfit.
        """
        if self.linear is not None:
            pooled = pooled * self.linear.is_free
        return pooled, self.ramps(numbers)

    def linear_outputs(self, pooled: Tensor, numbers: Tensor) -> Tensor | None:
        """Return the outputs of the linear part alone, or None if there is none."""
        return None if self.linear is None else self.linear(pooled, self.ramps(numbers))

    def position_bias(self, ramps: Tensor) -> Tensor:
        """Return the position bias, [rows, targets], from `LabelledRows.position`."""
        return ramps @ (self.position_weights + self.position_changes)

    def with_history(self, pooled: Tensor, items: Tensor, signals: Tensor, same: Tensor) -> Tensor:
        """Append the history's summary to the slots' vectors. See `HistoryAttention` for shapes."""
        assert self.attention is not None
        candidates = pooled[:, self._shape.item_columns]
        if self.linear is not None:
            candidates = candidates * self.linear.is_free[self._shape.item_columns]
        return torch.cat([pooled, self.attention(candidates, items, signals, same)], 1)

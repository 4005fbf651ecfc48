"""What a user's earlier items say about a candidate."""

import torch
from torch import Tensor, nn

from recommender.models.ranking.shape import HISTORY_HEADS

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

"""The denominator of a sampled softmax, for many queries against negatives that they share."""

from typing import Any

import torch
from torch import Tensor

_MASKED = -1e9


class _LogSumExp(torch.autograd.Function):
    """The [queries, negatives] matrix is most of a step's work. This makes one, and reuses it."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        negatives: Tensor,
        bias: Tensor,
        rows: Tensor,
        columns: Tensor,
    ) -> Tensor:
        logits = torch.addmm(bias, queries, negatives.T)
        logits.index_put_((rows, columns), logits.new_tensor(_MASKED))
        highest = logits.amax(1, keepdim=True)
        # The floor keeps the exponentials from becoming denormal, which is very slow.
        odds = logits.sub_(highest).clamp_(min=-50).exp_()
        totals = odds.sum(1, keepdim=True)
        context.save_for_backward(queries, negatives, odds, totals)
        return (totals.log() + highest).squeeze(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, negatives, odds, totals = context.saved_tensors
        scale = gradients[0][:, None] / totals
        return (odds @ negatives) * scale, odds.T @ (queries * scale), None, None, None


def log_sum_exp(
    queries: Tensor, negatives: Tensor, log_q: Tensor, masked: tuple[Tensor, Tensor]
) -> Tensor:
    """[queries]: the log of the sum over the negatives of exp(query . negative) / q.

    q is a negative's chance of being drawn, so this is the logQ correction. `masked` are the
    (query, negative) index pairs that do not count.
    """
    result: Tensor = _LogSumExp.apply(queries, negatives, -log_q, *masked)
    return result

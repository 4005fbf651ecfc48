"""The sampled softmax loss of the two-tower model."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_MASKED = -1e9


def sampled_softmax(
    logits: Tensor,
    log_chance: Tensor,
    known: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    hardest: int | None = None,
) -> Tensor:
    """One loss per target, each against its user's negatives.

    `logits` is [users, candidates]. `log_chance` [candidates] is each one's chance of being drawn
    as a negative, or infinity where it was not drawn; taking it off corrects for popularity.
    `known` and `targets` are (user, candidate) pairs. What a user is known to have had is no
    negative of theirs. With `hardest`, only that many negatives a user count, and get gradient.
    """
    negatives = (logits - log_chance.clamp(max=-_MASKED)).index_put_(
        known, logits.new_tensor(_MASKED)
    )
    if hardest is not None and hardest < negatives.shape[1]:
        negatives = negatives.topk(hardest, dim=1).values
    return softplus(torch.logsumexp(negatives, 1)[targets[0]] - logits[targets])

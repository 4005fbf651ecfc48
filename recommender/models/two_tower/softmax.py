"""The sampled softmax loss of the two-tower model."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_MASKED = -1e9


def sampled_softmax(
    logits: Tensor,
    log_q: Tensor,
    known: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    hardest: int | None = None,
) -> Tensor:
    """The cross-entropy of each target against its user's negatives, [targets].

    `logits` is [users, candidates]. `log_q` [candidates] is the log of each one's chance of being
    drawn as a negative, or infinity where it was not drawn. Subtracting it is the logQ correction,
    without which popular items would be pushed down for being drawn often.

    `known` and `targets` are (user, candidate) index pairs. What a user is known to have had is no
    negative of theirs. With `hardest`, only that many negatives a user count, and get gradient.
    """
    negatives = logits - log_q.clamp(max=-_MASKED)
    negatives.index_put_(known, logits.new_tensor(_MASKED))
    if hardest is not None and hardest < negatives.shape[1]:
        negatives = negatives.topk(hardest, dim=1).values
    target_users, _ = targets
    # -log(e^t / (e^t + sum of e^n)) = softplus(logsumexp(n) - t)
    return softplus(torch.logsumexp(negatives, 1)[target_users] - logits[targets])

"""The tables' optimizers: FBGEMM's fused ones, and the same steps for replicated tables."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode

from embeddings.tables import Optimizer

_FUSED = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "lamb": EmbOptimType.LAMB,
    "lars_sgd": EmbOptimType.LARS_SGD,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
}
# These optimizers scale a row's step by row norm / step norm, and the step norm is 0 for a row
# without gradient. A weight decay that is small compared with the usual step keeps it above 0.
_SLIGHT_DECAY = {"lamb": 1e-2, "partial_rowwise_lamb": 1e-2, "lars_sgd": 1e-6}
# A row that decays for a long time would underflow to 0, and so would its step norm. Adding this to
# every gradient stops the decay before that. Its square is still a normal fp32 number.
_GRADIENT_OFFSET = 1e-17


def keep_off_zero(gradient: torch.Tensor, optimizer: Optimizer) -> torch.Tensor:
    """Offset the gradient of pooled vectors in place, so that LAMB and LARS never divide by 0."""
    if optimizer in _SLIGHT_DECAY:
        gradient.add_(_GRADIENT_OFFSET)
    return gradient


def fused_parameters(optimizer: Optimizer, uvm_cache: bool) -> dict[str, Any]:
    """Return TorchRec's `fused_params`, which it passes on to FBGEMM's kernel."""
    parameters = {
        "optimizer": _FUSED[optimizer],
        # Stochastic rounding would draw different random numbers on each rank.
        "stochastic_rounding": False,
        # By default an index out of range reads row 0 with only a warning.
        "bounds_check_mode": BoundsCheckMode.FATAL,
    }
    if optimizer in _SLIGHT_DECAY:
        parameters["weight_decay"] = _SLIGHT_DECAY[optimizer]
    if uvm_cache:
        parameters |= {"prefetch_pipeline": True, "gather_uvm_cache_stats": True}
    return parameters


def replica_step(
    parts: list[torch.Tensor], gradient: torch.Tensor, rate: float, epsilon: float
) -> None:
    """Apply the step that the fused kernel would make. Replicated tables have only a dense kernel.

    `parts` is the weights [rows, dim], then the sum of squared gradients, if any: none for SGD,
    [rows, dim] for Adagrad, and [rows] for row-wise Adagrad.
    """
    weights, *states = parts
    if states:
        accumulator = states[0]
        squares = gradient.square()
        if accumulator.ndim == 1:
            squares = squares.mean(1)
        accumulator.add_(squares)
        gradient = gradient / (accumulator.sqrt() + epsilon).view(len(weights), -1)
    weights.sub_(gradient, alpha=rate)

"""A linear layer that multiplies with oneDNN where that is the faster library.

torch gives fp32 products to MKL, which on AMD processors runs at about half of oneDNN's speed.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_MOST_COPIED = 1 << 22  # values. A larger copy would add much to a step's peak memory.
_LEAST_WORK = 1 << 20  # multiplications; below this, oneDNN's cost for each call outweighs its gain
# oneDNN compiles a kernel for each new shape, which costs about 1 ms and 0.5 MB. Padding the rows
# to a multiple of this makes shapes recur.
_ROUND_ROWS = 256


def _prefers_onednn() -> bool:
    with Path("/proc/cpuinfo").open() as file:
        return "AuthenticAMD" in file.read(200) and torch.backends.mkldnn.is_available()


ONEDNN = _prefers_onednn()


def padded(x: Tensor) -> Tensor:
    """Return `x` with zero rows added up to a multiple of 256, where oneDNN gains from that."""
    missing = -len(x) % _ROUND_ROWS
    if not (ONEDNN and x.is_cpu and 0 < missing < len(x) // 2):
        return x
    return torch.cat([x, x.new_zeros(missing, x.shape[1])])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Return x @ weight.T + bias, computed by oneDNN."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    result: Tensor = linear(x, weight, bias, "relu" if relu else "none", [], "")
    return result


def _pays(x: Tensor, columns: int) -> bool:
    return ONEDNN and x.is_cpu and len(x) % _ROUND_ROWS == 0 and x.numel() * columns >= _LEAST_WORK


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, outside autograd."""
    if _pays(x, len(weight)):
        return _product(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """Return gradient.T @ x. oneDNN copies its first operand, so the narrower one goes first."""
    if not _pays(x, gradient.shape[1]) or min(x.numel(), gradient.numel()) > _MOST_COPIED:
        return gradient.T @ x
    if gradient.shape[1] <= x.shape[1]:
        return _product(gradient.T, x.T)
    return _product(x.T, gradient.T).T


class _Product(torch.autograd.Function):
    """`_product` with a backward pass, which oneDNN's operator lacks."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        result = _product(x, weight, bias, relu)
        context.save_for_backward(x, weight, result if relu else None)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        for_input, for_weight, for_bias, _ = context.needs_input_grad
        x, weight, rectified = context.saved_tensors
        if rectified is not None:
            gradient = rectified.sign().mul_(gradient)  # torch's own kernel is five times slower
        return (
            _product(gradient, weight.T) if for_input else None,
            weight_gradient(gradient, x) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """Compute `nn.functional.linear`, followed by a fused ReLU if `relu` is set."""
    if _pays(x, len(weight)):
        multiply = _Product.apply if x.requires_grad or weight.requires_grad else _product
        return multiply(x.contiguous(), weight, bias, relu)
    result = nn.functional.linear(x, weight, bias)
    return result.relu_() if relu else result


class Linear(nn.Linear):
    """An `nn.Linear` that uses this module's `linear`."""

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)

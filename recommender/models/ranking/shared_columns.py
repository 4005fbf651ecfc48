"""DCNv2 for rows that agree in many columns, as one user's candidates do.

Split a row x0 into its shared columns s and its own columns v. Then:

    a first layer       W x0 + b = W_v v + (W_s s + b)
    the last cross      h . (x0 * (W x + b)) = h_v . (v * (W_v x + b_v)) + (h_s * s) . (W_s x + b_s)

where h is the head. The terms in s are worked out once, and no product has a row or a column of
weights for s. The outputs are the network's own, up to rounding.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from recommender.models.neural.onednn import linear, padded
from recommender.models.ranking.networks import Dcn

_LEAST_ROWS = 200
_LEAST_SHARE = 0.3  # of the columns. With fewer, or fewer rows, the splitting costs more.


@dataclass(frozen=True)
class _SplitInput:
    """A network's input."""

    whole: Tensor
    """[rows, width]"""
    own_columns: Tensor
    own: Tensor
    """[rows, own columns]"""
    shared: Tensor
    """[width], with zeros in the own columns."""

    def through(self, layer: nn.Module, relu: bool = False) -> Tensor:
        assert isinstance(layer, nn.Linear)
        bias = nn.functional.linear(self.shared, layer.weight, layer.bias)
        return linear(self.own, layer.weight.index_select(1, self.own_columns), bias, relu)


def shared_outputs(network: Dcn, pooled: Tensor, numbers: Tensor) -> Tensor | None:
    """[rows, targets], or None where it would be no quicker than `network(pooled, numbers)`."""
    if len(pooled) < _LEAST_ROWS or not pooled.is_cpu or not network.deep.layers:
        return None
    if (pooled.numpy()[0] == pooled.numpy()[-1]).mean() < _LEAST_SHARE:
        return None
    first = network.input_of(*network.parts_of(pooled, numbers))
    is_own = (first.numpy() != first.numpy()[0]).any(axis=0)
    if not 0 < is_own.mean() < 1 - _LEAST_SHARE:
        return None
    whole = padded(first)
    own_columns = torch.from_numpy(np.flatnonzero(is_own))
    shared = torch.from_numpy(first.numpy()[0] * ~is_own)
    split = _SplitInput(whole, own_columns, whole.index_select(1, own_columns), shared)

    crossed_head, deep_head = network.head.weight.T.split([len(shared), network.deep.width])
    first_layer, *layers = network.deep.layers
    deep = split.through(first_layer, relu=True)
    for layer in layers:
        deep = layer(deep, relu=True)
    outputs = _crossed(network, split, crossed_head).addmm_(deep, deep_head)
    return outputs[: len(pooled)] + network.head.bias


def _crossed(network: Dcn, split: _SplitInput, head: Tensor) -> Tensor:
    """[rows, targets]: the cross layers' share of the outputs. `head` is [width, targets]."""
    (entry, *rest), (*before, exit) = map(_factors, network.cross)
    x = split.through(entry)
    for factor in rest:
        x = factor(x)
    x = x.add_(1).mul_(split.whole)

    inner = x
    for factor in before:
        inner = factor(inner)
    assert isinstance(exit, nn.Linear)
    own_rows = split.own_columns
    own = linear(inner, exit.weight.index_select(0, own_rows), exit.bias.index_select(0, own_rows))
    shared_head = split.shared[:, None] * head
    outputs = torch.addmm(exit.bias @ shared_head, own.mul_(split.own), head.index_select(0, own_rows))
    return outputs.addmm_(inner, exit.weight.T @ shared_head).addmm_(x, head)


def _factors(cross_layer: nn.Module) -> list[nn.Module]:
    """One matrix, or the two of a layer of low rank."""
    return list(cross_layer) if isinstance(cross_layer, nn.Sequential) else [cross_layer]

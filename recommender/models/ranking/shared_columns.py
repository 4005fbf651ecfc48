"""DCNv2 for rows that agree in many columns, as one user's candidates do.

Split a row x0 into the columns s that all rows share, and its own columns v, which vary. Then:

    a first layer       W x0 + b = W_v v + (W_s s + b)
    the last cross      h . (x0 * (W x + b)) = h_v . (v * (W_v x + b_v)) + (h_s * s) . (W_s x + b_s)

where h is the head. The terms in s are worked out once, and no product has a row or a column of
weights for s. The outputs are the network's own, up to rounding.

It is in NumPy: at these sizes, the cost of each call into torch would use up what is saved.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from recommender.models.ranking.model import RankingModel
from recommender.models.ranking.networks import Dcn

_LEAST_ROWS = 64
_LEAST_SHARE = 0.3  # the share of the columns that must be equal in all rows
_REMEMBERED_SPLITS = 4


@dataclass(frozen=True)
class _Affine:
    """A linear layer."""

    weights: np.ndarray
    """[inputs, outputs]"""
    bias: np.ndarray

    @staticmethod
    def of(layer: nn.Module) -> "_Affine":
        assert isinstance(layer, nn.Linear)
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
        return _Affine(layer.weight.detach().numpy().T, bias.detach().numpy())

    def __call__(self, x: np.ndarray) -> np.ndarray:
        outputs: np.ndarray = x @ self.weights
        outputs += self.bias
        return outputs


@dataclass(frozen=True)
class _OwnWeights:
    """The slices of a network's weights that belong to the columns which vary between rows."""

    columns: np.ndarray
    entry: np.ndarray
    deep: np.ndarray
    exit: _Affine


class SharedColumnsDcn:
    """A faster DCNv2 forward pass, on the CPU and without gradients.

    The network must have two cross layers and at least one hidden layer.
    """

    def __init__(self, model: RankingModel) -> None:
        self._model = model
        network = model.network
        assert isinstance(network, Dcn)
        first_cross, last_cross = (
            [_Affine.of(factor) for factor in layer.modules() if isinstance(factor, nn.Linear)]
            for layer in network.cross
        )
        # A cross layer of low rank has two factors.
        self._entry, *self._after_entry = first_cross
        *self._before_exit, self._exit = last_cross
        self._first_deep, *self._later_deep = map(_Affine.of, network.deep.layers)
        self._head = _Affine.of(network.head)
        self._own_weights = lru_cache(_REMEMBERED_SPLITS)(self._slice_weights)

    def __call__(self, pooled: Tensor, numbers: Tensor) -> Tensor | None:
        """Return the outputs, [rows, targets], or None if the plain network would be as fast."""
        if len(pooled) < _LEAST_ROWS:
            return None
        first = Dcn.input_of(*self._model.network_input(pooled, numbers)).numpy()
        if np.count_nonzero(first[0] == first[-1]) < _LEAST_SHARE * first.shape[1]:
            return None
        is_own = (first != first[0]).any(axis=0)
        if np.count_nonzero(~is_own) < _LEAST_SHARE * len(is_own):
            return None
        with np.errstate(all="ignore"):  # the scorer refuses what is not finite
            outputs = self._outputs(first, first[0] * ~is_own, self._own_weights(is_own.tobytes()))
        return torch.from_numpy(outputs)

    def _slice_weights(self, is_own: bytes) -> _OwnWeights:
        columns = np.flatnonzero(np.frombuffer(is_own, bool))
        exit = _Affine(self._exit.weights[:, columns], self._exit.bias[columns])
        return _OwnWeights(
            columns, self._entry.weights[columns], self._first_deep.weights[columns], exit
        )

    def _outputs(self, first: np.ndarray, shared: np.ndarray, own: _OwnWeights) -> np.ndarray:
        """Return the outputs, [rows, targets], for the input `first`, [rows, width].

        `shared` is [width], with zeros in the columns that vary.
        """
        values = first.take(own.columns, axis=1)
        crossed_head = self._head.weights[: len(shared)]

        x = _Affine(own.entry, self._entry(shared))(values)
        for factor in self._after_entry:
            x = factor(x)
        x += 1
        x *= first
        inner = x
        for factor in self._before_exit:
            inner = factor(inner)
        shared_head = shared[:, None] * crossed_head
        outputs: np.ndarray = x @ crossed_head + inner @ (self._exit.weights @ shared_head)
        outputs += (own.exit(inner) * values) @ crossed_head[own.columns]
        outputs += self._exit.bias @ shared_head + self._head.bias

        deep = _relu(_Affine(own.deep, self._first_deep(shared))(values))
        for layer in self._later_deep:
            deep = _relu(layer(deep))
        outputs += deep @ self._head.weights[len(shared) :]
        return outputs


def _relu(x: np.ndarray) -> np.ndarray:
    torch.from_numpy(x).relu_()  # several times quicker than NumPy's maximum with a scalar
    return x

"""Measures the memory that a network needs for a step, so that nobody has to work it out."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Shapes = Sequence[tuple[int, ...]]


class _Allocations(TorchDispatchMode):
    """Adds up the storages that operators have returned, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:  # a view takes no room
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage), None)
        self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return result


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor)]


def parameter_count(new_network: Callable[[], nn.Module]) -> int:
    return without_allocating(lambda: sum(each.numel() for each in new_network().parameters()))


def peak_floats(new_network: Callable[[], nn.Module], input_shapes: Shapes) -> int:
    """Return the peak number of floats in a forward and backward pass, excluding weights."""

    def measure() -> int:
        network = new_network()
        inputs = [torch.zeros(shape, requires_grad=True) for shape in input_shapes]
        for parameter in network.parameters():
            parameter.grad = torch.empty_like(parameter)
        with torch.enable_grad(), _Allocations() as allocations:
            network(*inputs).sum().backward()
        return allocations.peak_bytes // 4

    return without_allocating(measure)


def without_allocating(measure: Callable[[], int]) -> int:
    """Return `measure()`, run on the meta device if possible.

    Tensors there have shapes and no data, so a network of any size fits.
    """
    try:
        with torch.device("meta"):
            return measure()
    except RuntimeError:  # the network reads its tensors' values, as `item` and `nonzero` do
        return measure()

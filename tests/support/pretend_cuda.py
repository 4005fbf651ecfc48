"""CUDA's rules on devices, without a card.

Tensors stay on the CPU, and each storage carries a tag that says where it pretends to be. A
function mode answers what Python asks about devices. A dispatch mode hands tags on through every
operator, in backward too, and raises where CUDA would.
"""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from embeddings.ops import fbgemm

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
_EITHER = None  # made inside an operator, with the device of a tensor that the modes did not see
_aten = torch.ops.aten
_TAKE_HOST_INDICES = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_LOOKUP = fbgemm.int_nbit_split_embedding_codegen_lookup_function.default
_FBGEMM_HOST_PLACEMENT = 3


class DeviceError(RuntimeError):
    pass


@contextmanager
def pretend_cuda():
    with _Functions(), _Operators():
        yield


@contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tag(tensor, device):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().pretends = device
    return tensor


def _device_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretends", HOST)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _common_device(name, tensors):
    devices = {_device_of(tensor) for tensor in tensors}
    if CARD not in devices:
        return HOST if HOST in devices else _EITHER
    if any(_device_of(tensor) == HOST and tensor.ndim for tensor in tensors):  # scalars may mix
        raise DeviceError(f"{name} got tensors on both cuda:0 and cpu")
    return CARD


def _moved(tensor, device):
    device = CARD if torch.device(device).type == "cuda" else HOST
    return tensor if _device_of(tensor) == device else tag(tensor.clone(), device)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        inputs = _tensors(arguments, options)
        if operator.overloadpacket is _aten.copy_:
            inputs = [arguments[0]]
        elif operator.overloadpacket in _TAKE_HOST_INDICES and _device_of(arguments[0]) == CARD:
            inputs = _tensors(arguments[0], arguments[2:])
        device = _common_device(operator, inputs)
        if device == CARD and inputs[0].ndim == 0 and operator._schema.is_mutable:
            device = _device_of(inputs[0])
        result = operator(*arguments, **(options or {}))
        for tensor in _tensors(result):
            tag(tensor, device)
        return result


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function == Tensor.device.__get__:
            return _device_of(arguments[0]) or HOST
        if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__):
            return (_device_of(arguments[0]) == CARD) == (function == Tensor.is_cuda.__get__)
        if function in (Tensor.numpy, Tensor.__array__) and _device_of(arguments[0]) == CARD:
            raise DeviceError("can't convert a cuda:0 tensor to numpy")
        if function in (Tensor.cpu, Tensor.cuda):
            return _moved(arguments[0], function.__name__)
        if function is Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*arguments[1:], **options)
            tensor = _moved(arguments[0], device) if device else arguments[0]
            return tensor.to(dtype or tensor.dtype)
        if function is Tensor.new_tensor:
            return tag(function(*arguments, **options), _device_of(arguments[0]))
        if function is _LOOKUP:
            return _look_up(options)
        if function is torch.device:
            return function(*arguments, **options)
        device = options.pop("device", None)
        result = function(*arguments, **options)
        if isinstance(result, Tensor) and (device or not _tensors(arguments, options)):
            return tag(result, CARD if device and torch.device(device).type == "cuda" else HOST)
        return result


def _look_up(options):
    """FBGEMM's CPU kernel reads the CUDA layout of rows too, once it is told where they are."""
    device = _common_device(_LOOKUP, _tensors(options))
    with unwatched():
        placements = torch.full_like(options["weights_placements"], _FBGEMM_HOST_PLACEMENT)
        return tag(_LOOKUP(**options | {"weights_placements": placements}), device)

"""Compiles inner loops to machine code, with Numba. Importing this takes half a second."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir


def array(dtype: type[np.generic], dimensions: int = 1, writable: bool = False) -> Any:
    """Return the Numba type of a C-contiguous array. A read-only type accepts mapped files too."""
    element = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(element, dimensions, "C", readonly=not writable)


def compiled(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a function for these argument types as its module is imported, and never later.

    No request then waits for the compiler. The function runs without the GIL or bounds checks.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        try:
            dispatcher = numba.njit(list(signatures), nogil=True, cache=True)(function)
        except RuntimeError:  # there is no folder to cache it in, as in a read-only container
            dispatcher = numba.njit(list(signatures), nogil=True)(function)
        return dispatcher

    return decorate


@numba.extending.intrinsic
def prefetch(_: Any, values: Any, index: Any) -> Any:
    """Start loading `values[index]` into the CPU cache, in compiled code. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        # The operands of llvm.prefetch: 0 for a read, locality 2 (outer caches), 1 for data.
        operands = [address, *map(ir.IntType(32), (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, operands)

    return numba.types.void(values, index), generate

"""Compiles inner loops to machine code, with Numba. Importing this takes half a second."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np


def array(dtype: type[np.generic], dimensions: int = 1, writable: bool = False) -> Any:
    """Return the type of a C-contiguous argument. A read-only one takes mapped files too."""
    element = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(element, dimensions, "C", readonly=not writable)


def compiled(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a function for these argument types as its module is imported, and never later.

    So no request waits for the compiler. The function runs without the GIL, and checks no index.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        try:
            dispatcher = numba.njit(list(signatures), nogil=True, cache=True)(function)
        except RuntimeError:  # there is no folder to cache it in, as in a read-only container
            dispatcher = numba.njit(list(signatures), nogil=True)(function)
        return dispatcher

    return decorate

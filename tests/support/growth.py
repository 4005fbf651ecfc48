"""Tells linear work from quadratic by a ratio of CPU times in one run, never by a clock's limit."""

import gc
import time
from contextlib import suppress

from recommender.errors import InputError

FACTOR = 16


def _cpu_seconds(function, argument):
    gc.disable()
    try:
        start = time.thread_time()
        with suppress(ValueError, InputError):
            function(argument)
        return time.thread_time() - start
    finally:
        gc.enable()


def assert_linear(function, make, size):
    """`make(n)` is an input of size n. Linear work grows FACTOR times, quadratic its square."""
    small, large = make(size), make(FACTOR * size)
    for _ in range(3):  # noise only ever adds time
        # Below a tenth of a millisecond, the clock says little.
        allowed = 4 * FACTOR * max(_cpu_seconds(function, small), 1e-4)
        needed = _cpu_seconds(function, large)
        if needed < allowed:
            return
    raise AssertionError(f"{4 * FACTOR * needed / allowed:.0f} times the time for {FACTOR} times")

"""Tunes glibc's allocator for a process that constantly allocates and frees large arrays."""

import ctypes
import os

# The parameters of mallopt(3), and their values.
_SETTINGS = {
    -1: 128 << 20,  # M_TRIM_THRESHOLD
    -2: 64 << 20,  # M_TOP_PAD
    -3: 32 << 20,  # M_MMAP_THRESHOLD
}

# glibc reads these only at process start. They give all threads one arena, so that they reuse each
# other's freed memory, and turn on huge pages.
JOB_TUNABLES = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"}


def keep_freed_memory() -> None:
    """Make glibc keep freed memory instead of returning it to the kernel.

    Returned memory must be faulted in again page by page, which costs about a tenth of the time of
    a recommendation request.
    """
    for parameter, value in _SETTINGS.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    for name, setting in JOB_TUNABLES.items():
        if os.environ.get(name) == setting:
            del os.environ[name]  # if inherited, it would only inflate Ray's small processes


def release_freed_memory() -> None:
    """Return the freed memory to the kernel, after work whose peak will not come again."""
    ctypes.CDLL(None).malloc_trim(0)

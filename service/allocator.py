"""Tunes glibc's allocator for a process that makes and frees large arrays all the time."""

import ctypes
import os

# The parameters of mallopt(3), and their values.
_SETTINGS = {
    -1: 128 << 20,  # M_TRIM_THRESHOLD
    -2: 64 << 20,  # M_TOP_PAD
    -3: 32 << 20,  # M_MMAP_THRESHOLD
}

# glibc reads these as a process starts. Its threads reuse one another's memory, in huge pages.
JOB_TUNABLES = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"}


def keep_freed_memory() -> None:
    """Memory that goes back to the kernel comes again a page fault at a time: a tenth of a list."""
    for parameter, value in _SETTINGS.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    for name, setting in JOB_TUNABLES.items():
        if os.environ.get(name) == setting:
            del os.environ[name]  # Ray's many small processes would only grow by it

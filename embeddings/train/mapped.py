"""A training buffer that is backed by a file, except for its first and most used rows."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import torch

_MAP_FIXED = 0x10


def mapped_buffer(folder: Path, count: int, dtype: torch.dtype, hot_bytes: int) -> torch.Tensor:
    """Return `count` zeros in an unnamed file under `folder`, freed when the process ends.

    The first `hot_bytes` are anonymous memory. If they were in the file, the kernel would keep
    writing those pages back, and the next update after each write-back would cause a page fault.
    """
    size = count * dtype.itemsize
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        mapping = mmap.mmap(file.fileno(), size)
    buffer = torch.frombuffer(mapping, dtype=dtype)
    hot_bytes = min(hot_bytes, size) // mmap.PAGESIZE * mmap.PAGESIZE
    if hot_bytes:
        # Python's mmap cannot map at a given address, here over the start of the file's mapping.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        address = libc.mmap(
            ctypes.c_void_p(buffer.data_ptr()),
            ctypes.c_size_t(hot_bytes),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED,
            -1,
            ctypes.c_long(0),
        )
        if address != buffer.data_ptr():
            raise OSError(ctypes.get_errno(), "cannot keep a table's hot rows in memory")
    # Cold rows are read one at a time; reading ahead would push useful pages out.
    mapping.madvise(mmap.MADV_RANDOM)
    return buffer


class HostBuffers(dict[str, torch.Tensor]):
    """FBGEMM's `preallocated_host_buffers`, as a dict that is hashed and compared by identity.

    TorchRec hashes and deep-copies fused parameters, and a copy would not be in the mapped file.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __deepcopy__(self, memo: object) -> "HostBuffers":
        return self

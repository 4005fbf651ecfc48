"""Writing files so that a crash, a full disk or a concurrent reader sees none half written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` in one rename if the block succeeds.

    It lies beside `path`, or in another `folder` of the same file system.
    """
    partial = (folder or path.parent) / f".{path.name}.{uuid.uuid4().hex}"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    """A reader sees the old text or the new, also after a crash or on a full disk."""
    with replacing(path) as partial, partial.open("w") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)

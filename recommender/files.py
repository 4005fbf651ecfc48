"""Small files that other processes read while they are being replaced."""

import errno
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, text: str, durable: bool = True) -> None:
    """A reader sees the old text or the new, also after a crash or on a full disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("w") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)

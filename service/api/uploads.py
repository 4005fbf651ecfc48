"""Writes an uploaded file inside the data root."""

import asyncio
import errno
import os
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

from recommender.errors import InputError, quoted
from training.files import is_disk_full
from training.read.paths import Root


def _target(root: Root, name: str) -> Path:
    parts = name.split("/")
    # Hidden names also cover `..`, and the default home folder where it lies in the data root.
    if not name.isprintable() or any(not part or part.startswith(".") for part in parts):
        raise InputError(f"{quoted(name)} must be a relative path with no hidden part.", "path")
    return root.inside(root.folder / name, name, "path")


async def store_upload(root: Root, name: str, body: AsyncIterator[bytes]) -> int:
    target, size = _target(root, name), 0
    partial = target.with_name(f".upload-{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        try:
            with partial.open("xb") as file:
                async for block in body:
                    size += await asyncio.to_thread(file.write, block)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"cannot write {quoted(name)}: {error.strerror}.", "path") from None
    return size

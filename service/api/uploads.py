"""Writes an uploaded file inside the data root."""

import asyncio
import errno
import fcntl
import os
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from recommender.errors import InputError, quoted
from recommender.files import is_disk_full
from service.api.programs import is_part_of_a_program
from training.read.paths import DataRoot

_PARTIAL = re.compile(r"\.upload-[0-9a-f]{32}")


def _target(root: DataRoot, name: str) -> Path:
    parts = name.split("/")
    # Hidden names also cover `..`, and the default home folder where it lies in the data root.
    if not name.isprintable() or any(not part or part.startswith(".") for part in parts):
        raise InputError(f"{quoted(name)} must be a relative path with no hidden part.", "path")
    target = root.inside(root.folder / name, name, "path")
    if is_part_of_a_program(target, root.folder.resolve()):
        message = f"{quoted(name)} is a program, or part of one or of its environment."
        raise InputError(f"{message} Only data can be uploaded.", "path")
    return target


def remove_abandoned(folder: Path) -> None:
    """The partial files of uploads whose server crashed. One that is being written is locked."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in filter(_PARTIAL.fullmatch, names):
            partial = Path(parent, name)
            with suppress(OSError), partial.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


async def store_upload(root: DataRoot, name: str, body: AsyncIterator[bytes]) -> int:
    """Returns the file's size in bytes."""
    target = _target(root, name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        return await _write_atomically(target, body)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"cannot write {quoted(name)}: {error.strerror}.", "path") from None


async def _write_atomically(target: Path, body: AsyncIterator[bytes]) -> int:
    partial = target.with_name(f".upload-{uuid.uuid4().hex}")
    size = 0
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # a data root need not have locks
                fcntl.flock(file, fcntl.LOCK_EX)
            async for block in body:
                size += await asyncio.to_thread(file.write, block)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return size

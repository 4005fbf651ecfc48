"""Writes an uploaded file inside the data root."""

import asyncio
import errno
import fcntl
import os
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from recommender.errors import ConflictError, InputError, quoted
from recommender.files import is_disk_full, write_atomically
from service.api.programs import is_part_of_a_program
from service.home import locked
from training.read.paths import DataRoot

_PARTIAL = re.compile(r"\.upload-[0-9a-f]{32}")


def _target(root: DataRoot, name: str) -> Path:
    parts = name.split("/")
    # Hidden names also cover `..`, and the default home folder where it lies in the data root.
    if not name.isprintable() or any(not part or part.startswith(".") for part in parts):
        raise InputError(f"{quoted(name)} must be a relative path with no hidden part.", "path")
    target = root.data_file(root.folder / name, name, "path")
    if is_part_of_a_program(target, root.folder.resolve()):
        message = f"{quoted(name)} is part of a program, or of its environment."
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


async def store_upload(root: DataRoot, name: str, body: AsyncIterator[bytes], replace: bool) -> int:
    """Return the file's size. Without `replace`, only an earlier upload is written over."""
    target = _target(root, name)
    assert root.private is not None
    receipt = root.private / "uploads" / xxh3_128_hexdigest(os.fsencode(target))

    def check(is_empty: bool = False) -> None:
        if replace or not target.exists():
            return
        advice = "Send `?replace=true` to replace it."
        if not (receipt.exists() and receipt.read_text() == _stamp(target)):
            message = f"{quoted(name)} exists, and no upload made it as it is now. {advice}"
            raise ConflictError(message, "path")
        if is_empty and target.stat().st_size:
            raise ConflictError(f"the body is empty, and {quoted(name)} is not. {advice}", "path")

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        check()
        async with _partial_file(target, body) as partial:
            size = partial.stat().st_size
            # Again, for the time that the body took, and in turn with other processes' uploads.
            receipt.parent.mkdir(exist_ok=True)
            with locked(receipt.with_name(".lock")):
                check(is_empty=not size)
                partial.replace(target)
                write_atomically(receipt, _stamp(target))
        return size
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"cannot write {quoted(name)}: {error.strerror}.", "path") from None


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


@asynccontextmanager
async def _partial_file(target: Path, body: AsyncIterator[bytes]) -> AsyncIterator[Path]:
    """Write the body beside its target. The file is removed unless the block renames it."""
    partial = target.with_name(f".upload-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # a data root need not have locks
                fcntl.flock(file, fcntl.LOCK_EX)
            async for block in body:
                await asyncio.to_thread(file.write, block)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
            yield partial
    finally:
        partial.unlink(missing_ok=True)

"""Writes an uploaded file inside the data root."""

import asyncio
import errno
import fcntl
import io
import os
import re
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from recommender.errors import ConflictError, InputError, quoted
from recommender.files import is_disk_full, locked
from recommender.storage import s3
from service.api.programs import is_part_of_a_program
from service.transfer.data_files import UPLOADED, is_as_uploaded, receipt_of, write_receipt
from training.read.paths import DataRoot, require_data_name

_PARTIAL = re.compile(r"\.upload-[0-9a-f]{32}")
_senders = ThreadPoolExecutor(8, "upload")  # each holds up to 100 MB; further uploads wait


def _require_plain(name: str) -> None:
    parts = name.split("/")
    # Hidden names also cover `..`, and the default home folder where it lies in the data root.
    if not name.isprintable() or any(not part or part.startswith(".") for part in parts):
        raise InputError(f"{quoted(name)} must be a relative path with no hidden part.", "path")


def _target(root: DataRoot, name: str) -> Path:
    target = root.data_file(root.folder / name, name, "path")
    if is_part_of_a_program(target, root.folder.resolve()):
        message = f"{quoted(name)} is part of a program, or of its environment."
        raise InputError(f"{message} Only data can be uploaded.", "path")
    return target


def remove_abandoned(folder: Path) -> None:
    """Delete the partial uploads that a crashed server left. Uploads in progress are locked."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in filter(_PARTIAL.fullmatch, names):
            partial = Path(parent, name)
            with suppress(OSError), partial.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


async def store_upload(root: DataRoot, name: str, body: AsyncIterator[bytes], replace: bool) -> int:
    """Store an upload and return its size. Without `replace`, overwrite only an earlier upload."""
    _require_plain(name)
    if root.bucket:
        return await _store_object(root, name, body, replace)
    target = _target(root, name)

    def check(is_empty: bool = False) -> None:
        if target.exists() and not replace:
            _require_replaceable(
                name, is_as_uploaded(root, target), is_empty and target.stat().st_size > 0
            )

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        check()
        async with _partial_file(target, body) as partial:
            size = partial.stat().st_size
            # Check again, because the target may have changed while the body arrived. The lock
            # keeps other processes' uploads out between the check and the rename.
            receipts = receipt_of(root, target).parent
            receipts.mkdir(exist_ok=True)
            with locked(receipts / ".lock"):
                check(is_empty=not size)
                partial.replace(target)
                write_receipt(root, target)
        return size
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"cannot write {quoted(name)}: {error.strerror}.", "path") from None


def _require_replaceable(name: str, was_uploaded: bool, would_be_emptied: bool) -> None:
    advice = "Send `?replace=true` to replace it."
    if not was_uploaded:
        message = f"{quoted(name)} exists, and was not uploaded or has changed since. {advice}"
        raise ConflictError(message, "path")
    if would_be_emptied:
        raise ConflictError(f"the body is empty, and {quoted(name)} is not. {advice}", "path")


async def _store_object(
    root: DataRoot, name: str, body: AsyncIterator[bytes], replace: bool
) -> int:
    """Stream the body to the object store, using no local disk, and return its size."""
    path = root.object_at(name, "path")
    require_data_name(Path(name), Path(name).name, "path")
    loop = asyncio.get_running_loop()
    content = _BodyReader(body, loop)

    def send() -> None:
        reader = io.BufferedReader(content)
        stored = s3.head(path)
        if stored and not replace:
            would_be_emptied = stored["ContentLength"] > 0 and not reader.peek(1)
            _require_replaceable(name, UPLOADED in stored["Metadata"], would_be_emptied)
        s3.upload(reader, path, {UPLOADED: "yes"})

    await loop.run_in_executor(_senders, send)
    return content.size


class _BodyReader(io.RawIOBase):
    """A request's body, as a file that another thread reads."""

    def __init__(self, body: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop) -> None:
        self._body = body
        self._loop = loop
        self._unread = memoryview(b"")
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            block = asyncio.run_coroutine_threadsafe(self._next_block(), self._loop).result()
            self._unread = memoryview(block)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self.size += count
        return count

    async def _next_block(self) -> bytes:
        async for block in self._body:
            if block:
                return block
        return b""


@asynccontextmanager
async def _partial_file(target: Path, body: AsyncIterator[bytes]) -> AsyncIterator[Path]:
    """Write the body to a temporary file beside `target`, and yield that file's path.

    The file is deleted afterwards, unless the caller has renamed it.
    """
    partial = target.with_name(f".upload-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # the data root's file system may not support locks
                fcntl.flock(file, fcntl.LOCK_EX)
            async for block in body:
                await asyncio.to_thread(file.write, block)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
            yield partial
    finally:
        partial.unlink(missing_ok=True)

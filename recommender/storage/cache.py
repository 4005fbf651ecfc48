"""A machine's local cache of the files in a bucket. Each download is checked by its checksum.

    models/NAME/N/    every version's manifest, and the files of those that were used here
    blobs/JOB/        the files of a job that have passed through this machine
    jobs/, tasks/     working folders, whose files are hard links to those blobs

Nothing here is the only copy. Files that are in use are kept, even above the size limit.
"""

import fcntl
import math
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from recommender.errors import InputError, ShardrecError
from recommender.files import checksum, replacing
from recommender.storage.base import Storage
from recommender.store.layout import MANIFEST

Item = TypeVar("Item")
Value = TypeVar("Value")
LIMIT_VARIABLE = "SHARDREC_CACHE_GB"
_DEFAULT_GB = "20"
_TRANSFERS = 8
_ABANDONED_SECONDS = 3600


class BadCopyError(ShardrecError):
    """A downloaded file does not match the checksum that it was stored with."""


def in_parallel(transfer: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Run up to 8 transfers at a time. After a failure, those not yet started are dropped."""
    with ThreadPoolExecutor(_TRANSFERS, "transfer") as pool:
        return list(pool.map(transfer, items))


def download_checked(storage: Storage, name: str, path: Path, expected: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        storage.download(name, unfinished)
        if checksum(unfinished) != expected:
            raise BadCopyError(f"{name} in the store fails its checksum")


def limit_bytes() -> float:
    with suppress(ValueError):
        gigabytes = float(os.environ.get(LIMIT_VARIABLE, "").strip() or _DEFAULT_GB)
        if 0 <= gigabytes < math.inf:
            return gigabytes * 1e9
    raise InputError("should be a number of gigabytes, such as 20.", LIMIT_VARIABLE)


class Hold:
    """A lock that protects a folder from eviction, until it is released or garbage-collected."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        with suppress(OSError):  # it may be read-only
            os.utime(folder)  # eviction takes the mtime as the time of last use


@dataclass(frozen=True)
class Cache:
    """The cache folder. Any number of processes may use and trim it at once."""

    path: Path

    def blobs(self, job: str) -> Path:
        return self.path / "blobs" / job

    def trim(self) -> None:
        """Remove abandoned working folders, then evict least recently used files to the limit."""
        for kind in ("jobs", "tasks", "blobs"):
            for folder in self.path.glob(f"{kind}/*/"):
                with suppress(FileNotFoundError), _unless_held(folder) as is_free:
                    if is_free and time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                        shutil.rmtree(folder, ignore_errors=True)

        excess = -limit_bytes()
        unused: list[tuple[float, int, Path]] = []
        for path, status in _files(self.path / "blobs"):
            excess += status.st_size
            if status.st_nlink == 1 and not path.name.startswith("."):
                unused.append((status.st_ctime, status.st_size, path))
        for version in self.path.glob("models/[!.]*/[0-9]*"):
            size = sum(status.st_size for _, status in _files(version))
            excess += size
            with suppress(FileNotFoundError):
                unused.append((version.stat().st_mtime, size, version))
        for _, size, path in sorted(unused):
            if excess <= 0:
                break
            with suppress(FileNotFoundError):
                excess -= size * _evict(path)


def is_held(folder: Path) -> bool:
    with _unless_held(folder) as is_free:
        return not is_free


def _evict(path: Path) -> bool:
    """Remove a blob, or all of a version's files but its manifest. Return False if it is held."""
    if not path.is_dir():
        path.unlink()
        return True
    with _unless_held(path) as is_free:
        if is_free:
            for file, _ in list(_files(path)):
                file.unlink()
        return is_free


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name != MANIFEST):
            with suppress(FileNotFoundError):
                yield path, path.stat()


@contextmanager
def _unless_held(folder: Path) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_free = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free
    finally:
        os.close(descriptor)

"""A file on a local or mounted disk."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_intdigest

from recommender.errors import InputError
from training.read.datafile import DataFile, ReadAt, hive_partitions

_END_BYTES = 1 << 16


@dataclass(frozen=True)
class FileState:
    """Enough about a file to detect that it has changed, without reading all of it."""

    inode: int
    size: int
    modified_ns: int
    ends_digest: int
    """A hash of the first and the last bytes."""

    @staticmethod
    def of(path: Path) -> FileState:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            digest = _ends_digest(file.fileno(), status.st_size)
        return FileState(status.st_ino, status.st_size, status.st_mtime_ns, digest)

    def holds_for(self, descriptor: int) -> bool:
        """Return whether the open file still starts with the bytes that this state describes.

        That is true of a log that is being appended to. For an untouched file the inode is not
        compared, because some network file systems number files differently on each host.
        """
        status = os.fstat(descriptor)
        untouched = (status.st_size, status.st_mtime_ns) == (self.size, self.modified_ns)
        appended_to = status.st_ino == self.inode and status.st_size > self.size
        if not (untouched or appended_to):
            return False
        return _ends_digest(descriptor, self.size) == self.ends_digest


def _ends_digest(descriptor: int, size: int) -> int:
    length = min(size, _END_BYTES)
    ends = os.pread(descriptor, length, 0) + os.pread(descriptor, length, size - length)
    return xxh3_64_intdigest(ends)


@dataclass(kw_only=True)
class LocalFile(DataFile):
    """A local data file. Rows that are appended after it was listed are not read."""

    path: Path
    state: FileState

    @staticmethod
    def at(path: Path, name: str) -> LocalFile:
        state = FileState.of(path)
        return LocalFile(
            name=name,
            size=state.size,
            identity=path,
            modified=min(state.modified_ns / 1e9, time.time()),
            partitions=hive_partitions(name),
            path=path,
            state=state,
        )

    @contextmanager
    def _reader(self) -> Iterator[ReadAt]:
        def read_at(offset: int, length: int) -> bytes:
            try:
                file.seek(offset)
                content = file.read(length)
                is_unchanged = self.state.holds_for(file.fileno())
            except OSError as error:
                raise self._unreadable(error) from None
            if not is_unchanged:
                raise self.changed()
            return content

        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise self._unreadable(error) from None
        with file:
            yield read_at

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Cannot read {self.name}: {error.strerror}.")

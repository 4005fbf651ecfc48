"""A data file that must not change while a job reads it.

A job opens each file several times: for its header, for its time formats and for its rows. If the
file changed in between, the new rows would be read under the old column names.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from recommender.errors import InputError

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
        """Whether the open file still starts with this state's bytes.

        A log that is being appended to does. For an untouched file the inode is not compared,
        because some network file systems number files differently on each host.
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


class DataFile:
    """One of the files that a path names. Readers get at its bytes only through `open`."""

    def __init__(
        self, path: Path, name: str, partitions: dict[str, str | None] | None = None
    ) -> None:
        self.path = path
        self.name = name
        """As the user would write it."""
        self.partitions = partitions or {}
        """Columns that its folders give, as in `day=2024-01-31`."""
        self.state = FileState.of(path)

    @contextmanager
    def open(self) -> Iterator[pa.OSFile]:
        """Read no further than `state.size`, and call `confirm` before using what was read."""
        try:
            handle = pa.OSFile(str(self.path))
        except FileNotFoundError:
            raise self._changed() from None
        with handle:
            self.confirm(handle)
            try:
                yield handle
            except (OSError, pa.ArrowException):
                self.confirm(handle)  # a file that is being rewritten looks damaged
                raise

    def confirm(self, handle: pa.OSFile) -> None:
        """Raises if the file has changed since it was listed."""
        if not self.state.holds_for(handle.fileno()):
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(
            f"{self.name} changed while it was being read. Try again once it has been written."
        )

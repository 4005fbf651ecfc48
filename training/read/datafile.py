"""A data file, local or remote, that must not change while a job reads it.

A job opens each file several times: for its header, for its time formats and for its rows. If the
file changed in between, the new rows would be read under the old column names.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote

from recommender.errors import InputError

ReadAt = Callable[[int, int], bytes]
"""A function that takes an offset and a length, and returns exactly those bytes."""
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(kw_only=True)
class DataFile(ABC):
    """One of the files that a path matches. Readers access its bytes only through `open`.

    It is pickled for Ray tasks, so it holds no client and no secret.
    """

    name: str
    """The file's name as the user would write it."""
    size: int
    identity: Hashable
    """A value that is equal for any two names of the same file."""
    modified: float
    """When its rows were written, in seconds since 1970. A copy has its original's time."""
    partitions: dict[str, str | None] = field(default_factory=dict)
    """The column values given by its folders' names, as in `day=2024-01-31`."""
    sheet: str | None = None
    """The sheet's name, if this file is the CSV copy of a workbook's sheet."""
    start: bytes | None = None
    """Its first bytes after decompression, once they have been read."""
    span: range | None = None
    """The byte range to read, if this is one piece of a text file."""

    @abstractmethod
    def _reader(self) -> AbstractContextManager[ReadAt]:
        """Open a `ReadAt` function, which raises `changed()` if the file has since changed."""

    @contextmanager
    def open(self, read_ahead: int = 1 << 16) -> Iterator[BinaryIO]:
        """Open a seekable stream of the bytes that the file had when it was listed."""
        with self._reader() as read_at:
            raw = _RangeStream(read_at, range(self.size) if self.span is None else self.span)
            try:
                yield io.BufferedReader(raw, read_ahead)
            except Exception:
                if raw.failure:  # a decoder may have reported it as damage
                    raise raw.failure from None
                raise

    def changed(self) -> InputError:
        return InputError(
            f"{self.name} changed while it was being read. Try again once it has been written."
        )

    def damaged(self) -> InputError:
        return InputError(f"Cannot read {self.name}: it is damaged or cut short.")


class _RangeStream(io.RawIOBase):
    """A file object that reads a byte range through a `ReadAt` function."""

    def __init__(self, read_at: ReadAt, span: range) -> None:
        self._read_at = read_at
        self._start = span.start
        self._size = len(span)
        self._position = 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise OSError("a seek to before the start")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        try:
            buffer[:length] = self._read_at(self._start + self._position, length)
        except Exception as error:
            self.failure = error
            raise
        self._position += length
        return length


def hive_partitions(path: str) -> dict[str, str | None]:
    """Return the column values given by the path's folders, such as `day=2024-01-31`."""
    partitions = {}
    for folder in PurePosixPath(path).parent.parts:
        if "=" in folder[1:]:
            column, value = folder.split("=", 1)
            partitions[column] = None if value == _NO_PARTITION else unquote(value)
    return partitions

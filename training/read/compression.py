"""Decompresses files, and limits how far a file may expand."""

import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from recommender.errors import InputError
from training.read.datafile import DataFile

BLOCK_BYTES = 4 << 20
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 256 << 20
_START_BYTES = 512  # a tar file's first header
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ\x00",
}


def require_modest_expansion(file: DataFile, expanded_bytes: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * file.size):
        raise InputError(
            f"{file.name} expands to more than {ALWAYS_ALLOWED_BYTES >> 20} MiB, and to more than "
            f"{MAX_EXPANSION} times its size. If that is right, unpack it first."
        )


class _Limited(io.BytesIO):
    """A decompressor's output stream, which raises once it exceeds the expansion limit."""

    def __init__(self, file: DataFile, expanded: IO[bytes]) -> None:
        self._file = file
        self._expanded = expanded
        self._total = 0

    def read(self, size: int | None = BLOCK_BYTES) -> bytes:
        block = self._expanded.read(size or BLOCK_BYTES)
        self._total += len(block)
        require_modest_expansion(self._file, self._total)
        return block


def _codec(stream: IO[bytes]) -> str | None:
    head = stream.read(8)
    stream.seek(0)
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def is_compressed(file: DataFile) -> bool:
    with file.open() as stream:
        return _codec(stream) is not None


@contextmanager
def decompressed(file: DataFile, read_ahead: int = BLOCK_BYTES) -> Iterator[IO[bytes]]:
    """Open the file's decompressed bytes. The codec is detected by content, not by file name."""
    with file.open(max(read_ahead, 1 << 16)) as stream:
        codec = _codec(stream) if file.span is None else None
        if codec is None:
            yield stream
        elif codec == "xz":  # Arrow has no xz codec
            with lzma.open(stream) as expanded:
                yield _Limited(file, expanded)
        else:
            with pa.input_stream(stream, compression=codec) as expanded:
                yield _Limited(file, expanded)


def raw_blocks(file: DataFile, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    try:
        with decompressed(file, size) as stream:
            while block := stream.read(size):
                yield block
    except (OSError, EOFError, lzma.LZMAError):
        raise file.damaged() from None


def first_bytes(file: DataFile) -> bytes:
    """Return the first 512 decompressed bytes, which are enough to detect the format."""
    if file.start is None:
        file.start = next(raw_blocks(file, _START_BYTES), b"")
    return file.start

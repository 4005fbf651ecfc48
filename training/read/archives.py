"""Unpacks zip and tar archives. Members go to numbered files, so their names are never paths."""

import bz2
import copy
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Self

from recommender.errors import InputError, quoted, suggest
from recommender.files import is_disk_full
from training.read.compression import (
    BLOCK_BYTES,
    decompressed,
    first_bytes,
    require_modest_expansion,
)
from training.read.datafile import DataFile
from training.read.local import LocalFile
from training.read.patterns import NoMatchError, selects

MAX_MEMBERS = 100_000
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RecursionError,
)
_MAX_HEADER_BYTES = 1 << 16  # of a long name or an extended header, which `tarfile` reads whole
_LONG_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_ZIP_READ_BYTES = 4096  # small: `zipfile` fully expands this many compressed bytes of LZMA
_PAPERS = re.compile(r"(readme|licen[cs]e|notice)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Member:
    """An entry of an archive. `open` is None if it is not a regular file, such as a link."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None


def is_zip(file: DataFile) -> bool:
    return first_bytes(file).startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_archive(file: DataFile) -> bool:
    return is_zip(file) or first_bytes(file)[257:263] in (b"ustar\x00", b"ustar ")


def unpack(archive: DataFile, pattern: str, folder: Path) -> list[DataFile]:
    """Extract the members that match `pattern`, or all that may hold data if it is empty."""
    members = _zip_members(archive) if is_zip(archive) else _tar_members(archive)
    names: list[str] = []
    files: list[DataFile] = []
    expanded_bytes = 0
    try:
        with closing(members):
            for number, member in enumerate(members):
                if number >= MAX_MEMBERS:
                    raise InputError(f"{archive.name} has more than {MAX_MEMBERS:,} members.")
                expanded_bytes += member.size
                require_modest_expansion(archive, expanded_bytes)
                path = PurePosixPath(member.name.replace("\\", "/").lstrip("/"))
                if member.open is None or _PAPERS.fullmatch(path.name):
                    continue
                names.append(str(path))
                if selects(pattern, str(path)):
                    files.append(_copy(archive, member, str(path), folder / str(number)))
    except (OSError, *DAMAGE) as error:
        if is_disk_full(error):
            raise
        raise archive.damaged() from None
    if pattern and not files:
        raise NoMatchError(f"{archive.name} holds no {quoted(pattern)}. {suggest(pattern, names)}")
    if not files:
        raise InputError(f"{archive.name} holds no data file.")
    return sorted(files, key=lambda file: file.name.split("/"))


def _copy(archive: DataFile, member: _Member, name: str, target: Path) -> DataFile:
    try:
        source = member.open() if member.open else None
    except RuntimeError:
        raise InputError(
            f"{archive.name} has a password, or a kind of compression that cannot be read. "
            "Unpack it first."
        ) from None
    assert source is not None
    with source, target.open("wb") as written:
        while block := source.read(_ZIP_READ_BYTES):
            if written.tell() + len(block) > member.size:
                raise archive.damaged()
            written.write(block)
        if written.tell() < member.size:
            raise archive.damaged()
    file = LocalFile.at(target, f"{archive.name}/{name}")
    return replace(file, identity=(archive.identity, name), modified=archive.modified)


def _zip_members(archive: DataFile) -> Generator[_Member, None, None]:
    with archive.open(BLOCK_BYTES) as stream, zipfile.ZipFile(stream) as zipped:
        require_modest_expansion(archive, sum(info.file_size for info in zipped.infolist()))
        for info in zipped.infolist():
            opener = None if info.is_dir() else partial(_open_zipped, zipped, info)
            yield _Member(info.filename, info.file_size, opener)


def _open_zipped(zipped: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """Open a zip member. bzip2 is decompressed here, as `zipfile` would expand it without limit."""
    if info.compress_type != zipfile.ZIP_BZIP2:
        return zipped.open(info)
    raw = copy.copy(info)
    raw.compress_type = zipfile.ZIP_STORED
    raw.file_size = info.compress_size
    del raw.CRC  # it covers the expanded bytes, and bzip2 has its own checksum
    return bz2.open(zipped.open(raw))


def _tar_members(archive: DataFile) -> Generator[_Member, None, None]:
    with (
        decompressed(archive) as stream,
        tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as tar,
    ):
        for info in tar:
            opener = partial(tar.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, opener)
        stream.read(BLOCK_BYTES)  # a decompressor verifies its checksum at the end


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises if damaged or missing. `tarfile` would treat that as the end."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        info = super().frombuf(buf, encoding, errors)
        if info.type in _LONG_HEADERS and info.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return info

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None

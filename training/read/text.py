"""A file's bytes as blocks of whole lines, whatever its compression, encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from recommender.errors import InputError
from training.read.datafile import DataFile

BLOCK_BYTES = 4 << 20
_MAX_LINE = 64 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that the encoding has no character for come out as this, and make their row a bad one.
UNDECODABLE = "\udc80"


def _mark(error: Any) -> tuple[str, int]:
    return UNDECODABLE, error.end


def _as_latin(error: Any) -> tuple[str, int]:
    """Windows-1252 leaves five bytes undefined; in a Latin-1 file they are control characters."""
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("shardrec-mark", _mark)
codecs.register_error("shardrec-latin", _as_latin)


def raw_blocks(file: DataFile, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Compression is told by content: a name may lie."""
    try:
        with file.open() as handle:
            start = handle.read(8)
            codec = next((c for magic, c in _COMPRESSIONS.items() if start.startswith(magic)), None)
            listed_bytes = handle.get_stream(0, file.state.size)
            with pa.input_stream(listed_bytes, compression=codec) as stream:
                while True:
                    block = stream.read(size)
                    file.confirm(handle)
                    if not block:
                        return
                    yield block
    except OSError as error:
        reason = error.strerror or "it is damaged or cut short"
        raise InputError(f"Cannot read {file.name}: {reason}.") from None


def _announced(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    head = start[:2000]
    for encoding, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high.count(0) > len(high) * 0.6 and head.count(0) < len(head) * 0.6:
            return encoding
    return None


def _guess(block: bytes) -> str:
    """Windows-1252 text is almost never valid UTF-8, so the majority decides."""
    text = codecs.getincrementaldecoder("utf-8")("shardrec-mark").decode(block)
    invalid = text.count(UNDECODABLE)
    return (
        "cp1252" if invalid > len(text) - len(text.encode("ascii", "ignore")) - invalid else "utf-8"
    )


def _decoded(file: DataFile, encoding: str | None, size: int) -> Iterator[str]:
    decoder, held = None, b""
    for number, block in enumerate(raw_blocks(file, size)):
        if not number:
            encoding = _announced(block) or encoding
        if decoder is None:
            if encoding is None and (block := held + block).isascii():
                yield block.decode("ascii")
                continue
            if encoding is None and block[:-3].isascii():
                held = block  # too little to judge by: the block may end inside a character
                continue
            encoding, held = encoding or _guess(block), b""
            errors = "shardrec-latin" if encoding == "cp1252" else "shardrec-mark"
            decoder = codecs.getincrementaldecoder(encoding)(errors)
        yield decoder.decode(block)
    if decoder is not None:
        yield decoder.decode(b"", final=True)
    elif held:
        yield held.decode(_guess(held + b"\n"), "shardrec-latin")


def line_blocks(file: DataFile, encoding: str | None, size: int = BLOCK_BYTES) -> Iterator[str]:
    """Each block ends in a line feed, which is also what every other line end has become."""
    rest, first = "", True
    try:
        for text in _decoded(file, encoding, size):
            text = rest + (text.removeprefix("\ufeff") if first else text)
            first = first and not text
            whole = text.rstrip("\r")  # a line feed may follow in the next block
            lines, feed, rest = _with_line_feeds(whole).rpartition("\n")
            rest += text[len(whole) :]
            if len(rest) > _MAX_LINE:
                raise InputError(f"{file.name} has a line of more than {_MAX_LINE >> 20} MB.")
            if feed:
                yield lines + feed
    except UnicodeError:
        raise InputError(f"{file.name} is not {encoding} text; set `format.encoding`.") from None
    if rest := rest.rstrip("\r\x1a"):
        yield rest + "\n"


def _with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    if "\r\r\n" in text:
        # Tried only at the start of a run, or a long run with no line feed would be quadratic.
        text = re.sub("(?<!\r)\r+\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""A file's bytes as blocks of whole lines, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from recommender.data.text_encoding import encoding_of, first_beyond_ascii
from recommender.errors import InputError
from training.read.compression import BLOCK_BYTES, raw_blocks
from training.read.datafile import DataFile

_MAX_LINE = 64 << 20
# The encoding is judged by this much before and after the first byte that is not ASCII.
_SAMPLE_BEFORE = 256
_SAMPLE_AFTER = 1 << 16
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_REMEDY = "Name its encoding in `format.encoding`, or if it is not text, export it as CSV."


def has_undecodable_bytes(text: str) -> bool:
    """Such bytes come out of `line_blocks` as lone surrogates, and make their row a bad one."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def line_blocks(file: DataFile, encoding: str | None, size: int = BLOCK_BYTES) -> Iterator[str]:
    """Each block ends in a line feed, which is also what every other line end has become."""
    rest = ""
    is_at_start = True
    for text in text_blocks(file, encoding, size):
        if is_at_start and text:
            text = text.removeprefix("\ufeff")
            is_at_start = False
        text = rest + text
        settled = text.rstrip("\r")  # a line feed may follow in the next block
        lines, feed, rest = _with_line_feeds(settled).rpartition("\n")
        rest += text[len(settled) :]
        if len(rest) > _MAX_LINE:
            raise InputError(f"{file.name} has a line of more than {_MAX_LINE >> 20} MB.")
        if feed:
            yield lines + feed
    last_line = rest.rstrip("\r\x1a")
    if last_line:
        yield last_line + "\n"


def text_blocks(file: DataFile, encoding: str | None, size: int) -> Iterator[str]:
    """The first accent may come after gigabytes, so the encoding is settled only when one does."""
    blocks = raw_blocks(file, size)
    first_block = next(blocks, b"")
    blocks = chain([first_block], blocks)
    # Plain utf-16 leaves the byte order open. And one `format` holds for a whole folder, in which
    # Excel may have saved a file again.
    if encoding in (None, "utf-16") or first_block.startswith(_BYTE_ORDER_MARKS):
        before = b""
        for block in blocks:
            start = first_beyond_ascii(block)
            if start is not None:
                break
            before = block[-_SAMPLE_BEFORE:]
            yield block.decode("ascii")
        else:
            return
        while len(block) <= start + _SAMPLE_AFTER:
            more = next(blocks, b"")
            if not more:
                break
            block += more
        encoding = encoding_of(_sample(before + block, len(before) + start), file.name, _REMEDY)
        blocks = chain([block], blocks)
    assert encoding is not None
    errors = "surrogatepass" if encoding.startswith(("utf_16", "utf-16")) else "surrogateescape"
    try:
        yield from codecs.iterdecode(blocks, encoding, errors)
    except UnicodeError:
        raise InputError(f"{file.name} is not {encoding} text; set `format.encoding`.") from None


def _sample(data: bytes, start: int) -> bytes:
    """Around `start`. It ends at a line's end and an even offset, so as to split no character."""
    stop = start + _SAMPLE_AFTER
    if stop < len(data):
        line_end = max(data.rfind(b"\n", start, stop), data.rfind(b"\r", start, stop))
        stop = line_end if line_end > start else stop
    return data[max(0, start - _SAMPLE_BEFORE) : stop + stop % 2]


def _with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    if "\r\r\n" in text:
        # Tried only at the start of a run, or a long run with no line feed would be quadratic.
        text = re.sub("(?<!\r)\r+\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""A file's bytes as blocks of whole lines, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

from recommender.errors import InputError
from training.read.compression import BLOCK_BYTES, first_bytes, is_compressed, raw_blocks
from training.read.datafile import DataFile

HEADER_BYTES = 1 << 20
_SEARCHED_BYTES = 1 << 30  # for a block with more than ASCII, which shows the encoding
_LEAST_PIECE_BYTES = 1 << 20  # so that the first piece has the titles and the header
_SAMPLE_BYTES = 4096
_ASCII, _NOT_ASCII = bytes(range(128)), bytes(range(128, 256))
_MAX_LINE = 64 << 20
# Unrestricted, the library takes Western text for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_undecodable_bytes(text: str) -> bool:
    """Such bytes come out of `line_blocks` as lone surrogates, and make their row a bad one."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def encoding_of(file: DataFile, stated: str | None, within: int = _SEARCHED_BYTES) -> str:
    """Return the encoding of the file's first `within` bytes, as charset_normalizer sees it."""
    # Plain utf-16 leaves the byte order open. And one `format` holds for a whole folder, in which
    # Excel may have saved a file again.
    if stated not in (None, "utf-16") and not first_bytes(file).startswith(_BYTE_ORDER_MARKS):
        return str(stated)
    blocks = islice(raw_blocks(file, HEADER_BYTES), within // HEADER_BYTES)
    block = next((each for each in blocks if not each.isascii() or b"\x00" in each), None)
    if block is None:
        return "utf_8"
    sample = block[:_SAMPLE_BYTES]
    if b"\x00" not in sample:  # no UTF-16, so look around the first byte that is not ASCII
        start = max(0, len(block) - len(block.lstrip(_ASCII)) - _SAMPLE_BYTES // 16)
        sample = block[start:][:_SAMPLE_BYTES]
        if len(sample) == _SAMPLE_BYTES or len(block) == HEADER_BYTES:
            sample = sample.rstrip(_NOT_ASCII)  # the last character may be cut
        if not has_undecodable_bytes(sample.decode(errors="surrogateescape")):
            return "utf_8"  # the library would take `5€` for Windows-1252
    import charset_normalizer

    # A log that mentions an encoding does not declare one.
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(
            f"{file.name} does not look like UTF-8, UTF-16 or Windows-1252 text. Name its encoding "
            "in `format.encoding`, or if it is not text, export it as CSV."
        )
    return match.encoding


def text_blocks(file: DataFile, encoding: str, size: int) -> Iterator[str]:
    errors = "surrogatepass" if encoding.startswith(("utf_16", "utf-16")) else "surrogateescape"
    try:
        yield from codecs.iterdecode(raw_blocks(file, size), encoding, errors)
    except UnicodeError:
        raise InputError(f"{file.name} is not {encoding} text; set `format.encoding`.") from None


def line_blocks(file: DataFile, encoding: str, size: int = BLOCK_BYTES) -> Iterator[str]:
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


def _with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    if "\r\r\n" in text:
        # Tried only at the start of a run, or a long run with no line feed would be quadratic.
        text = re.sub("(?<!\r)\r+\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cut_at_lines(file: DataFile, encoding: str, count: int) -> list[DataFile]:
    """Return up to `count` pieces. A compressed file or UTF-16 can be read only from its start."""
    if "\n".encode(encoding) != b"\n" or is_compressed(file):
        return [file]
    cuts = {0, file.size}
    with file.open() as stream:
        for number in range(1, count):
            stream.seek(max(_LEAST_PIECE_BYTES, file.size * number // count))
            if stream.readline(HEADER_BYTES).endswith(b"\n"):
                cuts.add(stream.tell())
    return [replace(file, span=range(*bounds)) for bounds in pairwise(sorted(cuts))]

"""Decodes a file into blocks of whole lines, whatever its encoding and line endings."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

from recommender.errors import InputError
from training.read.compression import BLOCK_BYTES, first_bytes, is_compressed, raw_blocks
from training.read.datafile import DataFile

HEADER_BYTES = 1 << 20
_SEARCHED_BYTES = 1 << 30  # how far to search for non-ASCII bytes, which reveal the encoding
_LEAST_PIECE_BYTES = 1 << 20  # so that the first piece has the titles and the header
_SAMPLE_BYTES = 4096
_ASCII, _NOT_ASCII = bytes(range(128)), bytes(range(128, 256))
_MAX_LINE = 64 << 20
# Without this list, charset_normalizer mistakes Western text for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_undecodable_bytes(text: str) -> bool:
    """Return whether the text has lone surrogates, which make its row a bad row.

    `line_blocks` turns bytes that it cannot decode into such surrogates.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def encoding_of(file: DataFile, stated: str | None, within: int = _SEARCHED_BYTES) -> str:
    """Return the `stated` encoding, or else detect one from the file's first `within` bytes."""
    # Plain utf-16 does not give the byte order. A byte order mark overrides `stated`, because one
    # `format` applies to a whole folder, and Excel may have re-saved one of its files.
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
            return "utf_8"  # charset_normalizer would mistake `5€` for Windows-1252
    import charset_normalizer

    # No preemptive behaviour: an encoding's name inside the data is not a declaration.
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
    """Yield blocks of whole lines, with every line ending converted to a line feed."""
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
        # Match only at the start of a run. Otherwise a long run of CRs takes quadratic time.
        text = re.sub("(?<!\r)\r+\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cut_at_lines(file: DataFile, encoding: str, count: int) -> list[DataFile]:
    """Split the file at line ends into up to `count` pieces.

    A compressed or UTF-16 file stays whole, because it can be read only from its start.
    """
    if "\n".encode(encoding) != b"\n" or is_compressed(file):
        return [file]
    cuts = {0, file.size}
    with file.open() as stream:
        for number in range(1, count):
            stream.seek(max(_LEAST_PIECE_BYTES, file.size * number // count))
            if stream.readline(HEADER_BYTES).endswith(b"\n"):
                cuts.add(stream.tell())
    return [replace(file, span=range(*bounds)) for bounds in pairwise(sorted(cuts))]

"""The encoding of a file that does not state one: UTF-8, or what charset_normalizer makes of it."""

import re

from recommender.errors import InputError

# Unrestricted, the library takes Western text for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BEYOND_ASCII = re.compile(rb"[\x00\x80-\xff]")
_UTF_8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def first_beyond_ascii(data: bytes) -> int | None:
    """Up to there, all encodings agree. A zero byte counts, because UTF-16 is full of them."""
    if data.isascii() and b"\x00" not in data:
        return None
    match = _BEYOND_ASCII.search(data)
    assert match is not None
    return match.start()


def encoding_of(sample: bytes, file_name: str, remedy: str) -> str:
    """`sample` must not end inside a character."""
    # The library is not asked about what is mostly UTF-8. It reads some that is valid but full of
    # symbols as Windows-1252, and would garble or refuse a whole file for one damaged row.
    valid = len(_UTF_8_CHARACTER.findall(sample))
    invalid = sample.decode("utf-8", "replace").count("\ufffd")
    if valid >= max(invalid, 1) or first_beyond_ascii(sample) is None:
        return "utf_8"
    import charset_normalizer

    # A log that mentions an encoding does not declare one.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    match = matches.best()
    if match is None:
        raise InputError(
            f"{file_name} does not look like UTF-8, UTF-16 or Windows-1252 text. {remedy}"
        )
    return match.encoding

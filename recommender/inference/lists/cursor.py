"""A cursor holds the keys of the items that a list has shown so far.

An offset would skip or repeat items when the order changes between two pages. A cursor cannot, and
needs no server state: any process and any version can continue from it.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

import numpy as np
from xxhash import xxh32_digest

MAX_SHOWN = 10_000
MAX_CURSOR_LENGTH = 11 * MAX_SHOWN
_CHECK_BYTES = 4


def write_cursor(keys: np.ndarray) -> str:
    raw = keys.astype(">i8").tobytes()
    return urlsafe_b64encode(xxh32_digest(raw) + raw).decode().rstrip("=")


def read_cursor(cursor: str) -> list[int]:
    """Return the cursor's item keys. Raise ValueError if it was truncated or mistyped."""
    with suppress(ValueError):
        decoded = urlsafe_b64decode(cursor + "==")
        check, raw = decoded[:_CHECK_BYTES], decoded[_CHECK_BYTES:]
        if check == xxh32_digest(raw):
            return list(np.frombuffer(raw, ">i8").tolist())
    raise ValueError("should be the `next` of an earlier reply")

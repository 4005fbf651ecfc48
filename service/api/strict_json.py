"""The JSON parser for all request bodies."""

from typing import Any

from pydantic_core import from_json

from recommender.errors import InputError

MAX_BRACKETS = 1_000_000


def decode(body: bytes) -> Any:
    """Parse a JSON body. This parser keeps integers above 2^64 exact, and limits nesting depth."""
    # A parsed empty array takes 20 times its size as text, and the parser cannot be interrupted.
    if len(body) > MAX_BRACKETS and body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise InputError(f"has more than {MAX_BRACKETS:,} opening brackets.", "body")
    try:
        return from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise InputError(f"is not valid JSON: {error}.", "body") from None

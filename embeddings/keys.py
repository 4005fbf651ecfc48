"""Ids as canonical text, and the 64-bit keys that stand for them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

# FBGEMM's hashmap marks an empty slot with -1, so this key can never be found.
MISSING_KEY = -1

_ZERO_FRACTION = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_PLAIN = re.compile(r"[!-\-/-~]*")  # ASCII with no space or "." is already canonical
_SHORT_TEXT = 64
_FEW_VALUES = 8  # up to here, checking for a fast path costs more than it saves
_MANY_KEYS = 1000


def to_nfc(text: str) -> str:
    """Return the NFC form of `text`, avoiding the quadratic time of `unicodedata.normalize`.

    That function orders each run of combining marks by insertion sort. A long text therefore has
    its marks ordered here first, which changes nothing in the result.
    """
    if len(text) > _SHORT_TEXT and not unicodedata.is_normalized("NFC", text):
        pieces = (text[i : i + _SHORT_TEXT] for i in range(0, len(text), _SHORT_TEXT))
        decomposed = "".join(unicodedata.normalize("NFD", piece) for piece in pieces)
        runs = groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
        text = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", text)


def canonical_id(value: object) -> str | None:
    """Return the canonical text of an id, or None if it is missing. 7, 7.0 and "7.0" give "7"."""
    if isinstance(value, str):
        text = value.strip()
        if not text.isascii():
            text = to_nfc(text)
        if "." in text:
            whole_number = _ZERO_FRACTION.fullmatch(text)
            if whole_number:
                return whole_number[1]
        return text or None
    if value is None:
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return str(int(value)) if value.is_integer() else repr(value)
    raise ValueError("is not an id: give text or a number")


def id_key(value: object) -> int:
    """Return the XXH3-64 hash of the canonical id as a signed integer, or `MISSING_KEY`."""
    text = canonical_id(value)
    if text is None:
        return MISSING_KEY
    key = xxh3_64_intdigest(text.encode())
    return key - (1 << 64) if key >> 63 else key


def keys_of(values: Sequence[Any]) -> np.ndarray:
    """Return the `id_key` of each value. Plain strings and integers take a fast path."""
    if len(values) > _FEW_VALUES:
        types = set(map(type, values))
        if types == {int}:
            return _keys_of_canonical(list(map(str, values)))
        if types == {str} and all(values) and _PLAIN.fullmatch("".join(values)):
            return _keys_of_canonical(values)
    return np.fromiter(map(id_key, values), np.int64, len(values))


def _keys_of_canonical(texts: Sequence[str]) -> np.ndarray:
    digests = map(xxh3_64_intdigest, map(str.encode, texts))
    return np.fromiter(digests, np.uint64, len(texts)).view(np.int64)


def mix(values: np.ndarray, salt: int = 0) -> np.ndarray:
    """Scramble 64-bit integers (SplitMix64). Stored splits depend on it: never change it."""
    x = values.view(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % (1 << 64))
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


class KeyIndex:
    """Finds keys in a fixed array of distinct keys by binary search, with NumPy alone."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys)
        self._sorted = keys[self._order]

    @classmethod
    def of_rising(cls, keys: np.ndarray, positions: np.ndarray) -> Self:
        """Build an index from sorted `keys`, without copying. `find` maps them to `positions`."""
        index = cls(keys[:0])
        index._sorted = keys
        index._order = positions
        return index

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the position of each key, or -1 if it is absent."""
        if not len(self._sorted):
            return np.full(len(keys), -1, np.int64)
        if len(keys) > _MANY_KEYS:
            # Searches for sorted keys take similar paths through memory, and so hit the cache.
            order = np.argsort(keys)
            ranks = np.empty(len(keys), np.int64)
            ranks[order] = self._sorted.searchsorted(keys[order])
        else:
            ranks = self._sorted.searchsorted(keys)
        ranks = np.minimum(ranks, len(self._sorted) - 1)
        return np.where(self._sorted[ranks] == keys, self._order[ranks], -1)


def distinct(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values. `np.unique` hashes them, which takes 40 times as long."""
    ordered = np.sort(values, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def narrowed(indexes: np.ndarray) -> np.ndarray:
    """Return integers as uint16 or int32 for a file, if they fit."""
    for dtype in (np.uint16, np.int32):
        limits = np.iinfo(dtype)
        if limits.min <= indexes.min(initial=0) and indexes.max(initial=0) <= limits.max:
            return indexes.astype(dtype)
    return indexes


def is_among(values: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Return whether each value is in the sorted array `rising`, by binary search."""
    if not len(rising):
        return np.zeros(len(values), bool)
    return np.asarray(rising.take(rising.searchsorted(values), mode="clip") == values)

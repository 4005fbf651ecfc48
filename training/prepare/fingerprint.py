"""A hash of a row's values that does not depend on how its file writes them.

The random split and the order of training follow from it. Changing it would move stored models'
training rows into their successors' validation rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from embeddings.keys import canonical_id, id_key, mix
from recommender.data.frame import Frame, fold
from recommender.data.values import parse_list, parse_number, parse_time
from recommender.features.schema import HashedColumn

_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}


def fingerprints(columns: Sequence[HashedColumn], frame: Frame) -> np.ndarray:
    """uint64 [size]. Blanks add nothing, so a column that some files lack changes nothing."""
    total = np.zeros(frame.size, np.uint64)
    for hashed in columns:
        column = frame.column(hashed.name)
        separator = hashed.separator or "|"
        form = hashed.time_pattern or ""
        values = column.values
        try:
            if "%" in form:
                raise ValueError
            numbers = np.array(values, np.float64)
        except ValueError:
            numbers = np.array([_as_number(value, separator, form) for value in values])
        hashes = mix(_folded(numbers), id_key(fold(hashed.name)) % (1 << 32))
        total += column.spread(np.where(np.isnan(numbers), np.uint64(0), hashes))
    return total


def _as_number(value: str | None, separator: str, form: str) -> float:
    """Numbers, truth values and times as themselves; other text as its hash."""
    text = (value or "").strip()
    try:
        if "%" in form:
            return parse_time(text, form)
        if text[:1] == "[" or separator in text:
            members = [canonical_id(member) or "" for member in parse_list(text, separator)]
            if len(members) > 1:
                return _hashed("|".join(members))
            text = "".join(members)
        if text.count(",") == 1 and text.replace(",", "").lstrip("-").isdecimal():
            return float(text.replace(",", "."))
        if len(text) <= 5 or not text[0].isalpha():
            return _WORDS[text.casefold()] if text.casefold() in _WORDS else parse_number(text)
    except ValueError:
        pass
    if len(text) >= 6 and text[0].isdigit() and any(mark in text[1:5] for mark in "-/. "):
        for order in ("month_first", "day_first"):
            try:
                return parse_time(text, order)
            except ValueError:
                continue
    return _hashed(text) if text else math.nan


def _hashed(text: str) -> float:
    return -2.0 - id_key(text) % (1 << 52)


def _folded(numbers: np.ndarray) -> np.ndarray:
    """Makes equal what may be one value in two forms. Needless collisions do a hash no harm."""
    with np.errstate(invalid="ignore", over="ignore"):
        numbers = np.where(numbers == -1, 0, numbers) + 0.0
        numbers = np.where((numbers >= 1e11) & (numbers < 1e13), numbers / 1000, numbers)
        times = (numbers >= 1e8) & (numbers < 1e10)
    if times.any():
        # In a column that the job does not use, nothing says which of day and month is first.
        moments = numbers[times].astype("datetime64[s]")
        days, months, years = (moments.astype(f"datetime64[{unit}]") for unit in "DMY")
        day, month = (days - months).astype(np.int64), (months - years).astype(np.int64)
        date = (years.astype(np.int64) * 32 + np.minimum(day, month)) * 32 + np.maximum(day, month)
        numbers[times] = date * 86400.0 + numbers[times] % 86400
    return numbers

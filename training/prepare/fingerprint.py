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

_TRUTH_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}


def fingerprints(columns: Sequence[HashedColumn], frame: Frame) -> np.ndarray:
    """uint64 [size]. Blanks add nothing, so a column that some files lack changes nothing."""
    total = np.zeros(frame.size, np.uint64)
    for hashed in columns:
        column = frame.column(hashed.name)
        numbers = _as_numbers(column.values, hashed.separator or "|", hashed.time_pattern or "")
        hashes = mix(_canonical(numbers), id_key(fold(hashed.name)) % (1 << 32))
        total += column.spread(np.where(np.isnan(numbers), np.uint64(0), hashes))
    return total


def _as_numbers(values: Sequence[str | None], separator: str, form: str) -> np.ndarray:
    """float64 [values]. Plain numbers are converted at once, unless `form` says they are times."""
    if "%" not in form:
        try:
            return np.array(values, np.float64)
        except ValueError:
            pass
    return np.array([_as_number(value, separator, form) for value in values])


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
            if text.casefold() in _TRUTH_WORDS:
                return _TRUTH_WORDS[text.casefold()]
            return parse_number(text)
    except ValueError:
        pass
    if _starts_like_a_date(text):
        for order in ("month_first", "day_first"):
            try:
                return parse_time(text, order)
            except ValueError:
                continue
    return _hashed(text) if text else math.nan


def _starts_like_a_date(text: str) -> bool:
    return len(text) >= 6 and text[0].isdigit() and any(mark in text[1:5] for mark in "-/. ")


def _hashed(text: str) -> float:
    """A whole number that float64 holds exactly, and that is never -1, 0 or 1."""
    return -2.0 - id_key(text) % (1 << 52)


def _canonical(numbers: np.ndarray) -> np.ndarray:
    """Makes equal what may be one value in two forms. Needless collisions do a hash no harm."""
    with np.errstate(invalid="ignore", over="ignore"):
        # False is written as -1 or as 0. Adding 0.0 turns -0.0, whose bits differ, into 0.0.
        numbers = np.where(numbers == -1, 0, numbers) + 0.0
        in_milliseconds = (numbers >= 1e11) & (numbers < 1e13)
        numbers = np.where(in_milliseconds, numbers / 1000, numbers)
        is_time = (numbers >= 1e8) & (numbers < 1e10)
    if is_time.any():
        numbers[is_time] = _ignoring_day_month_order(numbers[is_time])
    return numbers


def _ignoring_day_month_order(seconds: np.ndarray) -> np.ndarray:
    """Maps epoch times to numbers that are equal for 3 April and 4 March.

    In a column that the job does not use, nothing says which of day and month is first.
    """
    moments = seconds.astype("datetime64[s]")
    days = moments.astype("datetime64[D]")
    months = moments.astype("datetime64[M]")
    years = moments.astype("datetime64[Y]")
    day = (days - months).astype(np.int64)
    month = (months - years).astype(np.int64)
    date = (years.astype(np.int64) * 32 + np.minimum(day, month)) * 32 + np.maximum(day, month)
    return date * 86400.0 + seconds % 86400

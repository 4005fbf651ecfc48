"""Hashes a row's values, independently of how its file formats them.

The hash decides the random split and the training order. Changing it would move a stored model's
training rows into its successors' validation rows, so a model keeps the hash revision that it began
with. Revision 1 treats an id such as `512_1008` as a number or as text, depending on the rows
around it.
"""

import math
import re
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from embeddings.keys import canonical_id, id_key, mix
from recommender.data.frame import Frame, fold
from recommender.data.values import ISO_MOMENTS, TimeReader, parse_list, parse_number, parse_time
from recommender.features.schema import RowHashing, Schema
from training.ingest.recorded_events import LogSource
from training.read.arrow_column import ArrowColumn, frame_of
from training.read.chunk import Chunk
from training.read.source import FileSource

_TRUTH_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}


_PLAIN_TEXT = r"^[0-9A-Za-z_]+$"
_NO_PLAIN_TEXT = r"(?i)^(\d+(e\d+)?|yes|no|y|n|t|f|true|false|na|nan|null|none|inf|infinity)$"
_FRACTION_OF_A_SECOND = re.compile(r"^(?!\d{4}-\d\d-\d\d)(.*:\d\d:\d\d)[.,]\d+")


def fingerprints(
    schema: Schema, todays: RowHashing, source: LogSource, chunk: Chunk, frame: Frame
) -> np.ndarray:
    """Return uint64 [rows]: the hash of each row.

    Blanks contribute nothing, so a column that is missing from a file hashes like a blank one.
    `frame` is the chunk as this job reads it, and `todays` describes those reading settings.
    """
    hashing = schema.row_hashing
    assert hashing is not None
    settings = (hashing.missing, hashing.numeric, hashing.decimal)
    if settings != (todays.missing, todays.numeric, todays.decimal) and chunk.original is not None:
        assert isinstance(source, FileSource)
        table = source.cleaned(chunk.original, *settings)
        frame = frame_of(source.fill(table) if source.fill else table)
    total = np.zeros(frame.size, np.uint64)
    for hashed in hashing.columns:
        column = ArrowColumn.in_frame(frame, hashed.name)
        reading = (hashed.separator or "|", hashed.time_pattern or "")
        as_numbers = _revision_1_numbers if hashing.revision == 1 else _as_numbers
        numbers, index = as_numbers(column, *reading)
        hashes = mix(_canonical(numbers), id_key(fold(hashed.name)) % (1 << 32))
        total += np.where(np.isnan(numbers), np.uint64(0), hashes)[index]
    return total


def _as_numbers(
    column: ArrowColumn, separator: str, form: str
) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return `_as_number` of the column's values, and the index that expands them to rows."""
    index: np.ndarray | slice = slice(None)
    numbers = None
    if "%" not in form:
        numbers = column.read_at_once(parse_number)
    if "%" not in form and numbers is None:
        numbers = column.read_at_once(TimeReader(ISO_MOMENTS))
    if numbers is None:
        texts, index = column.texts, column.index
        is_text = pc.and_not(
            pc.match_substring_regex(texts, _PLAIN_TEXT),
            pc.or_(
                pc.match_substring_regex(texts, _NO_PLAIN_TEXT),
                pc.match_substring(texts, separator),
            ),
        )
        others = np.flatnonzero(~np.asarray(is_text.fill_null(False)) | ("%" in form))
        numbers = -2.0 - column.keys() % (1 << 52)
        numbers[others] = [
            _as_number(text, separator, form) for text in texts.take(others).to_pylist()
        ]
    # A file may hold small numbers as float32, and an infinity counts as missing.
    with np.errstate(over="ignore"):
        numbers = np.where(np.abs(numbers) < 1e7, numbers.astype(np.float32), numbers)
    numbers[np.isinf(numbers)] = np.nan
    return numbers, index


def _revision_1_numbers(
    column: ArrowColumn, separator: str, form: str
) -> tuple[np.ndarray, np.ndarray | slice]:
    values = column.values
    if "%" not in form:
        with suppress(ValueError):
            return np.array(values, np.float64), column.index
        values = [value and _without_fraction(value) for value in values]
    return np.array([_as_number(value, separator, form) for value in values]), column.index


def _without_fraction(text: str) -> str:
    """Strip fractional seconds from a non-ISO date, because revision 1 ignores them."""
    return _FRACTION_OF_A_SECOND.sub(r"\1", text) if _starts_like_a_date(text.strip()) else text


def _as_number(value: str | None, separator: str, form: str) -> float:
    """Convert a number, truth value or time to a float, other text to its hash, blank to NaN."""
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
    """Hash text to a whole number that float64 holds exactly, and that is never -1, 0 or 1."""
    return -2.0 - id_key(text) % (1 << 52)


def _canonical(numbers: np.ndarray) -> np.ndarray:
    """Map different forms of one value to the same number. Extra collisions do no harm here."""
    numbers = numbers + 0.0  # turns -0.0 into 0.0, as their bits differ
    numbers[numbers == -1] = 0  # files write false as -1 or as 0
    if np.fmax.reduce(numbers, initial=0) >= 1e8:
        numbers[(numbers >= 1e11) & (numbers < 1e13)] /= 1000  # milliseconds
        is_time = (numbers >= 1e8) & (numbers < 1e10)
        numbers[is_time] = _ignoring_day_month_order(numbers[is_time])
    return numbers


def _ignoring_day_month_order(seconds: np.ndarray) -> np.ndarray:
    """Map epoch times to numbers that are equal for 3 April and 4 March.

    For a column that the job does not use, it is unknown whether the day or the month comes first.
    """
    moments = seconds.astype("datetime64[s]")
    days = moments.astype("datetime64[D]")
    months = moments.astype("datetime64[M]")
    years = moments.astype("datetime64[Y]")
    day = (days - months).astype(np.int64)
    month = (months - years).astype(np.int64)
    date = (years.astype(np.int64) * 32 + np.minimum(day, month)) * 32 + np.maximum(day, month)
    return date * 86400.0 + seconds % 86400

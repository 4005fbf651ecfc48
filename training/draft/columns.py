"""Profiles a column from a sample: its type, its format and how it relates to other columns."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from embeddings.keys import canonical_id
from recommender.data.frame import Column
from recommender.data.leakage import explained_variance, leaked_variance
from recommender.data.time_forms import proven_format
from recommender.data.values import (
    ISO_MOMENTS,
    AmbiguousTimeError,
    compact_forms,
    is_zero,
    parse_binary,
    parse_list,
    parse_number,
    parse_time,
    without_currency,
)
from recommender.errors import quoted
from recommender.features.vector import parse_vector
from training.draft import names

_FEW_VALUES = 30  # a column with at most this many distinct integers is categorical
_VALUES_CHECKED = 3000
_WORDS_IN_A_NAME = 5
_OTHER_TIME_PATTERNS = ("%m %d, %Y", "%d/%b/%Y:%H:%M:%S %z")  # Amazon's reviews; web servers' logs
_AMBIGUOUS_COMMA = re.compile(r"\d+,\d{3}")
_WORD = re.compile(r"[^\W\d_]{2,}")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{4}")


def _share_that_parse(read: Callable[[str], object], values: list[str]) -> float:
    """Return the share of values that `read` accepts, or 0 as soon as over about 20% fail."""
    failures = 0
    for tried, value in enumerate(values):
        try:
            read(value)
        except AmbiguousTimeError:
            continue
        except ValueError:
            failures += 1
            if failures > 5 + tried / 5:
                return 0.0
    return 1 - failures / max(1, len(values))


def _as_number(text: str) -> float:
    """Parse a number. The ambiguous `1,234` is accepted, as it is a number either way."""
    if "," in text and _AMBIGUOUS_COMMA.fullmatch(without_currency(text)):
        text = text.replace(",", ".")
    return parse_number(text)


def _are_lists_of_sentences(lists: list[str]) -> bool:
    try:
        members = [str(member) for text in lists for member in parse_list(text, "|")]
    except ValueError:
        return False
    return sum(len(_WORD.findall(member)) for member in members) > _WORDS_IN_A_NAME * len(members)


def _are_recent_epoch_times(numbers: np.ndarray) -> bool:
    """Return whether all are epoch times from 1989 to 2049, in seconds or milliseconds."""
    seconds = np.where(numbers > 1e11, numbers / 1000, numbers)
    return bool(((seconds > 6e8) & (seconds < 2.5e9)).all())


@dataclass(eq=False)
class ColumnProfile:
    """A dictionary-encoded column of the sample, with heuristics for its type and its use."""

    name: str
    values: list[str]
    """The distinct non-blank values."""
    codes: np.ndarray
    """int64 [rows]: the index of each row's value, or -1 for a blank."""

    @staticmethod
    def of(name: str, column: Column) -> "ColumnProfile":
        places: dict[str, int] = {}
        texts = map(canonical_id, column.values)
        codes = [-1 if text is None else places.setdefault(text, len(places)) for text in texts]
        return ColumnProfile(name, list(places), column.spread(np.array(codes, np.int64)))

    def without(self, blanks: Collection[str]) -> "ColumnProfile":
        """Return the column with these texts treated as blanks."""
        if set(blanks).isdisjoint(self.values):
            return self
        values = [None if value in blanks else value for value in self.values]
        return ColumnProfile.of(self.name, Column([*values, None], self.codes))

    def or_else(self, other: "ColumnProfile") -> "ColumnProfile":
        """Return this column with its blanks filled from another, whose values stay distinct."""
        values = [*self.values, *(f"{other.name} {value}" for value in other.values)]
        fills = np.where(other.codes < 0, -1, other.codes + len(self.values))
        return self._renumbered(values, np.where(self.codes < 0, fills, self.codes))

    def where(self, is_kept: np.ndarray) -> "ColumnProfile":
        """Return the column restricted to the rows where `is_kept` is true."""
        if is_kept.all():
            return self
        return self._renumbered(self.values, self.codes[is_kept])

    def _renumbered(self, values: list[str], codes: np.ndarray) -> "ColumnProfile":
        """Return a column of this name, without the values that no row has."""
        used, codes = np.unique(np.append(-1, codes), return_inverse=True)
        return ColumnProfile(self.name, [values[code] for code in used[1:]], codes[1:] - 1)

    def per_row(self, per_value: Collection[float] | np.ndarray) -> np.ndarray:
        """Expand one number per distinct value to float64 [rows], with NaN for blank rows."""
        return np.append(np.array(per_value, float), np.nan)[self.codes]

    def is_among(self, values: Collection[str]) -> np.ndarray:
        """Return bool [rows]: whether each row's value is one of `values`."""
        return np.asarray(self.per_row([value in values for value in self.values]) == 1)

    @cached_property
    def counts(self) -> np.ndarray:
        """int64 [values]: the number of rows that hold each value."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @property
    def blank_share(self) -> float:
        return float((self.codes < 0).mean())

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """float64 [values]: each value as a number, or None unless all of them are numbers."""
        try:
            return np.array([_as_number(value) for value in self.values])
        except ValueError:
            return None

    @property
    def is_binary(self) -> bool:
        return len(self.values) == 2 and _share_that_parse(parse_binary, self.values) == 1

    @property
    def is_unique(self) -> bool:
        return len(self.values) >= max(20, 0.95 * self.counts.sum())

    @property
    def holds_objects(self) -> bool:
        return any(re.match(r'\[?"?\{\s*\\?"', value) for value in self.values[:100])

    @cached_property
    def _checked(self) -> list[str]:
        return self.values[:_VALUES_CHECKED]

    @cached_property
    def type(self) -> str:
        """The likeliest feature type."""
        if not self.values or self.holds_objects:
            return "id"
        if self.numbers is not None:
            return self._numeric_type(np.nan_to_num(self.numbers))
        is_id = names.names_an_id(self.name)
        # Any number parses as an epoch time, so mostly numeric postcodes would pass as times.
        may_be_time = names.names_a_time(self.name) or _share_that_parse(float, self._checked) < 0.5
        if not is_id and may_be_time and _share_that_parse(self._read_time, self._checked) >= 0.95:
            return "time"
        if not is_id and self._is_vector:
            return "vector"
        if self.separator:
            return "ids"
        return "text" if self._is_text else "id"

    def _numeric_type(self, numbers: np.ndarray) -> str:
        name_words = set(names.words(self.name))
        is_unnamed = "column" in name_words  # as in `column_3`, of a file without a header
        has_leading_zeros = any(re.match(r"0+[1-9]", value) for value in self.values)
        if names.names_an_id(self.name) or has_leading_zeros:
            return "id"
        moments = numbers[(numbers != 0) & (numbers != -1)]  # how programs write "no time"
        if len(moments) and names.names_a_time(self.name):
            if moments.min() > 1e7 or self.time_pattern:
                return "time"
        elif len(moments) and is_unnamed and _are_recent_epoch_times(moments):
            return "time"
        if (numbers % 1).any():
            return "number"
        if name_words & names.MEASURE_WORDS and len(numbers) > 2:
            return "number"
        if len(numbers) <= _FEW_VALUES:
            return "id"
        if not is_unnamed:
            are_codes = numbers.min() >= 1e4 and len(str(numbers.min())) == len(str(numbers.max()))
            return "id" if are_codes and self.counts.mean() > 3 else "number"
        # Without a name to go by: counts have a long tail or are often small, and ids do neither.
        rows_in_lowest_quarter = self.counts[np.argsort(numbers)][: len(numbers) // 4].sum()
        has_long_tail = np.median(numbers) < numbers.max() / 10
        is_count = has_long_tail or rows_in_lowest_quarter > 0.6 * self.counts.sum()
        return "number" if is_count else "id"

    @cached_property
    def time_pattern(self) -> str | None:
        """The time `format` that the job must state, or None if it needs none or none fits."""
        values = [value for value in self._checked if not is_zero(value)]
        if not values or proven_format(values):
            return None
        candidates = [*compact_forms(values[0]), *_OTHER_TIME_PATTERNS]
        for pattern in candidates:
            if _share_that_parse(partial(parse_time, form=pattern), values) == 1:
                return None if re.match(r"\d{4}-", values[0]) else pattern
        is_date = bool({"date", "datetime", "at"} & set(names.words(self.name)))
        if is_date and all(re.fullmatch(r"[34]\d{4}(\.\d+)?", value) for value in values):
            return "spreadsheet_days"
        return None

    @cached_property
    def _read_time(self) -> Callable[[str], float]:
        form = self.time_pattern or proven_format(self._checked)
        return partial(parse_time, form=form or ISO_MOMENTS)

    @cached_property
    def seconds(self) -> np.ndarray:
        """float64 [values]: epoch seconds, or NaN if not a time. May raise AmbiguousTimeError."""
        read = partial(
            parse_time, form=self.time_pattern or proven_format(self.values) or ISO_MOMENTS
        )
        seconds = []
        for value in self.values:
            try:
                seconds.append(read(value))
            except AmbiguousTimeError as error:
                raise AmbiguousTimeError(f"{quoted(value)} {error}") from None
            except ValueError:
                seconds.append(math.nan)
        return np.array(seconds)

    @property
    def _is_vector(self) -> bool:
        """Whether the values are equally long lists of numbers that are not all integers."""
        try:
            vectors = [
                vector for vector in map(parse_vector, self._checked[:200]) if vector is not None
            ]
        except ValueError:
            return False
        lengths = set(map(len, vectors))
        return len(lengths) == 1 and min(lengths) > 1 and bool((np.array(vectors) % 1).any())

    @cached_property
    def separator(self) -> str | None:
        """The separator if the values are lists, or else None.

        Commas and semicolons also occur in sentences, so they count only if the members recur
        often.
        """
        values = self._checked
        if all(value[:1] == "[" and value[-1:] == "]" for value in values):
            return None if _are_lists_of_sentences(values) else "|"
        are_spaced_numbers = all(re.fullmatch(r"[\d ]+", value) for value in values)
        if self.name.endswith(":token_seq") or are_spaced_numbers:
            return " "
        for mark in "|^;,":
            texts = [value for value in values if mark in value and value[0] != "["]
            if len(texts) < 0.1 * len(values) or (mark in ";," and self._is_named_text):
                continue
            members = [str(member).strip() for text in texts for member in parse_list(text, mark)]
            if len(set(members)) < len(members) * (1 if mark in "|^" else 0.5):
                return mark
        return None

    @property
    def _is_named_text(self) -> bool:
        return bool((names.TEXT_WORDS | names.REVIEW_WORDS) & set(names.words(self.name)[-1:]))

    @property
    def _is_text(self) -> bool:
        """Whether the values are free text. Categories may have several words too, but are few."""
        values = self._checked
        words_a_value = float(np.mean([len(_WORD.findall(value)) for value in values]))
        if np.mean([_UNSPACED_SCRIPT.search(value) is not None for value in values]) > 0.5:
            words_a_value = math.inf
        elif np.mean([" " in value for value in values]) < 0.5:
            return False
        if self._is_named_text:
            return bool(words_a_value >= 1)
        return bool(words_a_value >= 2.5 and (len(self.values) > 200 or self.is_unique))

    def is_determined_by(self, other: "ColumnProfile") -> bool:
        """Return whether rows that agree on `other` mostly agree on this column too.

        This is an approximate functional dependency. The first row of each value of `other` is no
        evidence, so at least one value must repeat.
        """
        known = (self.codes >= 0) & (other.codes >= 0)
        pairs = len(np.unique(other.codes[known] * len(self.values) + self.codes[known]))
        groups = len(np.unique(other.codes[known]))
        return pairs - groups <= 0.1 * min(groups, known.sum() - groups) and known.sum() > groups

    def explains(self, labels: np.ndarray) -> float:
        """Return the share of the variance of `labels`, float64 [rows], that this explains."""
        return explained_variance(self._as_predictor(), labels, self.type == "number")

    def gives_away(self, labels: np.ndarray) -> bool:
        return leaked_variance(self._as_predictor(), labels, self.type == "number") is not None

    def _as_predictor(self) -> np.ndarray:
        if self.type == "number" and self.numbers is not None:
            return self.per_row(self.numbers)
        return self.per_row(range(len(self.values)))

"""What a column holds, judged from a sample."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embeddings.keys import canonical_id
from recommender.data.frame import Column
from recommender.data.values import (
    AmbiguousTimeError,
    parse_binary,
    parse_list,
    parse_number,
    parse_time,
)

_ID_WORDS = {"id", "code", "no", "key", "zip", "postcode", "sku", "isbn", "uid", "uuid", "hash"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "hour", "epoch"}
_FEW_VALUES = 30  # up to so many distinct whole numbers are taken for categories
_VALUES_CHECKED = 3000
_LEAK_R_SQUARED = 0.97


def words(name: str) -> list[str]:
    """The lower-case words of a name in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _all_parse(read: Callable[[str], object], values: list[str]) -> bool:
    for value in values:
        try:
            read(value)
        except AmbiguousTimeError:
            continue
        except ValueError:
            return False
    return True


def _as_number(text: str) -> float:
    """`1,234` is ambiguous, but it is a number under either reading."""
    if re.fullmatch(r"\d+,\d{3}", text):
        text = text.replace(",", ".")
    return parse_number(text)


def _are_recent_epoch_times(numbers: np.ndarray) -> bool:
    """From 1989 to 2049, in seconds or milliseconds."""
    seconds = np.where(numbers > 1e11, numbers / 1000, numbers)
    return bool(((seconds > 6e8) & (seconds < 2.5e9)).all())


@dataclass
class ColumnProfile:
    """A dictionary-encoded column of the sample, with heuristics for its type and its use."""

    name: str
    values: list[str]
    """The distinct ones, blanks aside."""
    codes: np.ndarray
    """int64 [rows]: the index of each row's value, or -1 for a blank."""

    @staticmethod
    def of(name: str, column: Column) -> "ColumnProfile":
        places: dict[str, int] = {}
        texts = map(canonical_id, column.values)
        codes = [-1 if text is None else places.setdefault(text, len(places)) for text in texts]
        return ColumnProfile(name, list(places), column.spread(np.array(codes, np.int64)))

    def without(self, words: Collection[str]) -> "ColumnProfile":
        """With these lower-case texts taken for blanks."""
        values = [None if value.casefold() in words else value for value in self.values]
        return ColumnProfile.of(self.name, Column([*values, None], self.codes))

    @cached_property
    def counts(self) -> np.ndarray:
        """int64 [values]: the number of rows that hold each value."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """float64 [values], if all of them are numbers."""
        try:
            return np.array([_as_number(value) for value in self.values])
        except ValueError:
            return None

    @property
    def is_binary(self) -> bool:
        return len(self.values) == 2 and _all_parse(parse_binary, self.values)

    @cached_property
    def separator(self) -> str | None:
        """Of a list. Commas also come in sentences, so they must cut into members that recur."""
        values = self.values[:_VALUES_CHECKED]
        if all(value[:1] == "[" and value[-1:] == "]" for value in values):
            return "|"
        for mark in "|;,":
            texts = [value for value in values if mark in value and value[0] != "["]
            members = [str(member).strip() for text in texts for member in parse_list(text, mark)]
            max_distinct_share = 1 if mark == "|" else 0.5
            members_recur = len(set(members)) < len(members) * max_distinct_share
            if len(texts) >= 0.1 * len(values) and members_recur:
                return mark
        return None

    @cached_property
    def type(self) -> str:
        """The likeliest feature type: id, ids, number or time."""
        if self.numbers is not None:
            return self._numeric_type(np.nan_to_num(self.numbers))
        if _all_parse(parse_time, self.values[:_VALUES_CHECKED]):
            return "time"
        return "ids" if self.separator else "id"

    def _numeric_type(self, numbers: np.ndarray) -> str:
        name_words = set(words(self.name))
        is_unnamed = "column" in name_words  # as in `column_3`, of a file without a header
        has_leading_zeros = any(re.match(r"0\d", value) for value in self.values)
        if name_words & _ID_WORDS or has_leading_zeros:
            return "id"
        if name_words & _TIME_WORDS and numbers.min() > 1e7:
            return "time"
        if is_unnamed and _are_recent_epoch_times(numbers):
            return "time"
        if (numbers % 1).any():
            return "number"
        if len(numbers) <= _FEW_VALUES:
            return "id"
        if not is_unnamed:
            return "number"
        # Without a name to go by: among counts the small ones are common, and among ids none is.
        rows_in_lowest_quarter = self.counts[np.argsort(numbers)][: len(numbers) // 4].sum()
        return "number" if rows_in_lowest_quarter > 0.6 * self.counts.sum() else "id"

    @property
    def is_unique(self) -> bool:
        return len(self.values) >= max(20, 0.95 * self.counts.sum())

    def is_determined_by(self, other: "ColumnProfile") -> bool:
        """An approximate functional dependency: rows that agree on `other` mostly agree here."""
        known = (self.codes >= 0) & (other.codes >= 0)
        pairs = np.unique(other.codes[known] * len(self.values) + self.codes[known])
        return len(pairs) <= 1.1 * len(np.unique(other.codes[known]))

    def leaks(self, labels: np.ndarray) -> bool:
        """Whether this column alone all but predicts `labels`, float64 [rows].

        A target encoding (the mean label of each value) is fitted on the even rows, and scored by
        its R squared on the odd rows.
        """
        labelled = np.isfinite(labels)
        groups = self.codes[labelled] + 1  # blanks are group 0
        labels = labels[labelled]
        if len(labels) < 40 or not labels.var():
            return False
        if self.numbers is not None and len(self.values) > _FEW_VALUES and self.type == "number":
            bins = self._quantile_bins(self.numbers, min(256, len(labels) // 10))
            groups = np.append(0, 1 + bins)[groups]
        group_count = groups.max() + 1
        counts = np.bincount(groups[::2], minlength=group_count)
        sums = np.bincount(groups[::2], weights=labels[::2], minlength=group_count)
        means = np.where(counts, sums / np.maximum(counts, 1), labels.mean())
        squared_error = np.mean((labels[1::2] - means[groups[1::2]]) ** 2)
        return bool(1 - squared_error / labels.var() > _LEAK_R_SQUARED)

    def _quantile_bins(self, numbers: np.ndarray, bin_count: int) -> np.ndarray:
        """int64 [values]: each value's bin, among bins of about equally many rows."""
        order = np.argsort(numbers)
        mid_ranks = np.empty(len(self.values))
        mid_ranks[order] = self.counts[order].cumsum() - self.counts[order] / 2
        return (mid_ranks / self.counts.sum() * bin_count).astype(np.int64)

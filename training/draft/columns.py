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
_FEW, _LOOKED_AT, _GIVEAWAY = 30, 3000, 0.97


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _all(read: Callable[[str], object], values: list[str]) -> bool:
    for value in values:
        try:
            read(value)
        except AmbiguousTimeError:
            continue
        except ValueError:
            return False
    return True


@dataclass
class ColumnProfile:
    name: str
    values: list[str]
    """The distinct ones, blanks aside."""
    codes: np.ndarray
    """Per row, the place of its value, or -1."""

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
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """Of the distinct values, if all are numbers."""
        try:
            return np.array(
                [
                    parse_number(v.replace(",", ".") if re.fullmatch(r"\d+,\d{3}", v) else v)
                    for v in self.values
                ]
            )
        except ValueError:
            return None

    @property
    def is_binary(self) -> bool:
        return len(self.values) == 2 and _all(parse_binary, self.values)

    @cached_property
    def separator(self) -> str | None:
        """Of a list. Commas also come in sentences, so they must cut into members that recur."""
        some = self.values[:_LOOKED_AT]
        if all(value[:1] == "[" and value[-1:] == "]" for value in some):
            return "|"
        for mark in "|;,":
            lists = [parse_list(value, mark) for value in some if mark in value and value[0] != "["]
            members = {str(member).strip() for own in lists for member in own}
            recurs = len(members) < sum(map(len, lists)) * (1 if mark == "|" else 0.5)
            if len(lists) >= 0.1 * len(some) and recurs:
                return mark
        return None

    @cached_property
    def type(self) -> str:
        own, numbers = set(words(self.name)), self.numbers
        if numbers is None:
            if _all(parse_time, self.values[:_LOOKED_AT]):
                return "time"
            return "ids" if self.separator else "id"
        numbers = np.nan_to_num(numbers)
        in_seconds = np.where(numbers > 1e11, numbers / 1000, numbers)
        is_recent = ((in_seconds > 6e8) & (in_seconds < 2.5e9)).all()
        if own & _ID_WORDS or any(re.match(r"0\d", value) for value in self.values):
            return "id"
        if (own & _TIME_WORDS and numbers.min() > 1e7) or (is_recent and "column" in own):
            return "time"
        if (numbers % 1).any() or (len(numbers) > _FEW and "column" not in own):
            return "number"
        # Without a name to go by: among counts the small ones are common, and among ids none is.
        small = self.counts[np.argsort(numbers)][: len(numbers) // 4].sum()
        return "number" if len(numbers) > _FEW and small > 0.6 * self.counts.sum() else "id"

    @property
    def is_unique(self) -> bool:
        return len(self.values) >= max(20, 0.95 * self.counts.sum())

    def follows(self, other: "ColumnProfile") -> bool:
        """Whether rows that agree on `other` nearly always agree on this."""
        known = (self.codes >= 0) & (other.codes >= 0)
        pairs = np.unique(other.codes[known] * len(self.values) + self.codes[known])
        return len(pairs) <= 1.1 * len(np.unique(other.codes[known]))

    def gives_away(self, labels: np.ndarray) -> bool:
        """Whether label means by value, learnt on half the rows, all but predict the other half."""
        known = np.isfinite(labels)
        codes, labels = self.codes[known] + 1, labels[known]
        if len(labels) < 40 or not labels.var():
            return False
        if self.numbers is not None and len(self.values) > _FEW and self.type == "number":
            order, middles = np.argsort(self.numbers), np.empty(len(self.values))
            middles[order] = self.counts[order].cumsum() - self.counts[order] / 2
            bins = middles / self.counts.sum() * min(256, len(labels) // 10)
            codes = np.append(0, 1 + bins.astype(np.int64))[codes]
        size = codes.max() + 1
        counts, sums = (np.bincount(codes[::2], w, size) for w in (None, labels[::2]))
        guesses = np.where(counts, sums / np.maximum(counts, 1), labels.mean())[codes[1::2]]
        return bool(1 - np.mean((labels[1::2] - guesses) ** 2) / labels.var() > _GIVEAWAY)

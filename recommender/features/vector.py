"""The `vector` type: a precomputed embedding, given as a list of numbers of a fixed length."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from recommender.data.frame import Frame
from recommender.errors import InputError
from recommender.features.encoder import ColumnStatistics, FeatureEncoder, FeatureSettings

MAX_VECTOR_LENGTH = 4096
_MAX_COMPONENT = 1e15
_SEPARATORS = "|;,"


class VectorSettings(FeatureSettings):
    """The mean and deviation of each component of the vector, over the training rows."""

    means: list[float] = []
    deviations: list[float] = []


SettingsType = TypeVar("SettingsType", bound=VectorSettings)


class DenseEncoder(FeatureEncoder[SettingsType]):
    """A feature that consists of many number columns, which are all present or all missing."""

    @property
    def statistics(self) -> list[ColumnStatistics]:
        return list(map(ColumnStatistics, self.settings.means, self.settings.deviations))

    def with_statistics(self, statistics: Sequence[ColumnStatistics]) -> Self:
        changes = {
            "means": [column.mean for column in statistics],
            "deviations": [column.deviation for column in statistics],
        }
        return type(self)(self.name, self.settings.model_copy(update=changes), self.of_item)

    def _with_length(self, length: int) -> Self:
        return self.with_statistics([ColumnStatistics(0.0, 1.0)] * length)

    def _number_columns(
        self, frame: Frame, vectors: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """Return the number columns, given a vector or None for each of the distinct values."""
        by_value = np.full((len(vectors), len(self.statistics)), np.nan, np.float32)
        for place, vector in enumerate(vectors):
            if vector is not None:
                by_value[place] = vector
        return list(by_value[frame.column(self.name).positions(frame.size)].T)


class VectorEncoder(DenseEncoder[VectorSettings]):
    """Encodes a vector as number columns. The first readable value sets the vector's length."""

    type_name = "vector"
    value_kind = "vector"
    Settings = VectorSettings

    def settled(self, values: Iterable[str], find_folder: Callable[[str], Path | None]) -> Self:
        reason = "every value is blank"
        for value in values:
            try:
                vector = parse_vector(value)
            except ValueError as error:
                reason = f"a value {error}"
                continue
            if vector is not None:
                return self._with_length(len(vector))
        raise InputError(f"its column holds no vector: {reason}.", f"features.{self.name}")

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        return self._number_columns(frame, frame.parse(self.name, self._read, None))

    def _read(self, value: object) -> np.ndarray | None:
        vector = parse_vector(value)
        length = len(self.settings.means)
        if vector is not None and len(vector) != length:
            raise ValueError(f"has {len(vector):,} numbers, where the others have {length:,}")
        return vector


def parse_vector(value: object) -> np.ndarray | None:
    """Parse a list, or its text as JSON, Python, NumPy or SQL writes it. Return None if missing."""
    members = _members(value) if isinstance(value, str) else value
    if members is None or members == []:
        return None
    if isinstance(members, list) and len(members) > MAX_VECTOR_LENGTH:
        raise ValueError(f"has more than {MAX_VECTOR_LENGTH:,} numbers")
    with suppress(ValueError, TypeError, OverflowError):
        vector = np.array(members, np.float64)
        if vector.ndim == 1 and (np.abs(vector) < _MAX_COMPONENT).all():
            return vector
    raise ValueError(f"is not a list of finite numbers below {_MAX_COMPONENT:g}")


def _members(text: str) -> list[str]:
    text = text.strip().strip("[](){}").replace('"', "").replace("'", "")
    separator = next((mark for mark in _SEPARATORS if mark in text), None)
    return text.split(separator, MAX_VECTOR_LENGTH)

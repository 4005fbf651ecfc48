"""The `count` and `cross` types. They have no column, and derive from a row's `id` features."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field, field_validator

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, mix
from embeddings.tables import Slot
from recommender.config.job import MAX_DERIVED_FROM, TABLE_KEYS, VOCABULARY_KEYS
from recommender.config.section import Many, Section, Text, Texts
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags
from recommender.data.values import parse_duration
from recommender.features.encoder import (
    ColumnStatistics,
    FeatureEncoder,
    FeatureSettings,
    SettingsType,
)


def combined_keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a key for each row's combination of ids, or `MISSING_KEY` if one id is missing."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for keys in columns:
        hashes = mix(hashes + keys.view(np.uint64))
    is_missing = np.any([keys == MISSING_KEY for keys in columns], axis=0)
    return np.where(is_missing, MISSING_KEY, hashes.view(np.int64))


class DerivedEncoder(FeatureEncoder[SettingsType]):
    """A feature derived from others. It is computed per row, as it may depend on user and item."""

    value_kind = "derived"

    @property
    def columns(self) -> dict[str, str]:
        return {}

    @property
    def sources(self) -> list[str]:
        """The names of the `id` features that it is derived from."""
        raise NotImplementedError


class CrossOptions(Section):
    """The job-file keys of a `cross` feature."""

    columns: Annotated[Many[Text], Field(min_length=2, max_length=MAX_DERIVED_FROM)]


class CrossSettings(FeatureSettings):
    """The table that a `cross` feature reads."""

    table: str
    dim: int
    columns: list[str]


class CrossEncoder(DerivedEncoder[CrossSettings]):
    """Encodes each combination of the columns' ids as one id."""

    type_name = "cross"
    Options = CrossOptions
    table_keys = TABLE_KEYS | VOCABULARY_KEYS
    Settings = CrossSettings

    @property
    def sources(self) -> list[str]:
        return self.settings.columns

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self.sources

    @cached_property
    def slots(self) -> list[Slot]:
        return [Slot(self.name, self.settings.table, self.settings.dim)]

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        return [SharedBags(Bags(combined_keys(list(map(frame.role_keys, self.sources)))))]


class CountOptions(Section):
    """The job-file keys of a `count` feature."""

    by: Annotated[Texts, Field(min_length=1, max_length=MAX_DERIVED_FROM)]
    """An event is counted if it has the same values as the row in these columns."""
    window: Text
    """A duration such as `1h`. The window ends just before the row's time."""
    event: Annotated[Texts, Field(max_length=100)] = []
    """The event types to count. The default is all types."""

    @field_validator("window")
    @classmethod
    def _window(cls, text: str) -> str:
        parse_duration(text)
        return text


class CountSettings(FeatureSettings):
    """A `count` feature's options, and the training rows' mean and deviation of log(1 + count)."""

    by: list[str]
    window: str
    event: list[str]
    mean: float = 0.0
    deviation: float = 1.0


class CountEncoder(DerivedEncoder[CountSettings]):
    """Encodes a count as a column of NaN, which `WindowCounts` then fills from the event log."""

    type_name = "count"
    Options = CountOptions
    Settings = CountSettings

    @property
    def sources(self) -> list[str]:
        return self.settings.by

    @cached_property
    def seconds(self) -> float:
        return parse_duration(self.settings.window)

    @property
    def layout(self) -> tuple[object, ...]:
        return self.type_name, self.sources, self.seconds, self.settings.event

    @property
    def statistics(self) -> list[ColumnStatistics]:
        return [ColumnStatistics(self.settings.mean, self.settings.deviation)]

    def with_statistics(self, statistics: Sequence[ColumnStatistics]) -> Self:
        (column,) = statistics
        return type(self)(self.name, self.settings.model_copy(update=column._asdict()))

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        return [np.full(frame.size, np.nan)]

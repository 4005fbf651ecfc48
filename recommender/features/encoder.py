"""The interface of a feature type.

To add a type, subclass `FeatureEncoder` in a file of this folder, and list it in `registry.py`.
Another package subclasses the simpler `Feature` of `plugin.py`.
"""

from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from embeddings.tables import Slot
from recommender.config.section import Section
from recommender.data.frame import Frame
from recommender.data.rows import SharedBags


class FeatureSettings(BaseModel):
    """What a version stores about one feature. The fields of a subclass are a stored format.

    A job fills the fields by name, from the type's `Options` and from the feature's `table` and
    `dim`. No option may therefore be called `table` or `dim`.
    """

    model_config = ConfigDict(frozen=True)


class ColumnStatistics(NamedTuple):
    """The mean and standard deviation of one number column, over the training rows."""

    mean: float
    deviation: float


SettingsType = TypeVar("SettingsType", bound=FeatureSettings)


@dataclass(frozen=True)
class FeatureEncoder(ABC, Generic[SettingsType]):
    """Turns one feature's raw values into model input, in training and in serving alike.

    A feature gives bags of id keys (`slots` and `encode_bags`), columns of numbers (`statistics`
    and `encode_numbers`), or both. Values are read through the frame, which notes the bad ones.
    """

    name: str
    """The feature's name, which is also the name of its column."""
    settings: SettingsType
    of_item: bool = False
    """Whether it describes the item, and not the user or the context."""

    type_name: ClassVar[str]
    """Its `type` in a job file."""
    value_kind: ClassVar[Literal["id", "list", "number", "time", "text", "vector", "derived"]]
    """How readers and filters treat the values of its column. A list also needs a `separator`."""
    Options: ClassVar[type[Section]] = Section
    """The job-file keys that only this type has."""
    table_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys of `FeatureOptions` that apply to this type."""
    Settings: ClassVar[type[FeatureSettings]]

    @property
    def columns(self) -> dict[str, str]:
        """The columns that it reads, each with the job-file key that names it."""
        return {self.name: f"features.{self.name}"}

    def settled(self, values: Iterable[str], find_folder: Callable[[str], Path | None]) -> Self:
        """Return the feature with the settings that depend on the data or on the job's files.

        `values` lazily yields the non-blank values of its column.
        """
        return self

    def continuing(self, parent: Self) -> Self:
        """Return the feature with the settings that a warm start must take from its parent's."""
        return self

    @property
    def layout(self) -> tuple[object, ...]:
        """The settings that must be unchanged for a warm start. They do not depend on the data."""
        return self.type_name, [(slot.table, slot.dim) for slot in self.slots]

    @property
    def seconds_a_value(self) -> float:
        """The rough seconds to encode one value, or 0 if that is no slower than reading it."""
        return 0.0

    @cached_property
    def slots(self) -> list[Slot]:
        """The feature's pooled embedding lookups."""
        return []

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        """Return the bags for each of `slots`. None is empty: a missing value is `MISSING_KEY`."""
        return []

    @property
    def statistics(self) -> list[ColumnStatistics]:
        """The statistics of each of its number columns."""
        return []

    def with_statistics(self, statistics: Sequence[ColumnStatistics]) -> Self:
        """Return the feature with the statistics that data preparation measured for its columns."""
        return self

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        """Return its number columns, each [rows], not yet standardised. NaN is a missing value."""
        return []

    @property
    def separator(self) -> str | None:
        """The separator between the members of a list that is written as text."""
        return None

    @property
    def timezone(self) -> tzinfo:
        """The time zone of the timestamps in its column that have no UTC offset."""
        return UTC


Feature = FeatureEncoder[Any]


def slots_of(features: Sequence[Feature]) -> list[Slot]:
    return [slot for feature in features for slot in feature.slots]


def number_count(features: Sequence[Feature]) -> int:
    return sum(len(feature.statistics) for feature in features)

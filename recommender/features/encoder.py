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

    A job fills them by name: from the type's `Options`, and from the feature's `table` and `dim`.
    No option may have one of those two names.
    """

    model_config = ConfigDict(frozen=True)


class ColumnStatistics(NamedTuple):
    """Of one number column, over the training rows."""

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
    """Also the name of its column."""
    settings: SettingsType
    of_item: bool = False
    """Whether it describes the item, not the user or the occasion."""

    type_name: ClassVar[str]
    """Its `type` in a job file."""
    value_kind: ClassVar[Literal["id", "list", "number", "time", "text", "vector", "derived"]]
    """How readers and filters treat the values of its column. A list also needs a `separator`."""
    Options: ClassVar[type[Section]] = Section
    """The job-file keys that only this type has."""
    table_keys: ClassVar[frozenset[str]] = frozenset()
    """Those keys of `FeatureOptions` that apply to this type."""
    Settings: ClassVar[type[FeatureSettings]]

    @property
    def columns(self) -> dict[str, str]:
        """The columns that it reads, each with the job-file key that names it."""
        return {self.name: f"features.{self.name}"}

    def settled(self, values: Iterable[str], find_folder: Callable[[str], Path | None]) -> Self:
        """The feature with the settings that only the data or the job's files can tell.

        `values` are its column's, none blank, and are read only as far as they are asked for.
        """
        return self

    def continuing(self, parent: Self) -> Self:
        """Return the feature with the settings that a warm start must take from its parent's."""
        return self

    @property
    def layout(self) -> tuple[object, ...]:
        """What a warm start must find unchanged. It is known before any data is read."""
        return self.type_name, [(slot.table, slot.dim) for slot in self.slots]

    @property
    def seconds_a_value(self) -> float:
        """Roughly, where encoding takes far longer than reading the value's bytes."""
        return 0.0

    @cached_property
    def slots(self) -> list[Slot]:
        """Its pooled lookups."""
        return []

    def encode_bags(self, frame: Frame, time_formats: Mapping[str, str]) -> list[SharedBags]:
        """One for each of `slots`. No bag is empty: a missing value is `MISSING_KEY`."""
        return []

    @property
    def statistics(self) -> list[ColumnStatistics]:
        """One for each of its number columns."""
        return []

    def with_statistics(self, statistics: Sequence[ColumnStatistics]) -> Self:
        """The feature as it is once preparation has measured its number columns."""
        return self

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        """Its number columns, each [rows], not yet standardised. NaN is a missing value."""
        return []

    @property
    def separator(self) -> str | None:
        """Between the members of a list that is written as text."""
        return None

    @property
    def timezone(self) -> tzinfo:
        """Of times in its column that have no offset."""
        return UTC


Feature = FeatureEncoder[Any]


def slots_of(features: Sequence[Feature]) -> list[Slot]:
    return [slot for feature in features for slot in feature.slots]


def number_count(features: Sequence[Feature]) -> int:
    return sum(len(feature.statistics) for feature in features)

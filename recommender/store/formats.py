"""The stored form of a schema and of a component.

These classes exist only to be stored, so that the classes that do the work are free to change.
To change one of these, raise `FORMAT_VERSION` and add a step to `upgrade.py`.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from pydantic import BaseModel

from recommender.config.job import Condition, LabelTask, Task
from recommender.errors import ShardrecError, quoted
from recommender.features.encoder import Feature
from recommender.features.registry import FEATURE_TYPES
from recommender.features.schema import (
    Calibration,
    EventSettings,
    HashedColumn,
    RowHashing,
    Schema,
    SideInfo,
    Target,
)

FORMAT_VERSION = 7


class StoredComponent(BaseModel):
    """One named model of a version."""

    name: str
    type: str
    """A `model.type`. The family that has registered it reads the component's files."""
    folder: str
    """Within the version. Empty where the files lie in the version's own folder."""
    options: dict[str, Any]
    """The family's `Options`, with every default filled in."""


class StoredFeature(BaseModel):
    """One feature. `settings` holds the `Settings` of its type."""

    name: str
    type: str
    of_item: bool
    settings: dict[str, Any]

    @staticmethod
    def of(feature: Feature) -> StoredFeature:
        return StoredFeature(
            name=feature.name,
            type=feature.type_name,
            of_item=feature.of_item,
            settings=feature.settings.model_dump(),
        )

    def load(self) -> Feature:
        if self.type not in FEATURE_TYPES:
            raise ShardrecError(
                f"This shardrec has no feature type {quoted(self.type)}. Upgrade it."
            )
        encoder = FEATURE_TYPES[self.type]
        return encoder(self.name, encoder.Settings.model_validate(self.settings), self.of_item)


class StoredSide(BaseModel):
    """A `SideInfo`."""

    key: str
    own_key: str
    columns: list[str]
    shadowed: list[str] = []

    @staticmethod
    def of(side: SideInfo) -> StoredSide:
        return StoredSide(
            key=side.key, own_key=side.side_key, columns=side.columns, shadowed=side.shadowed
        )

    def load(self) -> SideInfo:
        return SideInfo(self.key, self.own_key, self.columns, self.shadowed)


class StoredHashedColumn(BaseModel):
    """A `HashedColumn`."""

    name: str
    separator: str | None
    time_pattern: str | None
    numeric: bool


class StoredRowHashing(BaseModel):
    """A `RowHashing`."""

    columns: list[StoredHashedColumn]
    missing: list[str]
    decimal: str | None
    revision: int

    @staticmethod
    def of(hashing: RowHashing) -> StoredRowHashing:
        columns = [
            StoredHashedColumn(
                name=column.name,
                separator=column.separator,
                time_pattern=column.time_pattern,
                numeric=column.numeric,
            )
            for column in hashing.columns
        ]
        return StoredRowHashing(
            columns=columns,
            missing=hashing.missing,
            decimal=hashing.decimal,
            revision=hashing.revision,
        )

    def load(self) -> RowHashing:
        columns = [
            HashedColumn(column.name, column.separator, column.time_pattern, column.numeric)
            for column in self.columns
        ]
        return RowHashing(columns, self.missing, self.decimal, self.revision)


class StoredEvents(BaseModel):
    """An `EventSettings`."""

    order_column: str | None
    timezone: str | None
    keeps_repeats: bool
    repeats: bool
    weights: dict[str, float]
    negatives_are_impressions: bool
    marks_stored_events: bool


class StoredCalibration(BaseModel):
    """A `Calibration`."""

    linear_share: float
    slope: float
    shift: float
    live: StoredCalibration | None = None

    @staticmethod
    def of(calibration: Calibration) -> StoredCalibration:
        return StoredCalibration(**asdict(calibration))

    def load(self) -> Calibration:
        live = self.live.load() if self.live else None
        return Calibration(self.linear_share, self.slope, self.shift, live)


class StoredTarget(BaseModel):
    """A `Target`."""

    name: str | None
    task: LabelTask
    label: Condition
    mean: float
    deviation: float
    range: tuple[float, float] | None
    calibration: StoredCalibration

    @staticmethod
    def of(target: Target) -> StoredTarget:
        return StoredTarget(
            name=target.name,
            task=target.task,
            label=target.label,
            mean=target.mean,
            deviation=target.deviation,
            range=target.range,
            calibration=StoredCalibration.of(target.calibration),
        )

    def load(self) -> Target:
        calibration = self.calibration.load()
        return Target(
            self.name, self.task, self.label, self.mean, self.deviation, self.range, calibration
        )


class StoredSchema(BaseModel):
    """A `Schema`."""

    task: Task
    features: list[StoredFeature]
    user: str | None
    item: str | None
    targets: list[StoredTarget]
    columns: list[str]
    sides: list[StoredSide]
    time_formats: dict[str, str]
    missing: list[str] = []
    decimal: str | None = None
    row_hashing: StoredRowHashing | None = None
    events: StoredEvents
    placeholders: list[str]
    listed_at: float | None
    has_positives: bool

    @staticmethod
    def of(schema: Schema) -> StoredSchema:
        return StoredSchema(
            task=schema.task,
            features=[StoredFeature.of(feature) for feature in schema.features],
            user=schema.user,
            item=schema.item,
            targets=[StoredTarget.of(target) for target in schema.targets],
            columns=schema.columns,
            sides=[StoredSide.of(side) for side in schema.sides],
            time_formats=schema.time_formats,
            missing=schema.missing,
            decimal=schema.decimal,
            row_hashing=StoredRowHashing.of(schema.row_hashing) if schema.row_hashing else None,
            events=StoredEvents(**asdict(schema.events)),
            placeholders=schema.placeholders,
            listed_at=schema.listed_at,
            has_positives=schema.has_positives,
        )

    def load(self) -> Schema:
        return Schema(
            task=self.task,
            features=[feature.load() for feature in self.features],
            user=self.user,
            item=self.item,
            targets=[target.load() for target in self.targets],
            columns=self.columns,
            sides=[side.load() for side in self.sides],
            time_formats=self.time_formats,
            missing=self.missing,
            decimal=self.decimal,
            row_hashing=self.row_hashing.load() if self.row_hashing else None,
            events=EventSettings(**self.events.model_dump()),
            placeholders=self.placeholders,
            listed_at=self.listed_at,
            has_positives=self.has_positives,
        )

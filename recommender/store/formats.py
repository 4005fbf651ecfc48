"""The stored form of a schema and of a component.

To change a field of these classes, or of those that they hold, raise `FORMAT_VERSION` and add a
step to `upgrade.py`.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from pydantic import BaseModel

from recommender.config.job import Task
from recommender.features.encoder import Feature
from recommender.features.registry import load_feature
from recommender.features.schema import (
    EventSettings,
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
    """The path within the version. Empty if the files are in the version's own folder."""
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
        return load_feature(self.name, self.type, self.settings, self.of_item)


class StoredSchema(BaseModel):
    """The stored form of a `Schema`.

    Its feature types are not resolved, so a version can be listed even if a plug-in is missing.
    """

    task: Task
    features: list[StoredFeature]
    user: str | None
    item: str | None
    targets: list[Target]
    columns: list[str]
    sides: list[SideInfo]
    time_formats: dict[str, str]
    missing: list[str] = []
    decimal: str | None = None
    row_hashing: RowHashing | None = None
    events: EventSettings
    placeholders: list[str]
    listed_at: float | None
    has_positives: bool
    item_time: str | None
    visitor: str | None = None
    variant_of: str | None = None
    list_column: str | None = None
    position: str | None = None

    @staticmethod
    def of(schema: Schema) -> StoredSchema:
        values = {each.name: getattr(schema, each.name) for each in fields(schema)}
        return StoredSchema(**values | {"features": list(map(StoredFeature.of, schema.features))})

    def load(self) -> Schema:
        values: dict[str, Any] = {"features": [feature.load() for feature in self.features]}
        return Schema(**dict(self) | values)

"""A job's settings with every default filled in, and what was learnt from its data."""

from __future__ import annotations

from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from embeddings.tables import Slot
from recommender.config.job import Condition, FeatureOptions, JobSpec, Network, Task
from recommender.errors import InputError, quoted

LAYERS: dict[Network, list[int]] = {
    "dcn": [128, 64],
    "dlrm": [128, 64],
    "deepfm": [128, 64],
    "two_tower": [],
}


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: object) -> Self:
        """A changed copy. pydantic's own would carry the cached properties over."""
        return type(self)(
            **{name: getattr(self, name) for name in type(self).model_fields} | changes
        )


class Feature(Stored):
    name: str
    type: Literal["id", "ids", "number", "time"]
    dim: int
    table: str
    separator: str = "|"
    pooling: Literal["sum", "mean"] = "mean"
    weights: str | None = None
    timezone: str = "UTC"
    of_item: bool = False
    """Whether it describes the item, not the user or the occasion."""
    mean: float = 0.0
    deviation: float = 1.0
    """Of a number's signed logarithm, over the training rows."""

    @cached_property
    def slots(self) -> list[Slot]:
        if self.type == "time":
            names = [f"{self.name}.hour", f"{self.name}.weekday"]
            return [Slot(name, name, self.dim) for name in names]
        if self.type == "ids":
            return [Slot(self.name, self.table, self.dim, self.pooling, self.weights is not None)]
        return [Slot(self.name, self.table, self.dim)] if self.type == "id" else []

    @property
    def columns(self) -> list[str]:
        return [self.name, self.weights] if self.weights else [self.name]


class SideInfo(Stored):
    key: str
    """The log's column that leads to this table."""
    own_key: str
    columns: list[str]
    shadowed: list[str] = []
    """Columns that only share their name with one of the log's, such as the job's user. They can
    be filtered on and shown, but never stand in for the log's value."""

    @cached_property
    def joined(self) -> list[str]:
        return [name for name in self.columns if name not in self.shadowed]


class HashedColumn(Stored):
    """A column whose values decide a row's side of the random split, and how they are read."""

    name: str
    separator: str | None = None
    time_pattern: str | None = None
    numeric: bool = False


class RowHashing(Stored):
    """How a row is read for the random split. A model's later jobs take this over."""

    columns: list[HashedColumn]
    missing: list[str]
    decimal: str | None

    @property
    def numeric(self) -> set[str]:
        return {column.name for column in self.columns if column.numeric}


class Schema(Stored):
    task: Task
    network: Network
    dim: int
    layers: list[int]
    features: list[Feature]
    user: str | None
    item: str | None
    label: Condition | None
    label_mean: float = 0.0
    label_deviation: float = 1.0
    columns: list[str] = []
    """Of the training files, side tables aside."""
    sides: list[SideInfo] = []
    time_formats: dict[str, str] = {}
    missing: list[str] = []
    decimal: str | None = None
    """These two are the log's `format`, which holds for values in requests too."""
    row_hashing: RowHashing | None = None
    """None in a version that does not record it: it hashed all `columns`, as its job read them."""

    @classmethod
    def of(cls, spec: JobSpec) -> Schema:
        retrieval = spec.task == "retrieval"
        network = spec.model.type or ("two_tower" if retrieval else "dcn")
        dim = spec.model.dim or (64 if retrieval else 16)
        options = spec.all_features()
        tables = _table_names(options)
        dims = {tables[name]: option.dim for name, option in options.items() if option.dim}
        features = [
            Feature(
                name=name,
                dim=dims.get(tables[name], dim),
                table=tables[name],
                of_item=name == spec.item,
                **option.model_dump(
                    include={"type", "separator", "pooling", "weights", "timezone"}
                ),
            )
            for name, option in options.items()
        ]
        return cls(
            task=spec.task,
            network=network,
            dim=dim,
            layers=LAYERS[network] if spec.model.layers is None else spec.model.layers,
            features=features,
            user=spec.user,
            item=spec.item,
            label=spec.label,
            missing=spec.data.format.missing,
            decimal=spec.data.format.decimal,
            time_formats={name: option.format for name, option in options.items() if option.format},
        )

    def check_names(self) -> None:
        """Refuse a feature that would take the place of a lookup that another one brings along."""
        derived = {
            slot.name: (feature, slot)
            for feature in self.features
            if feature.type == "time"
            for slot in feature.slots
        }
        for feature in self.features:
            field = f"features.{feature.name}"
            if self.task == "retrieval" and feature.name == self.history_slot.name:
                raise InputError("is the name of the user's history. Rename the column.", field)
            if feature.type not in ("id", "ids"):
                continue
            if feature.name in derived:
                time, _ = derived[feature.name]
                message = f"is the name of a part of the time feature {quoted(time.name)}."
                raise InputError(f"{message} Rename the column.", field)
            if feature.table in derived:
                _, slot = derived[feature.table]
                if slot.dim != feature.dim:
                    message = f"must be {slot.dim}, as that of the table {quoted(slot.table)} is."
                    raise InputError(message, f"{field}.dim")

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}

    @cached_property
    def history_slot(self) -> Slot:
        """What a two-tower model's user has had before."""
        assert self.item is not None
        item = self.by_name[self.item]
        return Slot(f"{self.item}.history", item.table, item.dim)

    @cached_property
    def slots(self) -> list[Slot]:
        if self.task == "retrieval":
            return [*self.user_slots, *slots_of(self.item_features)]
        return slots_of(self.features)

    @cached_property
    def user_slots(self) -> list[Slot]:
        """What the user tower reads."""
        return [*slots_of(self.row_features), self.history_slot]

    @cached_property
    def table_dims(self) -> dict[str, int]:
        return {slot.table: slot.dim for slot in self.slots}

    @cached_property
    def row_features(self) -> list[Feature]:
        """What a row of the log is encoded to. Retrieval takes the rest from the catalogue."""
        return [f for f in self.features if self.task != "retrieval" or not f.of_item]

    @cached_property
    def item_features(self) -> list[Feature]:
        return [feature for feature in self.features if feature.of_item]

    @cached_property
    def item_sides(self) -> list[int]:
        """The side tables that are reached from the item, directly or through one another."""
        reached, numbers = {self.item}, []
        for number, side in enumerate(self.sides):
            if side.key in reached:
                reached |= set(side.joined)
                numbers.append(number)
        return numbers

    @cached_property
    def feature_columns(self) -> list[str]:
        return [column for feature in self.features for column in feature.columns]

    @cached_property
    def item_columns(self) -> list[str]:
        """The log's columns that describe the item. The catalogue keeps their values."""
        names = [column for feature in self.item_features for column in feature.columns]
        return [name for name in names if name in self.columns and name != self.item]

    @cached_property
    def all_columns(self) -> list[str]:
        own = [*self.columns, *(column for side in self.sides for column in side.columns)]
        return list(dict.fromkeys(own))

    @property
    def recommends(self) -> bool:
        return self.user is not None and self.item is not None


def _table_names(features: dict[str, FeatureOptions]) -> dict[str, str]:
    """Each feature's table. Naming a feature means that feature's table, through any chain."""
    named = {name: options.table or name for name, options in features.items()}
    tables: dict[str, str] = {}
    for name in features:
        chain: dict[str, None] = {}
        link = name
        while link in named and link not in chain and link not in tables:
            chain[link] = None
            link = named[link]
        # Features that name one another in a ring take the name at which the ring closed.
        tables |= dict.fromkeys(chain, tables.get(link, link))
    return tables


def slots_of(features: list[Feature]) -> list[Slot]:
    return [slot for feature in features for slot in feature.slots]


def numbers_of(features: list[Feature]) -> list[Feature]:
    return [feature for feature in features if feature.type == "number"]

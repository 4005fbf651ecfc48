"""What a model's data looks like: its features, its roles, and how its values are read.

A schema says nothing of the model. These classes are stored: see `recommender/store/formats.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from embeddings.keys import canonical_id, is_among, keys_of
from recommender.config.filters import Condition
from recommender.config.job import LabelTask, Task
from recommender.data.event_names import DEFAULT_WEIGHTS, SHOWN, VIEW, kind_of
from recommender.data.frame import fold
from recommender.data.values import TimeReader, time_zone
from recommender.features.derived import CountEncoder, DerivedEncoder
from recommender.features.encoder import Feature


@dataclass(frozen=True)
class SideInfo:
    """The columns of one side table, and how it is joined."""

    key: str
    """The log's column that joins to this table."""
    own_key: str
    """That column's name in the side table."""
    columns: list[str]
    shadowed: list[str] = field(default_factory=list)
    """Columns that have the name of a log column, such as the job's user, but another meaning.

    They can be filtered on and shown, but never fill in for the log's value.
    """

    @cached_property
    def joined(self) -> list[str]:
        return [name for name in self.columns if name not in self.shadowed]


@dataclass(frozen=True)
class HashedColumn:
    """A column whose values decide a row's side of the random split, and how they are read."""

    name: str
    separator: str | None = None
    time_pattern: str | None = None
    numeric: bool = False


@dataclass(frozen=True)
class RowHashing:
    """How rows are hashed for the random split. A model's later jobs reuse these settings."""

    columns: list[HashedColumn]
    missing: list[str]
    decimal: str | None
    revision: int = 2
    """The revision of the hashing in `fingerprint.py`. A model that began with 1 keeps it."""

    @property
    def numeric(self) -> set[str]:
        return {column.name for column in self.columns if column.numeric}


@dataclass(frozen=True)
class EventSettings:
    """How the log's rows are read as events: their order, types and weights, and their repeats."""

    order_column: str | None = None
    """Histories are kept in the order of this column."""
    timezone: str | None = None
    """The time zone of `order_column` if it holds timestamps, or None if it holds plain numbers."""
    keeps_repeats: bool = False
    """Whether a history keeps every event. If not, it keeps each distinct item once."""
    repeats: bool = False
    """The job's `repeats`."""
    weights: dict[str, float] = field(default_factory=dict)
    """The job's `event.weights`. If it is empty, `DEFAULT_WEIGHTS` applies."""
    negatives_are_impressions: bool = False
    """Whether a negative label means "shown but not chosen", so the item may be listed again."""
    marks_stored_events: bool = False
    """For a log without timestamps: whether the network's input marks stored events as old.

    It can then tell them from live events.
    """

    context_columns: list[str] = field(default_factory=list)
    """The log's `id` features that describe the context. Histories keep their values.

    A model with a label keeps only those that its count features group by.
    """

    def are_impressions(self, types: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """Return whether each event is an impression (shown but not chosen), bool [events]."""
        if self.negatives_are_impressions:
            return ~is_positive & ~is_among(types, self.undoing_types)
        return ~is_positive & is_among(types, self._impression_types)

    @cached_property
    def _impression_types(self) -> np.ndarray:
        return np.sort(keys_of([name for name in [SHOWN, *self.weights] if kind_of(name) == SHOWN]))

    @cached_property
    def undoing_types(self) -> np.ndarray:
        """The sorted keys of the event types that reject an item, such as a refund."""
        weights = self.weights or DEFAULT_WEIGHTS
        names = [name for name in weights if weights[name] <= 0]
        return np.sort(keys_of([name for name in names if kind_of(name) not in (SHOWN, VIEW)]))

    @cached_property
    def viewing_types(self) -> np.ndarray:
        """The sorted keys of the positive event types that are only views, and not choices."""
        names = [name for name, weight in self.weights.items() if weight > 0] or [VIEW, "purchase"]
        views = [name for name in names if kind_of(name) == VIEW]
        # If views are the only positive events, they count as choices.
        return np.sort(keys_of(views if len(views) < len(names) else []))

    @property
    def is_ordered(self) -> bool:
        return self.order_column is not None

    @property
    def has_clock(self) -> bool:
        return self.timezone is not None

    @property
    def counts_repeats(self) -> bool:
        """Whether metrics count an item that the user has already interacted with."""
        return self.repeats and self.keeps_repeats


@dataclass(frozen=True)
class Calibration:
    """A target's calibration, fitted on the validation rows. The default changes nothing."""

    linear_share: float = 0.0
    """The linear model's share of the output. The network has the rest."""
    slope: float = 1.0
    shift: float = 0.0
    """Platt scaling, for a binary label: the served logit is `slope` * output + `shift`."""
    live: Calibration | None = None
    """The calibration for rows with an up-to-date history, where the network is more reliable."""


@dataclass(frozen=True)
class Target:
    """A label, and how a network's output for it becomes a score."""

    name: str | None
    """Its key in the job's `labels`, which a row may leave blank. None for the job's `label`."""
    task: LabelTask
    label: Condition
    mean: float = 0.0
    deviation: float = 1.0
    """`mean` and `deviation` are over the training rows. A binary label's deviation is set to 1."""
    range: tuple[float, float] | None = None
    """The lower and upper bounds of a regression's scores, if they are bounded."""
    calibration: Calibration = Calibration()

    @property
    def scale(self) -> float:
        """The factor from a network's output to a logit, or to the label's units."""
        return self.calibration.slope if self.task == "binary" else self.deviation

    def standardised(self, labels: np.ndarray) -> np.ndarray:
        """Return the training targets: a binary label as it is, or a regression's z-score."""
        return labels if self.task == "binary" else (labels - self.mean) / self.deviation

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a network's outputs to probabilities, or to values in the label's units."""
        if self.task == "binary":
            logits = outputs * self.scale + self.calibration.shift
            return np.exp(-np.logaddexp(0, -logits))  # the sigmoid, without overflow
        scores = outputs * self.scale + self.mean
        return scores.clip(*self.range) if self.range else scores


@dataclass(frozen=True)
class Schema:
    """A job's description of its data, with what preparation has learnt from the files."""

    task: Task
    """The task. With several targets, it is the main target's."""
    features: list[Feature]
    user: str | None
    item: str | None
    targets: list[Target]
    """The targets, the main one first. With none, each row is an interaction of user and item."""
    columns: list[str] = field(default_factory=list)
    """The columns of the training files, without those of side tables."""
    sides: list[SideInfo] = field(default_factory=list)
    time_formats: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    decimal: str | None = None
    """`missing` and `decimal` come from the log's `format`, and apply to requests too."""
    row_hashing: RowHashing | None = None
    """None until the job's files have been opened."""
    events: EventSettings = field(default_factory=EventSettings)
    placeholders: list[str] = field(default_factory=list)
    """User ids that stand for many people or for nobody, case-folded. They count as missing."""
    listed_at: float | None = None
    """With `catalogue: table`, the time of the item table's newest row, in seconds since 1970."""
    has_positives: bool = True
    """Whether the histories record which of their events were positive."""

    item_time: str | None = None
    """The column that says when an item appeared."""
    visitor: str | None = None
    variant_of: str | None = None
    """`visitor` and `variant_of` are the columns that the job names under those keys."""
    list_column: str | None = None
    position: str | None = None
    """`list_column` and `position` are the job's `list` and `position`, if it has a label."""

    def is_placeholder(self, user: object) -> bool:
        return (canonical_id(user) or "").casefold() in self.placeholders

    @property
    def has_label(self) -> bool:
        return bool(self.targets)

    @cached_property
    def label_names(self) -> list[str]:
        """The keys of the job's `labels`, if it has that."""
        return [target.name for target in self.targets if target.name]

    def calibrated(self, calibrations: Sequence[Calibration]) -> Schema:
        pairs = zip(self.targets, calibrations, strict=True)
        return replace(self, targets=[replace(each, calibration=new) for each, new in pairs])

    @property
    def label_columns(self) -> list[str]:
        return [target.label.column for target in self.targets]

    @property
    def has_catalogue(self) -> bool:
        """Whether the model keeps items and histories, and so can recommend."""
        return self.user is not None and self.item is not None

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}

    def value_kind(self, column: str) -> str | None:
        """Return the `value_kind` of the column's feature, or None if it is not a feature."""
        feature = self.by_name.get(column)
        return feature.value_kind if feature else None

    def separator(self, column: str) -> str | None:
        """Return the column's list separator, or None unless it is a feature that holds lists."""
        feature = self.by_name.get(column)
        return feature.separator if feature else None

    def time_reader(self, column: str, form: str | None = None) -> Callable[[Any], float]:
        """Return a parser from the column's values to seconds since 1970.

        `form` is the time format to use if the schema has none for the column.
        """
        feature = self.by_name.get(column)
        zone: tzinfo = feature.timezone if feature else UTC
        if column == self.events.order_column and self.events.timezone:
            zone = time_zone(self.events.timezone)
        return TimeReader(self.time_formats.get(column, form), zone)

    @cached_property
    def item_features(self) -> list[Feature]:
        return [feature for feature in self.features if feature.of_item]

    @cached_property
    def context_features(self) -> list[Feature]:
        """The features that describe the user or the context."""
        features = [each for each in self.features if not isinstance(each, DerivedEncoder)]
        return [feature for feature in features if not feature.of_item]

    @cached_property
    def derived_features(self) -> list[DerivedEncoder[Any]]:
        """The counts and crosses, which are neither item features nor context features."""
        return [feature for feature in self.features if isinstance(feature, DerivedEncoder)]

    @cached_property
    def counts(self) -> list[CountEncoder]:
        return [feature for feature in self.features if isinstance(feature, CountEncoder)]

    @cached_property
    def count_series(self) -> dict[str, int]:
        """The number of each count's event series. Counts that differ only in window share one."""
        numbers: dict[object, int] = {}
        return {
            each.name: numbers.setdefault((*each.sources, None, *each.settings.event), len(numbers))
            for each in self.counts
        }

    @cached_property
    def number_columns(self) -> dict[str, slice]:
        """The columns of each feature in the `numbers` matrix, when all features are encoded."""
        ends = accumulate(len(feature.statistics) for feature in self.features)
        return {
            feature.name: slice(end - len(feature.statistics), end)
            for feature, end in zip(self.features, ends, strict=True)
        }

    @cached_property
    def occasion_columns(self) -> list[str]:
        """The context features that are columns of the log, and that a live event may carry."""
        names = [each.name for each in self.context_features if each.name in self.columns]
        return [name for name in names if name not in (self.user, self.events.order_column)]

    @cached_property
    def item_sides(self) -> list[int]:
        """The indexes of the side tables that join to the item, directly or through one another."""
        reached = {self.item}
        numbers = []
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
        names = list(dict.fromkeys([*names, *filter(None, [self.item_time, self.variant_of])]))
        return [name for name in names if name in self.columns and name != self.item]

    @cached_property
    def user_column_names(self) -> list[str]:
        """The columns of the user's side tables, and the others that context features read."""
        reached = {self.user}
        names = []
        for side in self.sides:
            if side.key in reached:
                reached |= set(side.joined)
                names += side.joined
        names += [column for feature in self.context_features for column in feature.columns]
        return [name for name in dict.fromkeys(names) if name != self.user]

    @cached_property
    def joined_columns(self) -> frozenset[str]:
        """The columns that side tables add to the log's rows."""
        return frozenset(name for side in self.sides for name in side.joined)

    @cached_property
    def all_columns(self) -> list[str]:
        side_columns = [column for side in self.sides for column in side.columns]
        return list(dict.fromkeys([*self.columns, *side_columns]))

    @cached_property
    def spellings(self) -> Mapping[str, str]:
        """The names in `all_columns`, keyed by their normalised form (see `fold`)."""
        return {fold(name): name for name in self.all_columns}

"""The kind of family that has no tables and no epochs, as an item-to-item model has none."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from embeddings.bags import Bags
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS, JobSpec
from recommender.errors import InputError
from recommender.models.family import ModelFamily, OptionsType
from recommender.models.protocols import Retriever, ServedComponent, UserBatch
from recommender.models.simple_rules import decayed_counts, half_lives
from recommender.store.histories import Events, Histories, SplitPart
from recommender.store.result import SourceReport
from recommender.store.version_data import VersionData


class TrainingInteractions:
    """The events that a model may learn from. It gives no way to a held-out row."""

    def __init__(self, histories: Histories, item_count: int, has_clock: bool) -> None:
        self._histories = histories
        self.item_count = item_count
        self.user_keys = histories.users
        """In the order of `blocks`."""
        self.half_lives = half_lives(histories, SplitPart.PAST) if has_clock else []
        """In seconds and rising: the time scales of this log."""

    def blocks(self) -> Iterator[Bags]:
        """Some users at a time, a bag each: see `Events.items`."""
        return (events.items for events in self.events())

    def events(self) -> Iterator[Events]:
        """The same blocks, with their ages."""
        histories = self._histories
        for users in histories.user_blocks():
            entries = histories.entries(users, last=SplitPart.PAST)
            yield histories.events(entries, SplitPart.PAST)

    def decayed_counts(self) -> np.ndarray:
        """Return [1 + half-lives, items]: all events, and then the votes under each half-life."""
        return decayed_counts(self._histories, self.item_count, SplitPart.PAST, self.half_lives)


@dataclass(frozen=True)
class ValidationBatch:
    """Some users as they were before the validation rows, and what they then had."""

    users: UserBatch
    seen: Bags
    wanted: Bags
    """Distinct positions. They include repeats if the log keeps them, whatever `repeats` is."""
    allowed: np.ndarray | None


class Validation(Protocol):
    """The validation rows, for a model to make its choices on."""

    def quality(self, retriever: Retriever, new_items_only: bool = False) -> float:
        """The main metric, on a sample that is small enough for many tries."""

    def batches(self) -> Iterator[ValidationBatch]: ...


@dataclass(frozen=True)
class FitInputs:
    """What a closed-form family is given."""

    interactions: TrainingInteractions
    data: VersionData
    earlier: Mapping[str, ServedComponent]
    """The components of the version that have been made so far."""
    validation: Validation | None
    validated: Path | None
    """This component's folder in a version whose choices are to be kept.

    That is the one from before a refit, or the parent of a warm start with few validation rows.
    """
    is_refit: bool = False
    """If so, that version has the same catalogue."""


class ClosedFormFamily(ModelFamily[OptionsType]):
    """A retrieval model that is fitted in one call, in the job's own process."""

    tasks = ("retrieval",)
    uses_features: ClassVar[bool] = False
    """Whether it reads features beside the user and the item. If not, a job may name none."""

    @abstractmethod
    def fit(self, inputs: FitInputs, folder: Path) -> None:
        """Write the model's files into the component's folder. `load` reads them back."""

    def source_reports(self, folder: Path) -> list[SourceReport]:
        """For a model that is made of others: what each of them gave it."""
        return []

    def check(self, spec: JobSpec) -> None:
        """The settings of tables, of their training and of their compression do not apply."""
        fields = [
            f"{section}.{key}"
            for section in ("train", "tables", "export")
            for key in sorted(getattr(spec, section).model_fields_set - {"refit"})
        ]
        for name, options in spec.features.items():
            table_keys = options.model_fields_set & (TABLE_KEYS | VOCABULARY_KEYS)
            fields += [f"features.{name}.{key}" for key in sorted(table_keys)]
        if fields:
            message = f"does not apply to {self.type_name}, which has no tables and no epochs."
            raise InputError(message, fields[0])
        for name in spec.features:
            if name not in (spec.user, spec.item) and not self.uses_features:
                message = f"{self.type_name} reads only the user and the item."
                raise InputError(message, f"features.{name}")

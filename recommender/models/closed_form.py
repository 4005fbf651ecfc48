"""The kind of family that has no tables and no epochs, as an item-to-item model has none."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from embeddings.bags import Bags
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS, JobSpec
from recommender.errors import InputError
from recommender.log.event_log import EventLog
from recommender.models.family import ModelFamily, OptionsType
from recommender.models.protocols import LiveUpdate, Retriever, ServedComponent, UserBatch
from recommender.store.result import SourceReport
from recommender.store.version_data import VersionData
from recommender.tasks import Tasks


@dataclass(frozen=True)
class ValidationBatch:
    """Some users as they were before the validation rows, and what they then had."""

    users: UserBatch
    seen: Bags
    wanted: Bags
    """Distinct positions. They include repeats if the log keeps them, whatever `repeats` is."""
    allowed: np.ndarray | None
    shown: Bags | None = None
    """The list from which each user chose, if it is known. Its weights are the places in it."""

    def take(self, users: np.ndarray) -> "ValidationBatch":
        seen, wanted = self.seen.take(users), self.wanted.take(users)
        shown = self.shown and self.shown.take(users)
        return ValidationBatch(self.users.take(users), seen, wanted, self.allowed, shown)


class ReplayedBatch(NamedTuple):
    """Some users at one moment of a replay, and the state that a server would then be in."""

    batch: ValidationBatch
    update: LiveUpdate
    earlier: Mapping[str, ServedComponent]


Replay = Callable[[], Iterator[ReplayedBatch]]


class Validation(Protocol):
    """The validation rows, for a model to make its choices on."""

    def quality(self, retriever: Retriever, new_items_only: bool = False) -> float:
        """The main metric, on a sample that is small enough for many tries."""

    def batches(self) -> list[ValidationBatch]: ...


@dataclass(frozen=True)
class FitInputs:
    """What a closed-form family is given. It can be sent to a task."""

    tasks: Tasks
    log: EventLog
    """The events that it may learn from."""
    data: VersionData
    earlier: Callable[[], Mapping[str, ServedComponent]]
    """Returns the components of the version that have been made so far."""
    validation: Validation | None
    replays: Callable[[], Sequence[Replay]]
    """Returns a replay of the validation rows through `earlier`, in parts that tasks can take."""
    validated: Path | None
    """This component's folder in a version whose choices are to be kept.

    That is the one from before a refit, or the parent of a warm start with few validation rows.
    """
    has_same_catalogue: bool
    """Whether that version is of the same job, so that its items are described alike."""
    scratch: Path


class ClosedFormFamily(ModelFamily[OptionsType]):
    """A retrieval model that is fitted in one call, which may hand its work to tasks."""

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

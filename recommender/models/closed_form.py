"""The kind of family that has no tables and no epochs, as an item-to-item model has none."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from embeddings.bags import Bags
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS, Export, JobSpec
from recommender.errors import InputError
from recommender.log.event_log import EventLog
from recommender.models.family import ModelFamily, OptionsType
from recommender.models.protocols import LiveUpdate, Retriever, ServedComponent, UserBatch
from recommender.store.result import SourceReport
from recommender.store.version_data import VersionData
from recommender.tasks import Tasks

MAX_NDCG_DROP = 0.001
LEAST_JUDGING_USERS = 1000  # with fewer, a drop cannot be told from noise
_SHARES = (0.7, 0.5, 0.35, 0.25, 0.17, 0.11, 0.07)
_FEW_WEIGHTS = 40_000  # no matrix is pruned to fewer
_SETTINGS = {"refit", "bits", "keep", "max_drop"}


def max_drop(export: Export) -> float:
    return MAX_NDCG_DROP if export.max_drop is None else export.max_drop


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

    def by_user(self, retriever: Retriever, new_items_only: bool = False) -> np.ndarray:
        """Return the main metric of each user in a larger sample, for a paired comparison."""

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
    export: Export
    on_trial: str | None = None
    """The name of an earlier component that has had only a short trial of its training."""

    def share_to_keep(
        self, size: int, retriever_at: Callable[[float], Retriever], new_items_only: bool
    ) -> float:
        """Return the least share of some weights that costs no more than `export.max_drop`.

        As for tables, the paired drop on the validation rows must be a standard error within it.
        """
        if self.export.keep != "auto":
            return self.export.keep
        shares = [1.0, *(each for each in _SHARES if each * size >= _FEW_WEIGHTS)]
        if self.validation is None or len(shares) == 1:
            return 1.0
        whole = self.validation.by_user(retriever_at(1), new_items_only)
        if len(whole) < LEAST_JUDGING_USERS:
            return 1.0

        def fails(share: float) -> bool:
            assert self.validation is not None
            drops = whole - self.validation.by_user(retriever_at(share), new_items_only)
            return bool(drops.mean() + drops.std() / len(drops) ** 0.5 > max_drop(self.export))

        return shares[bisect_left(shares, True, lo=1, key=fails) - 1]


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
        """The settings of tables and of their training do not apply, nor do most of `export`."""
        fields = [
            f"{section}.{key}"
            for section in ("train", "tables", "export")
            for key in sorted(getattr(spec, section).model_fields_set - _SETTINGS)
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

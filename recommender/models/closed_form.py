"""The base of families without embedding tables or epochs, such as item-to-item models."""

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
    """A batch of users with their histories before validation, and their validation items."""

    users: UserBatch
    seen: Bags
    wanted: Bags
    """Each user's distinct validation items, as positions.

    They include repeated items if the log keeps repeats, whatever the job's `repeats` is.
    """
    allowed: np.ndarray | None
    shown: Bags | None = None
    """The list from which each user chose, if known. Its weights are the ranks in that list."""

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
    """The validation rows, on which a model tunes its settings."""

    def quality(self, retriever: Retriever, new_items_only: bool = False) -> float:
        """Return the main metric on a sample that is small enough to evaluate many times."""

    def by_user(self, retriever: Retriever, new_items_only: bool = False) -> np.ndarray:
        """Return the main metric of each user in a larger sample, for a paired comparison."""

    def batches(self) -> list[ValidationBatch]: ...


@dataclass(frozen=True)
class FitInputs:
    """The inputs of `ClosedFormFamily.fit`. They can be pickled and sent to a task."""

    tasks: Tasks
    log: EventLog
    """The events that it may learn from."""
    data: VersionData
    earlier: Callable[[], Mapping[str, ServedComponent]]
    """Returns the components of the version that have been made so far."""
    validation: Validation | None
    replays: Callable[[], Sequence[Replay]]
    """Returns a replay of the validation rows through `earlier`, split into one part per task."""
    validated: Path | None
    """This component's folder in an earlier version whose tuned settings are to be reused.

    That is the version from before a refit, or the parent of a warm start with few validation rows.
    """
    has_same_catalogue: bool
    """Whether the `validated` version is from the same job, and so has the same item features."""
    scratch: Path
    export: Export
    on_trial: str | None = None
    """The name of an earlier component that has had only a short trial of its training."""

    def share_to_keep(
        self, size: int, retriever_at: Callable[[float], Retriever], new_items_only: bool
    ) -> float:
        """Return the smallest share of `size` weights that pruning can keep within the drop limit.

        As for tables, the mean paired drop on the validation rows plus one standard error must not
        exceed `export.max_drop`. If the job sets `export.keep`, return that.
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
    """Whether it reads features other than the user and item ids. If not, a job may name none."""

    @abstractmethod
    def fit(self, inputs: FitInputs, folder: Path) -> None:
        """Write the model's files into the component's folder. `load` reads them back."""

    def source_reports(self, folder: Path) -> list[SourceReport]:
        """Return what each source contributes, for a model that combines several."""
        return []

    def check(self, spec: JobSpec) -> None:
        """Raise InputError for settings that apply only to networks, or for unused features."""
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

"""The kind of family that has no tables and no epochs, as an item-to-item model has none."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from embeddings.bags import Bags
from recommender.config.job import TABLE_KEYS, VOCABULARY_KEYS, JobSpec
from recommender.errors import InputError
from recommender.models.family import ModelFamily, OptionsType
from recommender.store.histories import Histories, SplitPart

_USERS_AT_ONCE = 1 << 14


class TrainingInteractions:
    """The users-by-items matrix of the training rows. It gives no way to a held-out row."""

    def __init__(self, histories: Histories, item_count: int, weights: np.ndarray | None) -> None:
        """`weights` has a value for each entry of the histories."""
        self._histories = histories
        self._weights = weights
        self.item_count = item_count

    def blocks(self) -> Iterator[Bags]:
        """Some users at a time: a bag of catalogue positions each, weighted if the job is."""
        user_count = len(self._histories.users)
        for start in range(0, user_count, _USERS_AT_ONCE):
            users = np.arange(start, min(start + _USERS_AT_ONCE, user_count))
            entries = self._histories.entries(users, last=SplitPart.PAST)
            items = self._histories.items[entries.ids].astype(np.int64)
            weights = None if self._weights is None else self._weights[entries.ids]
            yield Bags(items, entries.offsets, weights)


class ClosedFormFamily(ModelFamily[OptionsType]):
    """A retrieval model that is fitted in one call, in the job's own process."""

    tasks = ("retrieval",)
    uses_features: ClassVar[bool] = False
    """Whether it reads features beside the user and the item. If not, a job may name none."""

    @abstractmethod
    def fit(self, interactions: TrainingInteractions, folder: Path) -> None:
        """Write the model's files into the component's folder. `load` reads them back."""

    def check(self, spec: JobSpec) -> None:
        """The settings of tables, of their training and of their compression do not apply."""
        fields = [
            f"{section}.{key}"
            for section in ("train", "tables", "export")
            for key in sorted(getattr(spec, section).model_fields_set)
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

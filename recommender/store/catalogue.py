"""The items that can be recommended, and who has had which."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile
from recommender.data.frame import Frame
from recommender.store.side_tables import SideTable

TRAIN_COUNT, POPULARITY, FIRST_PART = "\x00train", "\x00popularity", "\x00part"


class SplitPart(IntEnum):
    """Where a row belongs. A part is scored against the histories of those before it."""

    TRAIN = 0
    PAST = 1  # known from the version that a warm start began with
    VALID = 2
    TEST = 3


HELD_OUT = {"valid": SplitPart.VALID, "test": SplitPart.TEST}


class Catalogue(SideTable):
    """Each item's id, the columns of the log that describe it, and its counts.

    An item is named by its position here.
    """

    def counts(self, name: str) -> np.ndarray:
        values: np.ndarray = self.table[name].to_numpy()
        return values

    @cached_property
    def by_popularity(self) -> np.ndarray:
        return np.argsort(-self.counts(POPULARITY), kind="stable")

    def known_at(self, part: SplitPart) -> np.ndarray | None:
        """The positions that a ranking for `part` may hold, or None for all."""
        known = self.counts(FIRST_PART) <= part
        return None if known.all() else np.flatnonzero(known)

    def ids(self, positions: np.ndarray) -> list[str | None]:
        return self.values(self.columns[0], positions)

    def frame(self, positions: np.ndarray) -> Frame:
        columns = {name: self.column(name, positions) for name in self.columns}
        return Frame(len(positions), columns)


class Histories:
    """Users by rising key, each with a run of catalogue positions that is sorted by part."""

    def __init__(self, path: Path) -> None:
        self.file = TensorFile(path)
        self.users, self.offsets = self.file["users"], self.file["offsets"]
        self.items, self.parts = self.file["items"], self.file["parts"]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each user, or -1."""
        if not len(self.users):
            return np.full(len(keys), -1)
        at = np.minimum(self.users.searchsorted(keys), len(self.users) - 1)
        return np.where(self.users[at] == keys, at, -1)

    def of(
        self, users: np.ndarray, first: int = SplitPart.TRAIN, last: int = SplitPart.TEST
    ) -> Bags:
        """These users' items from the parts `first` to `last`. User -1 has none."""
        starts = self.offsets[np.maximum(users, 0)]
        places = Bags.ranges(starts, self.offsets[users + 1] - starts)
        if (first, last) != (SplitPart.TRAIN, SplitPart.TEST):
            parts = self.parts[places.ids]
            places = places.where((parts >= first) & (parts <= last))
        return places.with_ids(self.items[places.ids].astype(np.int64))

"""Who has had which items: a sparse users-by-items matrix in CSR form, mapped from disk."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile
from recommender.data.rows import EncodedRows


class SplitPart(IntEnum):
    """Where a row belongs. A part is scored against the histories of those before it.

    So `last=SplitPart.PAST` means all that a model may learn from.
    """

    TRAIN = 0
    PAST = 1  # known from the version that a warm start began with
    VALID = 2
    TEST = 3


HELD_OUT = {"valid": SplitPart.VALID, "test": SplitPart.TEST}


class Histories:
    """Each user's distinct items, with no times or order. An entry is one (user, item) pair.

    users     int64 [users]       keys, rising
    offsets   int64 [users + 1]   user u has the entries from offsets[u] up to offsets[u + 1]
    items     int32 [entries]     catalogue positions
    parts     uint8 [entries]     each entry's `SplitPart`, rising within a user
    """

    def __init__(self, path: Path) -> None:
        file = TensorFile(path)
        self.users = file["users"]
        self.offsets = file["offsets"]
        self.items = file["items"]
        self.parts = file["parts"]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each user, or -1."""
        if not len(self.users):
            return np.full(len(keys), -1)
        nearest = np.minimum(self.users.searchsorted(keys), len(self.users) - 1)
        return np.where(self.users[nearest] == keys, nearest, -1)

    def entries(
        self, users: np.ndarray, first: int = SplitPart.TRAIN, last: int = SplitPart.TEST
    ) -> Bags:
        """A bag for each user: their entries in the parts `first` to `last`. User -1 has none."""
        starts = self.offsets[np.maximum(users, 0)]
        entries = Bags.ranges(starts, self.offsets[users + 1] - starts)
        if (first, last) == (SplitPart.TRAIN, SplitPart.TEST):
            return entries
        parts = self.parts[entries.ids]
        return entries.where((parts >= first) & (parts <= last))

    def of(
        self, users: np.ndarray, first: int = SplitPart.TRAIN, last: int = SplitPart.TEST
    ) -> Bags:
        """Like `entries`, but the bags hold catalogue positions."""
        entries = self.entries(users, first, last)
        return entries.with_ids(self.items[entries.ids].astype(np.int64))


@dataclass(frozen=True)
class HistoryBlock:
    """The whole histories of some users, as preparation writes them, with the rows behind them.

    Every array is [entries], in the stored order: by user, then by part, then by context.
    """

    first_entry: int
    """The number of this block's first entry among all histories."""
    users: np.ndarray
    """Keys."""
    items: np.ndarray
    """Catalogue positions."""
    parts: np.ndarray
    weights: np.ndarray
    """The summed weights of a pair's training rows."""
    contexts: np.ndarray
    """A hash of the context features: equal for entries whose rows differ only in the item."""
    log_rows: EncodedRows
    """The context features of these users' rows in the log, repeats of a pair included."""
    source_rows: np.ndarray
    """Each entry's row in `log_rows`, or -1 for an entry from the parent version."""

"""The items that can be recommended."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pyarrow as pa

from recommender.data.frame import Frame
from recommender.log.histories import SplitPart
from recommender.store.side_tables import SideTable
from recommender.store.upgrade import upgrade_catalogue

# Internal columns. No input column's name can start with a zero byte.
TRAIN_COUNT = "\x00train"
POPULARITY = "\x00popularity"
PEOPLE = "\x00people"
LISTED = "\x00listed"
FIRST_PART = "\x00part"
CONFIDENCE = "\x00confidence"
_PRIOR_ROWS = 10


def confidence_of(train_counts: np.ndarray) -> np.ndarray:
    """Return the shrinkage factor (n + 1) / (n + 11) for items with n training rows.

    It is above 0 even for an item that is known only by its features.
    """
    evidence = train_counts + 1.0
    return (evidence / (evidence + _PRIOR_ROWS)).astype(np.float32)


class Catalogue(SideTable):
    """Each item's id, the columns of the log that describe it, and its counts, sorted by key.

    Inside a version, an item is identified by its position in this table.
    """

    _upgrade = staticmethod(upgrade_catalogue)

    @cached_property
    def _train_counts(self) -> np.ndarray:
        """The training counts, cached because every request reads them and Arrow access is slow."""
        return self._array(TRAIN_COUNT)

    @property
    def train_counts(self) -> np.ndarray:
        """The number of training rows per item, [items], including a warm start's ancestors."""
        return self._train_counts

    @property
    def positive_rows(self) -> np.ndarray:
        """The number of positive rows per item, [items], including held-out ones."""
        return self._array(POPULARITY)

    @property
    def popularity(self) -> np.ndarray:
        """The number of users behind `positive_rows`, [items]. For serving only."""
        return self._array(PEOPLE)

    @cached_property
    def unlisted(self) -> np.ndarray:
        """The sorted positions of the items that the job's item table lacks."""
        return np.flatnonzero(~self._array(LISTED))

    @property
    def first_parts(self) -> np.ndarray:
        """The earliest `SplitPart` in which each item occurs, [items]."""
        return self._array(FIRST_PART)

    @cached_property
    def confidence(self) -> np.ndarray:
        """How far to trust each item's similarities, [items], from 0 to 1: see `confidence_of`."""
        return self._array(CONFIDENCE)

    def known_at(self, part: SplitPart) -> np.ndarray | None:
        """Return the positions of the items that occur in `part` or earlier, or None if all do."""
        is_known = self.first_parts <= part
        return None if is_known.all() else np.flatnonzero(is_known)

    def ids(self, positions: np.ndarray) -> list[str | None]:
        return self.values(self.columns[0], positions)

    def id_array(self, positions: np.ndarray) -> pa.Array:
        """Return `ids` as an Arrow array, for when a Python object per id would cost too much."""
        return self.table[self.columns[0]].take(positions).combine_chunks()

    def frame(self, positions: np.ndarray) -> Frame:
        columns = {name: self.column(name, positions) for name in self.columns}
        return Frame(len(positions), columns)

    def _array(self, name: str) -> np.ndarray:
        values: np.ndarray = self.table[name].to_numpy()
        return values

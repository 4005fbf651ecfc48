"""A version's catalogue, extended with the items that have been added since training."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

import numpy as np
import pyarrow as pa

from embeddings.keys import KeyIndex
from recommender.data.frame import Column
from recommender.inference.live.fields import LiveFields
from recommender.log.item_array import ItemArray
from recommender.store.catalogue import Catalogue, confidence_of


class LiveCatalogue(Catalogue):
    """The stored items at their stored positions, then the added ones. `table` lacks the added."""

    def __init__(self, stored: Catalogue, fields: LiveFields) -> None:
        self.stored = stored
        self.table = stored.table
        self.columns = stored.columns
        self.keys = stored.keys
        self._fields = fields
        self._added_ids: list[str] = []
        self._added = KeyIndex(np.empty(0, np.int64))
        self._train_counts = stored.train_counts
        self.confidence = stored.confidence
        self._live_counts = ItemArray.of(np.broadcast_to(0.0, len(stored)))

    def with_items(self, keys: np.ndarray, ids: Sequence[str]) -> LiveCatalogue:
        """Return the catalogue with these items, which must be new. Its live counts are zero."""
        grown = copy(self)
        grown.keys = np.append(self.keys, keys)
        grown._added_ids = [*self._added_ids, *ids]
        grown._added = KeyIndex(grown.keys[len(self.stored) :])
        grown._train_counts = np.pad(self._train_counts, (0, len(keys)))
        grown._live_counts = ItemArray.of(np.broadcast_to(0.0, len(grown.keys)))
        grown.confidence = np.append(self.confidence, confidence_of(np.zeros(len(keys))))
        return grown

    def with_live_counts(self, counts: ItemArray) -> LiveCatalogue:
        counted = copy(self)
        counted._live_counts = counts
        return counted

    @property
    def popularity(self) -> np.ndarray:
        stored = np.pad(self.stored.popularity, (0, len(self._added_ids)))
        return np.asarray((stored + self._live_counts.whole).clip(0))

    def find(self, keys: np.ndarray) -> np.ndarray:
        positions = self.stored.find(keys)
        if self._added_ids and (positions < 0).any():
            added = self._added.find(keys)
            positions = np.where(added >= 0, len(self.stored) + added, positions)
        return positions

    def values(self, name: str, rows: np.ndarray) -> list[str | None]:
        is_added = rows >= len(self.stored)
        values = self.stored.values(name, np.where(is_added, -1, rows))
        if name == self.columns[0]:
            for place in np.flatnonzero(is_added).tolist():
                values[place] = self._added_ids[rows[place] - len(self.stored)]
            return values
        for place, record in enumerate(self._fields.of_keys(self.keys[rows])):
            if record and name in record and rows[place] >= 0:
                values[place] = record[name]
        return values

    def id_array(self, positions: np.ndarray) -> pa.Array:
        if (positions < len(self.stored)).all():
            return self.stored.id_array(positions)
        return pa.array(self.ids(positions), pa.string())

    def column(self, name: str, rows: np.ndarray) -> Column:
        """Return `values` as a `Column`. Always deduplicate rows, as a live value may be long."""
        if len(rows) == 1 or name == self.columns[0]:
            return Column(self.values(name, rows))
        distinct, index = np.unique(rows, return_inverse=True)
        return Column(self.values(name, distinct), index)

    def longest(self, name: str) -> int:
        return self.stored.longest(name)

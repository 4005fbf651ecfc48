"""Shows items as they are served now, and finds them by id or text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from embeddings.keys import is_among, keys_of, to_nfc
from recommender.errors import NotFoundError, quoted
from recommender.inference.lists.columns import ColumnMemory, ItemColumns
from recommender.store.live_log import Fields
from recommender.store.side_tables import SideTable
from recommender.store.version_data import VersionData

_CHECKED_AT_ONCE = 1024


@dataclass(frozen=True)
class ItemDetails:
    """The fields of the routes' replies."""

    id: str
    hidden: bool
    fields: Fields


class ItemFinder:
    """Hidden items are shown and found too."""

    def __init__(self, data: VersionData) -> None:
        self._data = data
        assert data.catalogue is not None
        self._catalogue = data.catalogue
        self._fields = ItemColumns(data, ColumnMemory()).fields
        self._id_column, *self._columns = data.stored_item_columns

    def get(self, id: str) -> ItemDetails:
        found = self.get_known([id])
        if not found:
            raise NotFoundError(f"There is no item {quoted(id)}.")
        return found[0]

    def get_known(self, ids: Sequence[str]) -> list[ItemDetails]:
        """In the order of `ids`, without those that the model does not have."""
        positions = self._catalogue.find(keys_of(ids))
        return self._details(positions[positions >= 0])

    def search(self, text: str, limit: int) -> list[ItemDetails]:
        """Items that have every word somewhere, in any case. That id is first, then the popular."""
        words = to_nfc(text).lower().split()
        candidates = np.arange(len(self._catalogue))
        if words:
            candidates = np.flatnonzero(self._may_have(max(words, key=len)))
        exact = self._catalogue.find(keys_of([text]))
        candidates = candidates[candidates != exact]
        candidates = candidates[np.argsort(-self._catalogue.popularity[candidates], kind="stable")]

        matches = self._details(exact[exact >= 0])
        for start in range(0, len(candidates), _CHECKED_AT_ONCE):
            if len(matches) >= limit:
                break
            items = self._details(candidates[start : start + _CHECKED_AT_ONCE])
            matches += [item for item in items if self._has_all(item, words)]
        return matches[:limit]

    def _may_have(self, word: str) -> np.ndarray:
        """bool [items]: by a stored value, or because the live log has changed the item."""
        changes = self._data.item_changes
        flags = changes.revised_at > 0 if changes else np.zeros(len(self._catalogue), bool)
        tables: list[SideTable] = [self._catalogue]
        for side, table in zip(self._data.schema.sides, self._data.sides, strict=True):
            if side.key == self._id_column:
                tables.append(table)
        for table in tables:
            for name in filter(self._is_searched, table.columns):
                has_word = pc.match_substring(table.table[name], word, ignore_case=True)
                rows = np.flatnonzero(has_word.fill_null(False).to_numpy())
                flags[self._catalogue.find(table.keys[rows])] = True
        return flags

    def _is_searched(self, name: str) -> bool:
        return self._data.schema.value_kind(name) not in ("number", "time", "vector")

    def _has_all(self, item: ItemDetails, words: list[str]) -> bool:
        values = [value for name, value in item.fields.items() if value and self._is_searched(name)]
        text = to_nfc(" ".join([item.id, *values])).lower()
        return all(word in text for word in words)

    def _details(self, positions: np.ndarray) -> list[ItemDetails]:
        changes = self._data.item_changes
        hidden = is_among(positions, changes.hidden) if changes else np.zeros(len(positions), bool)
        ids = map(str, self._catalogue.ids(positions))
        fields = self._fields(positions, self._columns) if len(positions) else []
        live_fields = self._data.live_item_fields(self._catalogue.keys[positions])
        fields = [stored | (live or {}) for stored, live in zip(fields, live_fields, strict=True)]
        return list(map(ItemDetails, ids, hidden.tolist(), fields))

"""Shows items as they are served now, and finds them by id or text."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from embeddings.keys import is_among, keys_of
from recommender.data.frame import fold
from recommender.errors import ForbiddenError, NotFoundError, quoted
from recommender.inference.lists.columns import ItemColumns, require_modest_size
from recommender.inference.lists.text_index import TextIndex
from recommender.models.sources import PopularityOrder
from recommender.store.live_log import Fields
from recommender.store.version_data import VersionData

_EPOCH = datetime.fromtimestamp(0, UTC)
_LONGEST_VALUE = 200
_RELEVANCE_STEPS = 4  # relevance is rounded up to this many levels, and popularity breaks ties


@dataclass(frozen=True)
class ItemDetails:
    """The fields of the routes' replies."""

    id: str
    hidden: bool
    unlisted: bool
    available_from: str | None
    available_until: str | None
    fields: Fields


class ItemFinder:
    """Looks up and searches items, including hidden and unlisted ones."""

    def __init__(
        self,
        data: VersionData,
        columns: ItemColumns,
        index: TextIndex,
        readable: Collection[str] | None,
    ) -> None:
        """Create a finder that shows and searches only the `readable` fields, or all if None.

        The names in `readable` are normalised by `fold`.
        """
        self._index = index
        self._data = data
        assert data.catalogue is not None
        self._catalogue = data.catalogue
        self._columns = columns
        self._readable = readable

    def get(self, id: str) -> ItemDetails:
        found = self.get_known([id])
        if not found:
            raise NotFoundError(f"There is no item {quoted(id)}.")
        return found[0]

    def get_known(self, ids: Sequence[str]) -> list[ItemDetails]:
        """Return the items in the order of `ids`, skipping those that the model does not have."""
        positions = self._catalogue.find(keys_of(ids))
        return self._details(positions[positions >= 0])

    def search(self, text: str, limit: int, hidden: bool | None = None) -> list[ItemDetails]:
        """Return the items that match every word, best first. A blank text matches all items.

        If `hidden` is true or false, return only the hidden or only the other items.
        """
        popularity, hidden_items = self._catalogue.popularity, self._data.item_changes.hidden
        if not text.strip():
            excluded = hidden_items if hidden is False else np.empty(0, np.int64)
            allowed = hidden_items if hidden else None
            return self._details(PopularityOrder(popularity).best(limit, excluded, allowed))
        found = self._index.find(self._data, self._columns, text, self._readable, as_typed=True)
        positions, steps = found.positions, np.ceil(_RELEVANCE_STEPS * found.relevance)
        if hidden is not None:
            is_wanted = is_among(positions, hidden_items) == hidden
            positions, steps = positions[is_wanted], steps[is_wanted]
        order = np.lexsort((-popularity[positions], -steps))
        return self._details(positions[order[:limit]])

    def commonest_values(self, column: str, limit: int) -> list[tuple[str, int]]:
        """Return a column's commonest values and their item counts, for use in a filter.

        Values of over 200 characters are left out.
        """
        if self._readable is not None and fold(column) not in self._readable:
            raise ForbiddenError("this key may not read that field.", "column")
        values = self._columns.commonest_values(column, limit)
        return [(value, items) for value, items in values if len(value) <= _LONGEST_VALUE]

    def _details(self, positions: np.ndarray) -> list[ItemDetails]:
        changes = self._data.item_changes
        hidden = is_among(positions, changes.hidden)
        unlisted = is_among(positions, changes.unlisted)
        ids = map(str, self._catalogue.ids(positions))
        _, *names = self._data.stored_item_columns
        fields = self._columns.fields(positions, names) if len(positions) else []
        live_fields = self._data.live_item_fields(self._catalogue.keys[positions])
        fields = [stored | (live or {}) for stored, live in zip(fields, live_fields, strict=True)]
        if (readable := self._readable) is not None:
            fields = [{name: row[name] for name in row if fold(name) in readable} for row in fields]
        require_modest_size(fields, "limit")
        times = self._data.item_times
        period = [
            map(_iso, each[positions].tolist())
            for each in (times.available_from, times.available_until)
        ]
        return list(map(ItemDetails, ids, hidden.tolist(), unlisted.tolist(), *period, fields))


def _iso(seconds: float) -> str | None:
    return None if math.isnan(seconds) else (_EPOCH + timedelta(seconds=seconds)).isoformat()

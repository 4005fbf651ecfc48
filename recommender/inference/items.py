"""Shows items as they are served now, and finds them by id or text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from embeddings.keys import is_among, keys_of, to_nfc
from recommender.errors import NotFoundError, quoted
from recommender.inference.lists.columns import ColumnMemory, ItemColumns, require_modest_size
from recommender.inference.word_index import WordIndex
from recommender.models.sources import PopularityOrder
from recommender.store.live_log import Fields
from recommender.store.version_data import VersionData

_EPOCH = datetime.fromtimestamp(0, UTC)
_RANKED_MATCHES = 1000  # found by the index, and then ordered by what is popular now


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
    """Hidden and unlisted items are shown and found too."""

    def __init__(self, data: VersionData, words: WordIndex) -> None:
        self._words = words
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
        words = to_nfc(text).lower().replace("\x00", " ").split()
        popularity = self._catalogue.popularity
        if words:
            matches = self._words.find(self._data, self._texts, words, _RANKED_MATCHES)
        else:
            matches = PopularityOrder(popularity).best(limit, np.empty(0, np.int64), None)
        exact = self._catalogue.find(keys_of([text]))
        matches = matches[matches != exact]
        matches = matches[np.lexsort((matches, -popularity[matches]))]
        return self._details(np.append(exact[exact >= 0], matches)[:limit])

    def _texts(self, positions: np.ndarray) -> list[str]:
        """Return what is searched of each item, in lower case."""
        kinds = {name: self._data.schema.value_kind(name) for name in self._data.item_column_names}
        searched = [
            name for name, kind in kinds.items() if kind not in ("number", "time", "vector")
        ]
        texts = [
            " ".join(filter(None, each.values())) for each in self._fields(positions, searched)
        ]
        return [to_nfc(text).lower() for text in texts]

    def _details(self, positions: np.ndarray) -> list[ItemDetails]:
        changes = self._data.item_changes
        hidden = is_among(positions, changes.hidden)
        unlisted = is_among(positions, changes.unlisted)
        ids = map(str, self._catalogue.ids(positions))
        fields = self._fields(positions, self._columns) if len(positions) else []
        live_fields = self._data.live_item_fields(self._catalogue.keys[positions])
        fields = [stored | (live or {}) for stored, live in zip(fields, live_fields, strict=True)]
        require_modest_size(fields, "limit")
        times = self._data.item_times
        period = [
            map(_iso, each[positions].tolist())
            for each in (times.available_from, times.available_until)
        ]
        return list(map(ItemDetails, ids, hidden.tolist(), unlisted.tolist(), *period, fields))


def _iso(seconds: float) -> str | None:
    return None if math.isnan(seconds) else (_EPOCH + timedelta(seconds=seconds)).isoformat()

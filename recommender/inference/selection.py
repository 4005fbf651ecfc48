"""Which of the catalogue's items a request allows, and what it wants to know about them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_intdigest

from embeddings.keys import is_among, keys_of
from recommender.config.job import Condition
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import passes
from recommender.store.version_data import VersionData

_ITEMS_AT_ONCE = 1 << 16
_REMEMBERED_FILTERS = 32
_FEW_HIDDEN = 2000  # up to here it is quicker to exclude them than to allow all others
# By a condition's digest: bool [items], and the `ItemChanges.revision` that it was tested at.
FilterMasks = dict[int, tuple[np.ndarray, int]]


@dataclass(frozen=True)
class ItemQuery:
    """Which items a list may hold, how many, and which of their columns to return."""

    k: int = 10
    exclude: Sequence[object] = ()
    candidates: Sequence[object] | None = None
    filter: Sequence[Condition] = ()
    fields: Sequence[str] = ()


class ItemSelector:
    """Applies a query's ids, filters and fields to one version's catalogue."""

    def __init__(self, data: VersionData, masks: FilterMasks) -> None:
        """`masks` are kept from one state of the live data to the next."""
        assert data.catalogue is not None
        self._data = data
        self.catalogue = data.catalogue
        self._columns = {fold(name): name for name in data.item_column_names}
        self._masks = masks
        self._changes = data.item_changes

    def positions(self, ids: Sequence[object]) -> np.ndarray:
        """Of those ids that are in the catalogue, once each and rising."""
        positions = np.sort(self.in_order(ids))
        return positions[np.diff(positions, prepend=-1) > 0]

    def in_order(self, ids: Sequence[object]) -> np.ndarray:
        """The positions of those ids that are in the catalogue, as they were given."""
        if not ids:
            return np.empty(0, np.int64)
        positions = self.catalogue.find(keys_of(ids))
        return np.asarray(positions[positions >= 0])

    def select(self, query: ItemQuery) -> tuple[np.ndarray, np.ndarray | None]:
        """The rising positions that are excluded, and those that are allowed, or None for all.

        Between them they keep out every hidden item.
        """
        excluded = self.positions(query.exclude)
        allowed = self._allowed(query)
        if self._changes is None or not len(self._changes.hidden):
            return excluded, allowed
        hidden = self._changes.hidden
        if allowed is not None:
            return excluded, allowed[~is_among(allowed, hidden)]
        if len(hidden) > _FEW_HIDDEN:
            return excluded, self._changes.shown
        return np.union1d(excluded, hidden), None

    def _allowed(self, query: ItemQuery) -> np.ndarray | None:
        allowed = None if query.candidates is None else self.positions(query.candidates)
        if not query.filter:
            return allowed
        masks = []
        for number, condition in enumerate(query.filter):
            column = self._column(condition.column, f"filter[{number}].column")
            named = condition.model_copy(update={"column": column})
            masks.append(self._passing(named))
        passing = np.logical_and.reduce(masks)
        return np.flatnonzero(passing) if allowed is None else allowed[passing[allowed]]

    def fields(self, positions: np.ndarray, names: Sequence[str]) -> list[dict[str, str | None]]:
        columns = {name: self._column(name, f"fields[{n}]") for n, name in enumerate(names)}
        frame = self._frame(positions, list(columns.values()))
        rows: list[dict[str, str | None]] = [{} for _ in positions]
        for name, spelling in columns.items():
            for row, value in zip(rows, frame.texts(spelling), strict=True):
                row[name] = value
        return rows

    def _column(self, name: str, field: str) -> str:
        if fold(name) not in self._columns:
            hint = suggest(name, self._columns.values())
            raise InputError(f"{quoted(name)} is no column about the item. {hint}", field)
        return self._columns[fold(name)]

    def _frame(self, positions: np.ndarray, names: Sequence[str]) -> Frame:
        join = self._data.joiner(names, describes_items=True)
        return join(self.catalogue.frame(positions))

    def _passing(self, condition: Condition) -> np.ndarray:
        """bool [catalogue]. Remembered by a digest, since a condition may hold megabytes."""
        key = xxh3_128_intdigest(condition.model_dump_json().encode())
        item_count = len(self.catalogue)
        revision = self._changes.revision if self._changes else 0
        mask, tested_at = self._masks.pop(key, (None, revision))
        if mask is None:
            mask = self._test(condition, np.arange(item_count))
        elif self._changes and tested_at < revision:
            changed = np.flatnonzero(self._changes.revised_at > tested_at)
            mask = np.pad(mask, (0, item_count - len(mask)))
            mask[changed] = self._test(condition, changed)
        self._masks[key] = (mask, max(tested_at, revision))  # last, as the most recently used
        for old in list(self._masks)[:-_REMEMBERED_FILTERS]:
            self._masks.pop(old, None)
        return mask[:item_count]  # a later request may have left it

    def _test(self, condition: Condition, positions: np.ndarray) -> np.ndarray:
        """A live value that cannot be compared fails the test: one must not stop every request."""
        results = [np.empty(0, bool)]
        for start in range(0, len(positions), _ITEMS_AT_ONCE):
            some = positions[start : start + _ITEMS_AT_ONCE]
            frame = self._frame(some, [condition.column])
            results.append(passes(self._data.schema, condition, frame))
            for row, (name, reason) in frame.problems.items():
                (live,) = self._data.live_item_fields(self.catalogue.keys[some[[row]]])
                if name not in (live or ()):
                    raise InputError(f"in the column {quoted(name)}, {reason}.", "filter")
        return np.concatenate(results)

"""Which of the catalogue's items a request allows, and what it wants to know about them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_intdigest

from embeddings.keys import keys_of
from recommender.config.job import Condition
from recommender.data.frame import Frame, fold
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import passes
from recommender.store.side_tables import SideJoiner
from recommender.store.version_data import VersionData

_ITEMS_AT_ONCE = 1 << 16
_REMEMBERED_FILTERS = 32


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

    def __init__(self, data: VersionData) -> None:
        assert data.catalogue is not None
        self._data = data
        self.catalogue = data.catalogue
        sides = [data.schema.sides[number] for number in data.schema.item_sides]
        names = [*self.catalogue.columns, *(name for side in sides for name in side.columns)]
        self._columns = {fold(name): name for name in names}
        self._masks: dict[int, np.ndarray] = {}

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

    def allowed(self, query: ItemQuery) -> np.ndarray | None:
        """Rising positions, or None for the whole catalogue."""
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
            column = frame.column(spelling)
            for row, place in zip(rows, column.positions(frame.size).tolist(), strict=True):
                row[name] = column.values[place]
        return rows

    def _column(self, name: str, field: str) -> str:
        if fold(name) not in self._columns:
            hint = suggest(name, self._columns.values())
            raise InputError(f"{quoted(name)} is no column about the item. {hint}", field)
        return self._columns[fold(name)]

    def _frame(self, positions: np.ndarray, names: Sequence[str]) -> Frame:
        join = SideJoiner(self._data.schema, self._data.sides, names, describes_items=True)
        return join(self.catalogue.frame(positions))

    def _passing(self, condition: Condition) -> np.ndarray:
        """bool [catalogue]. Remembered by a digest, since a condition may hold megabytes."""
        key = xxh3_128_intdigest(condition.model_dump_json().encode())
        mask = self._masks.pop(key, None)
        if mask is None:
            mask = self._test(condition)
        self._masks[key] = mask  # last, as the most recently used
        for old in list(self._masks)[:-_REMEMBERED_FILTERS]:
            self._masks.pop(old, None)
        return mask

    def _test(self, condition: Condition) -> np.ndarray:
        results = []
        for start in range(0, len(self.catalogue), _ITEMS_AT_ONCE):
            positions = np.arange(start, min(start + _ITEMS_AT_ONCE, len(self.catalogue)))
            frame = self._frame(positions, [condition.column])
            results.append(passes(self._data.schema, condition, frame))
            if frame.problems:
                name, reason = next(iter(frame.problems.values()))
                raise InputError(f"in the column {quoted(name)}, {reason}.", "filter")
        return np.concatenate(results)

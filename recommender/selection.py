"""Which of the catalogue's items a request allows, and what it wants to know about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from embeddings.keys import keys_of
from recommender.bundle import Bundle
from recommender.conditions import passes
from recommender.errors import InputError, quoted, suggest
from recommender.frame import Frame, fold
from recommender.sides import Joiner
from recommender.spec import Condition

_ITEMS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Wishes:
    k: int = 10
    exclude: Sequence[object] = ()
    candidates: Sequence[object] | None = None
    filter: Sequence[Condition] = ()
    fields: Sequence[str] = ()


class Selector:
    def __init__(self, bundle: Bundle) -> None:
        assert bundle.catalogue is not None
        self._bundle, self.catalogue = bundle, bundle.catalogue
        sides = [bundle.schema.sides[number] for number in bundle.schema.item_sides]
        names = [*self.catalogue.columns, *(name for side in sides for name in side.columns)]
        self._columns = {fold(name): name for name in names}
        self._passing = lru_cache(maxsize=32)(self._test)

    def positions(self, ids: Sequence[object]) -> np.ndarray:
        """Of those ids that are in the catalogue, once each and rising."""
        if not ids:
            return np.empty(0, np.int64)
        found = np.sort(self.catalogue.find(keys_of(ids)))
        return found[np.diff(found, prepend=-1) > 0]

    def allowed(self, wishes: Wishes) -> np.ndarray | None:
        """Rising positions, or None for the whole catalogue."""
        allowed = None if wishes.candidates is None else self.positions(wishes.candidates)
        if not wishes.filter:
            return allowed
        masks = []
        for number, condition in enumerate(wishes.filter):
            column = self._column(condition.column, f"filter[{number}].column")
            named = condition.model_copy(update={"column": column})
            masks.append(self._passing(named.model_dump_json()))
        passing = np.logical_and.reduce(masks)
        return np.flatnonzero(passing) if allowed is None else allowed[passing[allowed]]

    def fields(self, positions: np.ndarray, names: Sequence[str]) -> list[dict[str, str | None]]:
        columns = {name: self._column(name, f"fields[{n}]") for n, name in enumerate(names)}
        frame = self._frame(positions, list(columns.values()))
        rows: list[dict[str, str | None]] = [{} for _ in positions]
        for name, own in columns.items():
            column = frame.column(own)
            for row, place in zip(rows, column.positions(frame.size).tolist(), strict=True):
                row[name] = column.values[place]
        return rows

    def _column(self, name: str, field: str) -> str:
        if fold(name) not in self._columns:
            hint = suggest(name, self._columns.values())
            raise InputError(f"{quoted(name)} is no column about the item. {hint}", field)
        return self._columns[fold(name)]

    def _frame(self, positions: np.ndarray, names: Sequence[str]) -> Frame:
        join = Joiner(self._bundle.schema, self._bundle.sides, names, describes_items=True)
        return join(self.catalogue.frame(positions))

    def _test(self, text: str) -> np.ndarray:
        """bool [catalogue]. The condition comes as JSON, which a cache can take for a key."""
        condition, results = Condition.model_validate_json(text), []
        for start in range(0, len(self.catalogue), _ITEMS_AT_ONCE):
            positions = np.arange(start, min(start + _ITEMS_AT_ONCE, len(self.catalogue)))
            frame = self._frame(positions, [condition.column])
            results.append(passes(self._bundle.schema, condition, frame))
            if frame.problems:
                name, reason = next(iter(frame.problems.values()))
                raise InputError(f"in the column {quoted(name)}, {reason}.", "filter")
        return np.concatenate(results)

"""Turns a request's ids, filters and rules into positions and arrays over the catalogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from embeddings.keys import canonical_id, is_among, keys_of
from recommender.errors import InputError
from recommender.inference.lists.columns import MAX_UNMATCHED, ColumnMemory, ItemColumns, digest
from recommender.inference.lists.recent import RecentValues
from recommender.inference.lists.rules import Cap, Factors, Rules
from recommender.inference.query import ItemQuery
from recommender.store.version_data import VersionData

MAX_UNKNOWN = 1000
_FEW_HIDDEN = 2000  # up to here it is quicker to exclude them than to allow all others
_REMEMBERED = 8
_FACTOR_RANGE = (1e-12, 1e12)


class IdFinder:
    """Finds the ids of one request in the catalogue, and notes those that it lacks."""

    def __init__(self, data: VersionData) -> None:
        assert data.catalogue is not None
        self._catalogue = data.catalogue
        self._unknown: list[object] = []

    @property
    def unknown(self) -> list[str]:
        """Each once, in the order in which they were met."""
        texts = filter(None, map(canonical_id, self._unknown))
        return list(dict.fromkeys(texts))[:MAX_UNKNOWN]

    def each(self, ids: Sequence[object]) -> np.ndarray:
        """The position of each, or -1."""
        if not ids:
            return np.empty(0, np.int64)
        positions = self._catalogue.find(keys_of(ids))
        self._unknown += [ids[n] for n in np.flatnonzero(positions < 0)[:MAX_UNKNOWN].tolist()]
        return positions

    def in_order(self, ids: Sequence[object]) -> np.ndarray:
        """The positions of the known ones, as they were given."""
        positions = self.each(ids)
        return np.asarray(positions[positions >= 0])

    def rising(self, ids: Sequence[object]) -> np.ndarray:
        """The same, once each."""
        positions = np.sort(self.in_order(ids))
        return positions[np.diff(positions, prepend=-1) > 0] if len(positions) else positions


@dataclass(frozen=True)
class Selection:
    """An `ItemQuery` in positions. `excluded` and `allowed` keep out hidden and unlisted items."""

    excluded: np.ndarray
    """Rising."""
    allowed: np.ndarray | None
    """Rising, or None for all."""
    rules: Rules
    unmatched: dict[str, list[str]]
    """By column, the values in the request's conditions that no item has."""


class ItemSelector:
    """For one version, in one state of its live data."""

    def __init__(self, data: VersionData, memory: ColumnMemory) -> None:
        assert data.catalogue is not None
        self.columns = ItemColumns(data, memory)
        self._item_count = len(data.catalogue)
        self._changes = data.item_changes
        # A page's filter and boosts are the same for every user, and each is a pass over all items.
        self._filtered: RecentValues[np.ndarray] = RecentValues(_REMEMBERED)
        self._factors: RecentValues[Factors] = RecentValues(_REMEMBERED)

    def select(self, query: ItemQuery, ids: IdFinder) -> Selection:
        allowed = self._allowed(query, ids)
        excluded = ids.rising(query.exclude)
        if allowed is None and len(self._changes.withheld):
            if len(self._changes.withheld) > _FEW_HIDDEN:
                allowed = self._changes.shown
            else:
                excluded = np.union1d(excluded, self._changes.withheld)
        return Selection(excluded, allowed, self._rules(query, ids), self._unmatched(query))

    def _unmatched(self, query: ItemQuery) -> dict[str, list[str]]:
        conditions = [*query.filter, *(each for boost in query.boost for each in boost.filter)]
        by_column: dict[str, list[str]] = {}
        if any(each.among or each.not_in for each in conditions):
            pairs = dict.fromkeys(self.columns.unmatched(conditions, "filter"))
            for column, value in islice(pairs, MAX_UNMATCHED):
                by_column.setdefault(column, []).append(value)
        return by_column

    def _allowed(self, query: ItemQuery, ids: IdFinder) -> np.ndarray | None:
        passing = None
        if query.filter:
            passing = self._filtered.get_or_make(
                tuple(map(digest, query.filter)),
                lambda: self._shown(np.flatnonzero(self.columns.passing(query.filter, "filter"))),
            )
        if query.candidates is None:
            return passing
        candidates = ids.rising(query.candidates)
        if passing is None:
            return self._shown(candidates)
        return np.asarray(candidates[is_among(candidates, passing)])

    def _shown(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(positions[~is_among(positions, self._changes.withheld)])

    def _rules(self, query: ItemQuery, ids: IdFinder) -> Rules:
        factors = None
        if query.boost:
            key = tuple((each.factor, *map(digest, each.filter)) for each in query.boost)
            factors = self._factors.get_or_make(key, lambda: self._multiplied(query))
        caps = [
            Cap(self.columns.groups(name, f"max_per.{name}"), most)
            for name, most in query.max_per.items()
        ]
        return Rules(factors, caps, query.diversity, _pins(query, ids))

    def _multiplied(self, query: ItemQuery) -> Factors:
        factors = np.ones(self._item_count)
        for number, boost in enumerate(query.boost):
            factors[self.columns.passing(boost.filter, f"boost[{number}].filter")] *= boost.factor
        factors = factors.clip(*_FACTOR_RANGE)
        return Factors(factors, float(factors.max()))


def _pins(query: ItemQuery, ids: IdFinder) -> dict[int, int]:
    pins: dict[int, int] = {}
    items = ids.each([pin.id for pin in query.pin]).tolist()
    for number, (pin, item) in enumerate(zip(query.pin, items, strict=True)):
        if any(pin.position == earlier.position for earlier in query.pin[:number]):
            raise InputError("is taken by another pin.", f"pin[{number}].position")
        if item in pins.values():
            raise InputError("is pinned twice.", f"pin[{number}].id")
        if item >= 0:
            pins[pin.position - 1] = item
    return pins

"""Turns a request's ids, filters and rules into positions and arrays over the catalogue."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import canonical_id, id_key, is_among, keys_of
from recommender.config.filters import conditions_in
from recommender.errors import InputError
from recommender.inference.lists.columns import MAX_UNMATCHED, ItemColumns, digest
from recommender.inference.lists.explore import Exploration, ItemEvidence
from recommender.inference.lists.recent import RecentValues
from recommender.inference.lists.rules import Cap, Factors, Rules
from recommender.inference.lists.variants import Products
from recommender.inference.query import ItemQuery
from recommender.inference.served import ServedModel
from recommender.store.version_data import ItemChanges, VersionData

MAX_UNKNOWN = 1000
_FEW_HIDDEN = 2000  # up to this many, excluding hidden items is faster than allowing the rest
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
        """The distinct ids that were not found, in order of first occurrence."""
        texts = filter(None, map(canonical_id, self._unknown))
        return list(dict.fromkeys(texts))[:MAX_UNKNOWN]

    def each(self, ids: Sequence[object]) -> np.ndarray:
        """Return the position of each id, or -1."""
        if not ids:
            return np.empty(0, np.int64)
        positions = self._catalogue.find(keys_of(ids))
        self._unknown += [ids[n] for n in np.flatnonzero(positions < 0)[:MAX_UNKNOWN].tolist()]
        return positions

    def in_order(self, ids: Sequence[object]) -> np.ndarray:
        """Return the positions of the known ids, in the given order."""
        positions = self.each(ids)
        return np.asarray(positions[positions >= 0])

    def rising(self, ids: Sequence[object]) -> np.ndarray:
        """Return the sorted, distinct positions of the known ids."""
        positions = np.sort(self.in_order(ids))
        return positions[np.diff(positions, prepend=-1) > 0] if len(positions) else positions


@dataclass(frozen=True)
class Selection:
    """An `ItemQuery` resolved to positions. It excludes hidden, unlisted and unavailable items."""

    excluded: np.ndarray
    """Sorted positions."""
    allowed: np.ndarray | None
    """Sorted positions, or None to allow all items."""
    rules: Rules
    unmatched: dict[str, list[str]]
    """For each column, the values in the request's conditions that no item has."""

    def without(self, positions: np.ndarray) -> "Selection":
        return (
            replace(self, excluded=np.union1d(self.excluded, positions)) if len(positions) else self
        )


class RuleMemory:
    """Caches of filter results and boost factors, each of which costs a pass over all items.

    They are the same for every user, and events alone do not change them, so they are cached by
    `ItemChanges.revision`.
    """

    def __init__(self) -> None:
        self.filtered: RecentValues[np.ndarray] = RecentValues(_REMEMBERED)
        self.factors: RecentValues[Factors] = RecentValues(_REMEMBERED)


class ItemSelector:
    """Turns queries into selections, for one version in one state of its live data."""

    def __init__(
        self,
        served: ServedModel,
        columns: ItemColumns,
        products: Products | None,
        memory: RuleMemory,
    ) -> None:
        self._served = served
        data = served.data
        assert data.catalogue is not None
        self._columns = columns
        self._products = products
        self._catalogue = data.catalogue
        self._changes_by_period: RecentValues[ItemChanges] = RecentValues(1)
        self._memory = memory
        self._revision = data.item_changes.revision

    def select(self, query: ItemQuery, ids: IdFinder) -> Selection:
        period, changes = self._availability()
        allowed = self._allowed(query, ids, period, changes.withheld)
        excluded = ids.rising(query.exclude)
        if query.elsewhere:
            excluded = np.union1d(excluded, self.whole_products(ids.rising(query.elsewhere)))
        if allowed is None and len(changes.withheld):
            if len(changes.withheld) > _FEW_HIDDEN:
                allowed = changes.shown
            else:
                excluded = np.union1d(excluded, changes.withheld)
        selection = Selection(excluded, allowed, self._rules(query, ids), self._unmatched(query))
        return self._for_viewer(selection, query) if query.reads_impressions else selection

    def whole_products(self, positions: np.ndarray) -> np.ndarray:
        """Return these items, with their other variants if they have any."""
        return self._products.with_siblings(positions) if self._products else positions

    def is_withheld(self, id: str) -> bool:
        """Return whether an item is hidden, unlisted or unavailable now."""
        _, changes = self._availability()
        return bool(is_among(self._catalogue.find(keys_of([id])), changes.withheld)[0])

    def worth(self, column: str) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from positions to the items' values for `maximize`. A blank is 0."""
        amounts = self._columns.amounts(column, "maximize")

        def of_items(positions: np.ndarray) -> np.ndarray:
            some = amounts.take(positions)
            return np.bincount(some.owners, np.nan_to_num(some.ids), len(positions))

        return of_items

    def _availability(self) -> tuple[int, ItemChanges]:
        """Return a period number, and the item changes with currently unavailable items hidden.

        The period number increases whenever any item becomes available or unavailable.
        """
        data, now = self._served.data, time.time()
        times, changes = data.item_times, data.item_changes
        if not len(times.changes):
            return 0, changes

        def with_unavailable() -> ItemChanges:
            return replace(
                changes,
                hidden=np.union1d(changes.hidden, np.flatnonzero(times.is_unavailable(now))),
            )

        period = int(times.changes.searchsorted(now, "right"))
        return period, self._changes_by_period.get_or_make(period, with_unavailable)

    def _for_viewer(self, selection: Selection, query: ItemQuery) -> Selection:
        """Apply `frequency_cap` and `explore`. Items that the user ignored are not explored."""
        log, viewer = self._served.data.log, id_key(query.viewer)
        ignored, times = log.histories(np.array([viewer])).ignored()
        for cap in query.frequency_caps:
            positions, views = np.unique(
                ignored.ids[times > log.wall_time - cap.seconds], return_counts=True
            )
            selection = selection.without(self.whole_products(positions[views >= cap.views]))
        if not query.explore:
            return selection
        exploration = Exploration(self._evidence, query.explore, viewer, ignored.ids)
        return replace(selection, rules=replace(selection.rules, exploration=exploration))

    @cached_property
    def _evidence(self) -> ItemEvidence:
        return ItemEvidence(self._served)

    def _unmatched(self, query: ItemQuery) -> dict[str, list[str]]:
        conditions = [*query.filter, *(each for boost in query.boost for each in boost.filter)]
        by_column: dict[str, list[str]] = {}
        if any(each.among or each.not_in for each in conditions_in(conditions)):
            pairs = dict.fromkeys(self._columns.unmatched(conditions, "filter"))
            for column, value in islice(pairs, MAX_UNMATCHED):
                by_column.setdefault(column, []).append(value)
        return by_column

    def _allowed(
        self, query: ItemQuery, ids: IdFinder, period: int, withheld: np.ndarray
    ) -> np.ndarray | None:
        def shown(positions: np.ndarray) -> np.ndarray:
            return np.asarray(positions[~is_among(positions, withheld)])

        passing = None
        if query.filter:
            passing = self._memory.filtered.get_or_make(
                (self._revision, period, *map(digest, query.filter)),
                lambda: shown(np.flatnonzero(self._columns.passing(query.filter, "filter"))),
            )
        if query.candidates is None:
            return passing
        candidates = ids.rising(query.candidates)
        if passing is None:
            return shown(candidates)
        return np.asarray(candidates[is_among(candidates, passing)])

    def _rules(self, query: ItemQuery, ids: IdFinder) -> Rules:
        factors = None
        if query.boost:
            key = tuple((each.factor, *map(digest, each.filter)) for each in query.boost)
            factors = self._memory.factors.get_or_make(
                (self._revision, key), lambda: self._multiplied(query)
            )
        caps = [
            Cap(self._columns.groups(name, f"max_per.{name}"), most)
            for name, most in query.max_per.items()
        ]
        if self._products:
            caps.append(Cap(Bags(self._products.keys), 1))
        shown = self._catalogue.find(np.array(query.shown)).tolist() if query.shown else ()
        return Rules(factors, caps, query.diversity, _pins(query, ids), shown=shown)

    def _multiplied(self, query: ItemQuery) -> Factors:
        factors = np.ones(len(self._catalogue))
        for number, boost in enumerate(query.boost):
            factors[self._columns.passing(boost.filter, f"boost[{number}].filter")] *= boost.factor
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

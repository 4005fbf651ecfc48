"""The columns about the items, over a whole catalogue: as tests, as groups and as text."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_128_intdigest

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, id_key
from recommender.config.job import Condition
from recommender.data.frame import Frame, fold
from recommender.data.values import parse_list
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import passes
from recommender.inference.lists.recent import RecentValues
from recommender.store.live_log import Fields
from recommender.store.version_data import VersionData

_ITEMS_AT_ONCE = 1 << 16
_REMEMBERED = 64
PerItem = TypeVar("PerItem", np.ndarray, Bags)


class ColumnMemory(RecentValues[tuple[Any, int]]):
    """Something for each item, and the `ItemChanges.revision` that it was worked out at.

    It is kept from one state of the live data to the next, which redoes only the changed items.
    """

    def __init__(self) -> None:
        super().__init__(_REMEMBERED)


def digest(condition: Condition) -> int:
    """Stands for a condition, which may hold megabytes."""
    return xxh3_128_intdigest(condition.model_dump_json().encode())


class ItemColumns:
    """A method's `field` is where the request names the column."""

    def __init__(self, data: VersionData, memory: ColumnMemory) -> None:
        assert data.catalogue is not None
        self._data = data
        self._catalogue = data.catalogue
        self._spellings = {fold(name): name for name in data.item_column_names}
        self._memory = memory

    def fields(self, positions: np.ndarray, names: Sequence[str]) -> list[Fields]:
        columns = {name: self._spelling(name, f"fields[{n}]") for n, name in enumerate(names)}
        frame = self._frame(positions, list(columns.values()))
        rows: list[Fields] = [{} for _ in positions]
        for name, spelling in columns.items():
            for row, value in zip(rows, frame.texts(spelling), strict=True):
                row[name] = value
        return rows

    def passing(self, conditions: Sequence[Condition], field: str) -> np.ndarray:
        """bool [items]: whether each passes all of them."""
        is_passing = np.ones(len(self._catalogue), bool)
        for number, condition in enumerate(conditions):
            column = self._spelling(condition.column, f"{field}[{number}].column")
            is_passing &= self._mask(condition.model_copy(update={"column": column}), field)
        return is_passing

    def groups(self, name: str, field: str) -> Bags:
        """A bag for each item: the key of its value, those of a list's members, or none."""
        column = self._spelling(name, field)
        groups = self._remembered(column, lambda some: self._group_keys(column, some), _with_bags)
        return (
            groups if len(groups) == len(self._catalogue) else groups.slice(0, len(self._catalogue))
        )

    def _mask(self, condition: Condition, field: str) -> np.ndarray:
        mask = self._remembered(
            digest(condition), lambda some: self._test(condition, some, field), _with_values
        )
        return mask[: len(self._catalogue)]

    def _remembered(
        self,
        key: Hashable,
        compute: Callable[[np.ndarray], PerItem],
        patch: Callable[[PerItem, np.ndarray, PerItem], PerItem],
    ) -> PerItem:
        """A later request may have left it, and it then has more items than this catalogue."""
        changes = self._data.item_changes
        revision = changes.revision if changes else 0
        values, computed_at = self._memory.get(key) or (None, revision)
        if values is None:
            values = compute(np.arange(len(self._catalogue)))
        elif changes and computed_at < revision:
            changed = np.flatnonzero(changes.revised_at > computed_at)
            values = patch(values, changed, compute(changed))
        self._memory.put(key, (values, max(computed_at, revision)))
        return values

    def _test(self, condition: Condition, positions: np.ndarray, field: str) -> np.ndarray:
        """A live value that cannot be compared fails the test: one must not stop every request."""
        results = [np.empty(0, bool)]
        for some in _pieces(positions):
            frame = self._frame(some, [condition.column])
            results.append(passes(self._data.schema, condition, frame))
            for row, (name, reason) in frame.problems.items():
                (live,) = self._data.live_item_fields(self._catalogue.keys[some[[row]]])
                if name not in (live or ()):
                    raise InputError(f"in the column {quoted(name)}, {reason}.", field)
        return np.concatenate(results)

    def _group_keys(self, name: str, positions: np.ndarray) -> Bags:
        separator = self._data.schema.separator(name)

        def keys(value: object) -> list[int]:
            members = [value] if separator is None else parse_list(value, separator)
            return list(set(map(id_key, members)) - {MISSING_KEY})

        parts = [Bags.of([])]
        for some in _pieces(positions):
            frame = self._frame(some, [name])
            by_value = Bags.of(frame.parse(name, keys, []))
            parts.append(by_value.take(frame.column(name).positions(frame.size)))
        return Bags.concat(parts)

    def _spelling(self, name: str, field: str) -> str:
        if fold(name) not in self._spellings:
            hint = suggest(name, self._spellings.values())
            raise InputError(f"{quoted(name)} is no column about the item. {hint}", field)
        return self._spellings[fold(name)]

    def _frame(self, positions: np.ndarray, names: Sequence[str]) -> Frame:
        join = self._data.joiner(names, describes_items=True)
        return join(self._catalogue.frame(positions))


def _pieces(positions: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(positions), _ITEMS_AT_ONCE):
        yield positions[start : start + _ITEMS_AT_ONCE]


def _with_values(old: np.ndarray, changed: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`changed` is rising, and has every item that has been added. So too below."""
    values = np.pad(old, (0, int((changed >= len(old)).sum())))
    values[changed] = new
    return values


def _with_bags(old: Bags, changed: np.ndarray, new: Bags) -> Bags:
    index = _with_values(np.arange(len(old)), changed, len(old) + np.arange(len(new)))
    return Bags.concat([old, new]).take(index)

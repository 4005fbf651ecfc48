"""Reads item columns over a whole catalogue, for filters, groups and the fields of a reply."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import chain, compress
from operator import or_
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_intdigest

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, id_key, is_among, keys_of
from recommender.config.filters import AnyOf, Clause, Condition, alternatives
from recommender.data.frame import Column, Frame, fold
from recommender.data.time_forms import proven_format
from recommender.data.values import parse_list, parse_number
from recommender.errors import InputError, quoted, suggest
from recommender.features.conditions import (
    compares_times,
    is_missing,
    is_within,
    plain_id,
    plain_value,
)
from recommender.inference.lists.recent import RecentValues
from recommender.log.histories import last_of_each
from recommender.store.live_log import Fields
from recommender.store.version_data import VersionData

_ITEMS_AT_ONCE = 1 << 16
_REMEMBERED = 64
_USUAL_SEPARATOR = "|"
MAX_UNMATCHED = 1000  # the most unmatched values that a reply names
MAX_FIELD_CHARACTERS = 32_000_000  # the limit for all fields of one reply

PerItem = TypeVar("PerItem", np.ndarray, Bags)


class ColumnMemory(RecentValues[tuple[Any, int]]):
    """A cache of per-item values, each with the `ItemChanges.revision` it was computed at.

    It persists across live updates, after which only the changed items are recomputed.
    """

    def __init__(self) -> None:
        super().__init__(_REMEMBERED)


def digest(clause: Clause) -> int:
    """Return a cache key for a clause, which may hold megabytes.

    The key of a clause that is relative to `now` changes every second.
    """
    is_relative = any(each.is_relative for each in alternatives(clause))
    second = int(time.time()) if is_relative else 0
    return xxh3_128_intdigest(clause.model_dump_json().encode(), second)


def require_modest_size(rows: Iterable[Fields | None], field: str) -> None:
    """Raise InputError if the fields are too large for one reply.

    A single live value may have 100,000 characters.
    """
    if (
        sum(len(value or "") for row in rows for value in (row or {}).values())
        > MAX_FIELD_CHARACTERS
    ):
        limit = f"{MAX_FIELD_CHARACTERS // 10**6} million characters"
        raise InputError(f"the fields of these items have over {limit}. Ask for fewer.", field)


class ItemColumns:
    """Parses and caches the item columns of one state of a version's live data.

    The `field` argument of a method is the place in the request to name in an error.
    """

    def __init__(self, data: VersionData, memory: ColumnMemory) -> None:
        assert data.catalogue is not None
        self._data = data
        self._catalogue = data.catalogue
        self._spellings = {fold(name): name for name in data.item_column_names}
        self._memory = memory

    def fields(self, positions: np.ndarray, names: Sequence[str]) -> list[Fields]:
        columns: dict[str, str] = {}
        for number, name in enumerate(names):
            spelling = self._spelling(name, f"fields[{number}]")
            if name not in columns and spelling in columns.values():
                message = f"names {quoted(spelling)} again, in another case or spacing."
                raise InputError(message, f"fields[{number}]")
            columns[name] = spelling
        frame = self._frame(positions, list(columns.values()))
        rows: list[Fields] = [{} for _ in positions]
        for name, spelling in columns.items():
            for row, value in zip(rows, frame.texts(spelling), strict=True):
                row[name] = value
        return rows

    def passing(self, clauses: Sequence[Clause], field: str) -> np.ndarray:
        """Return bool [items]: whether each passes all of the clauses."""
        is_passing = np.ones(len(self._catalogue), bool)
        for conditions in self._respelt(clauses, field):
            is_passing &= reduce(or_, (self._passing(each, field) for each in conditions))
        return is_passing

    def _passing(self, condition: Condition, field: str) -> np.ndarray:
        form, item_count = self._time_form(condition), len(self._catalogue)
        test = partial(self._test, condition, form, field)
        if condition.is_relative:  # not cached: a new mask every second would evict parsed columns
            return test(np.arange(item_count))
        return self._remembered((digest(condition), form), test, _with_values)[:item_count]

    def amounts(self, name: str, field: str) -> Bags:
        """Return a bag for each item with the numbers in a column. A blank gives an empty bag."""
        return self._numbers(self._spelling(name, field), None, "numbers", parse_number, field)

    def unmatched(self, clauses: Sequence[Clause], field: str) -> Iterator[tuple[str, str]]:
        """Yield the column and the value for each value of `in` or `not_in` that no item has."""
        revision = self._data.item_changes.revision
        for condition in chain.from_iterable(self._respelt(clauses, field)):
            if condition.among or condition.not_in:
                key = ("unmatched", digest(condition))
                values, computed_at = self._memory.get(key) or (None, None)
                if values is None or computed_at != revision:
                    values = self._absent_values(condition)
                self._memory.put(key, (values, revision))
                yield from ((condition.column, value) for value in values)

    def product_keys(self) -> np.ndarray:
        """Return [items]: the key of each item's `variant_of` value, or else the item's own key."""
        name = str(self._data.schema.variant_of)
        keys = self._parsed((name, "key"), name, lambda value, _: [id_key(value)], np.int64).ids
        return np.where(keys == MISSING_KEY, self._catalogue.keys, keys)

    def groups(self, name: str, field: str) -> Bags:
        """Return a bag for each item: its value's key, its list members' keys, or none if blank."""
        return self._keys(self._spelling(name, field), None, with_whole=False)

    def commonest_values(self, name: str, count: int) -> list[tuple[str, int]]:
        """Return values that `in` would match, each with its number of items, commonest first."""
        name = self._spelling(name, "column")
        groups = self.groups(name, "column")
        keys, firsts, counts = np.unique(groups.ids, return_index=True, return_counts=True)
        best = np.lexsort((firsts, -counts))[:count]
        texts = self._frame(groups.owners[firsts[best]], [name]).texts(name)
        found = []
        for key, items, text in zip(keys[best], counts[best].tolist(), texts, strict=True):
            members = [*self._members(name, None, text), text]
            members = [each for each in members if not isinstance(each, list | dict)]
            place = int(np.argmax(self._keys_of(name, members) == key))
            found.append((str(members[place]).strip(), items))
        return found

    def _respelt(self, clauses: Sequence[Clause], field: str) -> Iterator[list[Condition]]:
        """Yield each clause's alternatives, with the version's spelling of their columns."""
        for number, clause in enumerate(clauses):
            conditions = []
            for place, each in enumerate(alternatives(clause)):
                inner = f".any[{place}]" if isinstance(clause, AnyOf) else ""
                column = self._spelling(each.column, f"{field}[{number}]{inner}.column")
                conditions.append(each.model_copy(update={"column": column}))
            yield conditions

    def _test(
        self, condition: Condition, form: str | None, field: str, positions: np.ndarray
    ) -> np.ndarray:
        """Return bool [positions]: whether each item meets the condition.

        A column is parsed once for all conditions on it, which are then array operations.
        """
        name = condition.column
        passing = np.ones(len(positions), bool)
        if condition.missing is not None:
            blanks = self._parsed((name, "missing"), name, lambda text, _: [is_missing(text)], bool)
            passing &= blanks.ids[positions] == condition.missing
        for values, must_have in ((condition.among, True), (condition.not_in, False)):
            if values is not None:
                keys = self._keys(name, condition.separator).take(positions)
                is_listed = is_among(keys.ids, np.sort(self._keys_of(name, values)))
                passing &= keys.any(is_listed) == must_have
        if condition.has_bounds:
            is_time = self._compares_times(condition)
            read = self._data.schema.time_reader(name, form) if is_time else parse_number
            reading = f"times {form}" if is_time else "numbers"
            numbers = self._numbers(name, condition.separator, reading, read, field).take(positions)
            passing &= numbers.any(is_within(numbers.ids, condition, read))
        return passing

    def _absent_values(self, condition: Condition) -> list[str]:
        listed = [*(condition.among or ()), *(condition.not_in or ())]
        values = [str(value) for value in listed if value is not None]
        present = self._keys(condition.column, condition.separator).ids
        is_absent = ~np.isin(self._keys_of(condition.column, values), present, kind="sort")
        return list(compress(values, is_absent))[:MAX_UNMATCHED]

    def _keys_of(self, name: str, values: Iterable[object]) -> np.ndarray:
        is_id = self._data.schema.value_kind(name) in ("id", "list")
        return keys_of(list(map(plain_id if is_id else plain_value, values)))

    def _members(self, name: str, separator: str | None, value: str | None) -> list[object]:
        """Split a value into its list members.

        Any column may hold lists, as `GB|DE` or as a JSON array. The item id is split only if a
        `separator` is given.
        """
        schema = self._data.schema
        if name != schema.item or separator:
            with suppress(ValueError):  # a title may start and end with brackets
                return parse_list(value, separator or schema.separator(name) or _USUAL_SEPARATOR)
        return [value]

    def _keys(self, name: str, separator: str | None, with_whole: bool = True) -> Bags:
        """Return the keys of each item's list members, and if `with_whole` of its whole value."""

        # For `max_per`, an `id` feature is a single value, even a path such as `Home|Tea`.
        is_single = not with_whole and self._data.schema.value_kind(name) == "id"

        def keys(value: str | None, _: int) -> list[int]:
            members: list[object] = [value] if is_single else self._members(name, separator, value)
            members = [each for each in members if not isinstance(each, list | dict)]
            found = set(self._keys_of(name, members).tolist()) - {MISSING_KEY}
            if with_whole and members != [value]:
                found.update(self._keys_of(name, [value]).tolist())
            return list(found)

        return self._parsed((name, separator, with_whole), name, keys, np.int64)

    def _numbers(
        self,
        name: str,
        separator: str | None,
        reading: str,
        read: Callable[[Any], float],
        field: str,
    ) -> Bags:
        """Return a bag of parsed numbers for each item.

        An unreadable stored value raises InputError. An unreadable live value gives an empty bag
        and so fails the filter, because one bad write must not break every request.
        """

        def numbers(value: str | None, position: int) -> list[float]:
            try:
                return [read(each) for each in self._members(name, separator, value)]
            except ValueError as error:
                (live,) = self._data.live_item_fields(self._catalogue.keys[[position]])
                if name in (live or ()):
                    return []
                message = f"in the column {quoted(name)}, {quoted(value)} {error}."
                raise InputError(message, field) from None

        return self._parsed((name, separator, reading), name, numbers, float)

    def _time_form(self, condition: Condition) -> str | None:
        """Return the date format that a column's values imply, or None if unknown or not needed.

        All values decide together: `31/10/2026` shows that `05/01/2027` has the day first.
        """
        name = condition.column
        if not self._compares_times(condition) or name in self._data.schema.time_formats:
            return None
        changes = self._data.item_changes
        form, computed_at = self._memory.get((name, "form")) or (None, -1)
        if form is None and computed_at < changes.revision:
            values = self._frame(np.flatnonzero(changes.revised_at > computed_at), [name]).texts(
                name
            )
            form = proven_format(list(filter(None, dict.fromkeys(values))))
        self._memory.put((name, "form"), (form, max(computed_at, changes.revision)))
        return form

    def _compares_times(self, condition: Condition) -> bool:
        is_time = self._data.schema.value_kind(condition.column) == "time"
        return condition.has_bounds and (is_time or compares_times(condition))

    def _parsed(
        self, key: Hashable, name: str, parse: Callable[[str | None, int], list], dtype: type
    ) -> Bags:
        """Return a cached bag of parsed values for each item.

        `parse` is called with each distinct value, and the position of one item that has it.
        """

        def compute(positions: np.ndarray) -> Bags:
            parts = [Bags(np.empty(0, dtype), np.zeros(1, np.int64))]
            for some in _pieces(positions):
                column = Column.of(pa.array(self._frame(some, [name]).texts(name), pa.string()))
                index = column.positions(len(some))
                holders = some[last_of_each(index)].tolist()
                bags = list(map(parse, column.values, holders))
                members: np.ndarray = np.fromiter(chain.from_iterable(bags), dtype)
                parts.append(Bags(members, offsets_of(np.array(list(map(len, bags))))).take(index))
            return Bags.concat(parts)

        bags = self._remembered(key, compute, Bags.with_bags)
        return bags if len(bags) == len(self._catalogue) else bags.slice(0, len(self._catalogue))

    def _remembered(
        self,
        key: Hashable,
        compute: Callable[[np.ndarray], PerItem],
        patch: Callable[[PerItem, np.ndarray, PerItem], PerItem],
    ) -> PerItem:
        """Return cached per-item values, recomputing those of the items that have changed.

        If a request on newer live data cached them, they may cover more items than this catalogue.
        """
        changes = self._data.item_changes
        revision = changes.revision
        values, computed_at = self._memory.get(key) or (None, revision)
        if values is None:
            values = compute(np.arange(len(self._catalogue)))
        elif computed_at < revision:
            changed = np.flatnonzero(changes.revised_at > computed_at)
            values = patch(values, changed, compute(changed))
        self._memory.put(key, (values, max(computed_at, revision)))
        return values

    def _spelling(self, name: str, field: str) -> str:
        if fold(name) not in self._spellings:
            hint = suggest(name, self._spellings.values())
            raise InputError(f"{quoted(name)} is not an item column. {hint}", field)
        return self._spellings[fold(name)]

    def _frame(self, positions: np.ndarray, names: Sequence[str]) -> Frame:
        join = self._data.joiner(names, describes_items=True)
        return join(self._catalogue.frame(positions))


def _pieces(positions: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(positions), _ITEMS_AT_ONCE):
        yield positions[start : start + _ITEMS_AT_ONCE]


def _with_values(old: np.ndarray, changed: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return `old` with `new` at `changed`, which is sorted and includes every added item."""
    values = np.pad(old, (0, int((changed >= len(old)).sum())))
    values[changed] = new
    return values

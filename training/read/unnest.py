"""Implements `data.unnest`: a row that holds a whole shown list becomes one row per item."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, canonical_id, mix
from recommender.config.job import JobSpec, Unnest
from recommender.data.values import parse_list
from recommender.errors import quoted
from training.read.arrow_column import frame_of
from training.read.arrow_text import one_array
from training.read.chunk import Chunk, rows_a_chunk

MAX_LIST_LENGTH = 1000
NOT_CHOSEN = "impression"

_ROWS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Unnester:
    """Expands list rows, and adds the `list`, `position` and main label columns if missing."""

    settings: Unnest
    list_column: str | None = None
    position: str | None = None
    not_chosen: Mapping[str, str | None] = field(default_factory=dict)
    """Each label column's value for an item that was not `chosen`. The main label comes first."""
    identity: Sequence[str] = ()
    """The columns that, with the list's items, identify a list. The default is all columns."""

    @staticmethod
    def of(spec: JobSpec) -> "Unnester | None":
        if spec.data.unnest is None:
            return None
        not_chosen: dict[str, str | None] = {}
        for label in spec.label_conditions.values():
            if label.column not in spec.data.unnest.columns:
                not_chosen.setdefault(label.column, NOT_CHOSEN if label.among else "0")
        for each in list(spec.labels.values())[1:]:  # an item that nobody opened has no rating
            if each.task == "regression" and each.column in not_chosen:
                not_chosen[each.column] = None
        return Unnester(
            spec.data.unnest,
            spec.list_column,
            spec.position,
            not_chosen,
            (spec.user, spec.time.column) if spec.user and spec.time and not spec.visitor else (),
        )

    def made_columns(self, columns: Sequence[str]) -> list[str]:
        label = next(iter(self.not_chosen), None) if self.settings.chosen in columns else None
        return [
            name
            for name in (self.list_column, self.position, label)
            if name and name not in columns
        ]

    def chunks(self, chunk: Chunk, columns: Sequence[str]) -> Iterator[Chunk]:
        """Yield the chunk's unnested rows, with `made_columns` appended, in chunks of bounded size.

        `columns` are the job's names for the chunk's columns.
        """
        table = chunk.table.rename_columns(columns)
        lists = {
            name: self._members(table[name]) for name in self.settings.columns if name in columns
        }
        item = self.settings.columns[0]
        lists[item] = _without_blank_lists(lists[item])
        lengths = _lengths(lists[item])
        problems = self._problems(lists, lengths)
        unreadable = [
            *chunk.unreadable,
            *((int(chunk.lines[row]), why) for row, why in problems.items()),
        ]
        sizes = np.maximum(lengths, 1)
        sizes[list(problems)] = 0

        at_once = min(_ROWS_AT_ONCE, rows_a_chunk(len(columns)))
        cuts = sizes.cumsum().searchsorted(np.arange(at_once, sizes.sum(), at_once))
        for number, (start, stop) in enumerate(pairwise([0, *cuts, len(sizes)])):
            members = Bags.ranges(np.zeros(stop - start, np.int64), sizes[start:stop])
            rows, places = start + members.owners, members.ids
            # Padding and a separator at the end leave blank items, which were never shown.
            is_kept = (lengths[rows] == 0) | _has_text(_members_at(lists[item], rows, places))
            rows, places = rows[is_kept], places[is_kept]
            unnested = self._unnested(table, lists, rows, places)
            names = [*chunk.table.column_names, *self.made_columns(columns)]
            yield replace(
                chunk,
                table=unnested.rename_columns(names),
                lines=chunk.lines[rows],
                row_numbers=chunk.positions[rows] * MAX_LIST_LENGTH + places,
                unreadable=[] if number else unreadable,
                totals_rows=0 if number else chunk.totals_rows,
            )

    def _members(self, column: pa.ChunkedArray) -> pa.Array:
        """Return a list of texts for each row. A blank member keeps its place."""
        texts = pc.utf8_trim_whitespace(one_array(column))
        separator = self.settings.separator
        if not pc.any(pc.starts_with(texts, "[")).as_py():
            return pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), separator)

        def members(text: str | None) -> list[str | None]:
            with suppress(ValueError):
                if text and text[0] == "[":
                    return list(map(canonical_id, parse_list(text, separator)))
            return list(text.split(separator)) if text else []

        return pa.array(map(members, texts.to_pylist()), pa.list_(pa.string()))

    def _problems(self, lists: dict[str, pa.Array], lengths: np.ndarray) -> dict[int, str]:
        first = quoted(self.settings.columns[0])
        problems = {}
        for name, members in lists.items():
            own = _lengths(members)
            for row in np.flatnonzero((own != lengths) & (own > 0) & (lengths > 0)).tolist():
                problems[row] = f"{quoted(name)} has {own[row]} values, and {first} {lengths[row]}"
        too_long = np.flatnonzero(lengths > MAX_LIST_LENGTH).tolist()
        return problems | dict.fromkeys(too_long, f"{first} has over {MAX_LIST_LENGTH:,} items")

    def _unnested(
        self, table: pa.Table, lists: dict[str, pa.Array], rows: np.ndarray, places: np.ndarray
    ) -> pa.Table:
        """Return the unnested table, whose row i is member `places[i]` of source row `rows[i]`."""
        item, chosen = self.settings.columns[0], self.settings.chosen
        is_listed = _lengths(lists[item])[rows] > 0
        columns = {}
        for name in table.column_names:
            if name in lists:
                members = _members_at(lists[name], rows, places)
                columns[name] = pc.if_else(_has_text(members), members, None)
            else:
                columns[name] = one_array(table[name]).take(rows)

        if self.list_column and self.list_column not in columns:
            first = rows[0] if len(rows) else 0
            ids = self._list_ids(table.slice(first, rows.max(initial=0) + 1 - first))
            columns[self.list_column] = ids.take(pa.array(rows - first, mask=~is_listed))
        elif self.list_column:
            columns[self.list_column] = pc.if_else(is_listed, columns[self.list_column], None)
        if self.position and self.position not in columns:
            columns[self.position] = pa.array(places + 1, mask=~is_listed).cast(pa.string())
        if chosen in table.column_names:
            # A row without a list is an event of its own, such as a view of the item's page.
            columns[item] = pc.if_else(is_listed, columns[item], columns[chosen])
            is_chosen = ~is_listed | self._is_chosen(columns[item], table[chosen], rows)
            for number, (name, other) in enumerate(self.not_chosen.items()):
                if name in columns or not number:
                    columns[name] = pc.if_else(is_chosen, columns.get(name, "1"), other)
        return pa.table(columns)

    def _is_chosen(self, items: pa.Array, chosen: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
        members = self._members(chosen)
        keys = _keys(pc.list_flatten(members))
        owners = np.asarray(pc.list_parent_indices(members)).astype(np.uint64)
        wanted = (mix(keys) + owners)[keys != MISSING_KEY]
        return np.isin(mix(_keys(items)) + rows.astype(np.uint64), wanted)

    def _list_ids(self, table: pa.Table) -> pa.Array:
        """Return a list id for each row: a hash of its values, so that file order has no effect."""
        names = table.column_names
        if self.identity and set(self.identity) <= set(names):
            names = [*self.identity, self.settings.columns[0]]
        frame = frame_of(table)
        hashes = np.zeros(len(table), np.uint64)
        for name in sorted(names):
            hashes = mix(hashes + frame.role_keys(name).view(np.uint64))
        return pa.array(hashes >> np.uint64(11)).cast(pa.string())


def _lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def _members_at(lists: pa.Array, rows: np.ndarray, places: np.ndarray) -> pa.Array:
    """Return the member at each row and place, or null where that row's list is shorter."""
    is_absent = places >= _lengths(lists)[rows]
    return lists.values.take(pa.array(np.asarray(lists.offsets)[rows] + places, mask=is_absent))


def _has_text(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(texts), "").fill_null(False))


def _without_blank_lists(lists: pa.Array) -> pa.Array:
    """Replace each list that has only blank members with null."""
    owners = np.asarray(pc.list_parent_indices(lists))[_has_text(pc.list_flatten(lists))]
    return pc.if_else(np.bincount(owners, minlength=len(lists)) > 0, lists, None)


def _keys(texts: pa.Array) -> np.ndarray:
    return frame_of(pa.table({"id": texts})).role_keys("id")

"""Builds the catalogue, and each user's history from the log's pairs."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, canonical_id, mix
from embeddings.tensorfile import TensorFile, chunks
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.catalogue import (
    FIRST_PART,
    POPULARITY,
    TRAIN_COUNT,
    Catalogue,
    Histories,
    SplitPart,
)
from recommender.store.side_tables import KEY_COLUMN, SideTable
from training.prepare.external_sort import RunWriter, merged_together
from training.prepare.parent import ParentVersion
from training.prepare.side_tables import ID_COLUMN
from training.prepare.stats import DistinctRows

# A pair that the parent held out. It is history, unless today's rows hold it out too.
_PAST_HELD_OUT = 4
_ARRAYS: dict[str, type[np.generic]] = {
    "users": np.int64,
    "offsets": np.int64,
    "items": np.int32,
    "parts": np.uint8,
}


def list_items(
    schema: Schema, logged: DistinctRows, sides: list[SideTable], parent: ParentVersion | None
) -> Catalogue:
    """The items of the log, of the item's side tables and of the parent, by rising key."""
    assert schema.item is not None
    blank = {name: pa.array([], pa.string()) for name in [schema.item, *schema.item_columns]}
    logged.add(
        pa.table(blank | {KEY_COLUMN: np.empty(0, np.int64), FIRST_PART: np.empty(0, np.uint8)})
    )
    for info, side in zip(schema.sides, sides, strict=True):
        if info.key == schema.item:
            ids = pa.array(map(canonical_id, side.table[ID_COLUMN].to_pylist()), pa.string())
            first = np.zeros(len(side), np.uint8)
            logged.add(pa.table({schema.item: ids, KEY_COLUMN: side.keys, FIRST_PART: first}))
    if parent:
        old = parent.catalogue
        own = logged.table()
        assert own is not None
        is_new = ~np.isin(old.keys, own[KEY_COLUMN].to_numpy())
        logged.add(old.table.select([*set(old.columns) & set(blank), KEY_COLUMN]).filter(is_new))
        logged.add(pa.table({KEY_COLUMN: old.keys, FIRST_PART: np.zeros(len(old), np.uint8)}))
    table = logged.table()
    assert table is not None
    return Catalogue(table.select([*blank, KEY_COLUMN, FIRST_PART]).sort_by(KEY_COLUMN))


def add_past(parent: ParentVersion, runs: Path) -> None:
    histories, writer = Histories(parent.folder / layout.HISTORIES), RunWriter(runs, "past")
    for part in chunks(len(histories.users), 128):
        span = slice(*histories.offsets[[part.start, part.stop]])
        users = np.repeat(
            histories.users[part], np.diff(histories.offsets[part.start : part.stop + 1])
        )
        parts = np.where(histories.parts[span] <= SplitPart.PAST, SplitPart.PAST, _PAST_HELD_OUT)
        arrays = {"order": users, "item": parent.catalogue.keys[histories.items[span]]}
        writer.add(EncodedRows(len(users), {}, arrays | {"part": parts.astype(np.uint8)}))
    writer.flush()


@dataclass(frozen=True)
class Pairs:
    """Some users' distinct pairs, in the order in which their histories hold them."""

    start: int
    """The place of the first among all histories."""
    users: np.ndarray
    parts: np.ndarray
    occasions: np.ndarray
    """Equal for rows that the user tower cannot tell apart."""
    rows: EncodedRows
    sources: np.ndarray
    """Each pair's first row in `rows`, or -1 for a pair from the parent."""
    weights: np.ndarray


class HistoryWriter:
    def __init__(self, schema: Schema, catalogue: Catalogue, log1p: bool) -> None:
        self._schema, self._catalogue, self._log1p = schema, catalogue, log1p
        self._counts = {
            name: np.zeros(len(catalogue), np.int64) for name in (TRAIN_COUNT, POPULARITY)
        }

    def write(self, runs: Path, past: Path, path: Path) -> Iterator[Pairs]:
        with ExitStack() as stack:
            # The sizes are known only at the end, so each array first grows in a file of its own.
            files = {k: stack.enter_context(tempfile.TemporaryFile(dir=runs)) for k in _ARRAYS}
            files["offsets"].write(bytes(8))
            start = 0
            for rows, old in _side_by_side(runs, past):
                pairs, items = self._merge(start, rows, old)
                users, lengths = np.unique(pairs.users, return_counts=True)
                arrays = (users, start + lengths.cumsum(), items, pairs.parts)
                for (name, dtype), values in zip(_ARRAYS.items(), arrays, strict=True):
                    files[name].write(values.astype(dtype).tobytes())
                start += len(items)
                yield pairs
            shapes = {
                k: (t, (files[k].tell() // np.dtype(t).itemsize,)) for k, t in _ARRAYS.items()
            }
            out = TensorFile.create(path, shapes)
            for name, file in files.items():
                file.seek(0)
                file.readinto(out[name].data)

    def counted(self, parent: ParentVersion | None) -> Catalogue:
        table = self._catalogue.table
        for name, counts in self._counts.items():
            if parent:
                counts = counts.copy()
                counts[self._catalogue.find(parent.catalogue.keys)] += parent.catalogue.counts(name)
            table = table.append_column(name, pa.array(counts))
        return Catalogue(table)

    @property
    def train_counts(self) -> np.ndarray:
        """Of today's rows alone."""
        return self._counts[TRAIN_COUNT]

    def _count(self, items: np.ndarray, parts: np.ndarray, liked: np.ndarray | bool) -> None:
        np.add.at(self._counts[TRAIN_COUNT], items[parts == SplitPart.TRAIN], 1)
        np.add.at(self._counts[POPULARITY], items[liked & (parts != SplitPart.PAST)], 1)

    def _merge(self, start: int, rows: EncodedRows, old: EncodedRows) -> tuple[Pairs, np.ndarray]:
        """A pair's repeats become one, in the earliest part that has it."""
        users = np.concatenate([rows.arrays.get("user", rows["order"]), old["order"]])
        items = self._catalogue.keys.searchsorted(np.concatenate([rows["item"], old["item"]]))
        parts = np.concatenate([rows["part"], old["part"]])
        occasions = np.concatenate([_occasions(rows), np.zeros(old.size, np.uint64)])
        weights = np.append(rows.arrays.get("weight", np.ones(rows.size)), np.zeros(old.size))
        if "label" in rows.arrays:
            liked = rows["label"] > 0 if self._schema.task == "binary" else True
            self._count(items[: rows.size], rows["part"], liked)
        order = np.lexsort((occasions, parts, items, users))
        order = order[users[order] != MISSING_KEY]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (np.diff(users[order]) != 0) | (np.diff(items[order]) != 0)
        trained = np.where(parts[order] == SplitPart.TRAIN, weights[order], 0)
        totals = np.bincount(is_first.cumsum() - 1, trained, int(is_first.sum()))
        firsts = order[is_first]
        parts = np.where(parts == _PAST_HELD_OUT, SplitPart.PAST, parts).astype(np.uint8)
        arranged = np.lexsort((occasions[firsts], parts[firsts], users[firsts]))
        firsts, totals = firsts[arranged], totals[arranged]
        if self._schema.task == "retrieval":
            self._count(items[firsts], parts[firsts], True)
        totals = np.log1p(totals) if self._log1p else totals
        sources = np.where(firsts < rows.size, firsts, -1)
        pairs = Pairs(start, users[firsts], parts[firsts], occasions[firsts], rows, sources, totals)
        return pairs, items[firsts]


def _occasions(rows: EncodedRows) -> np.ndarray:
    total = np.zeros(rows.size, np.uint64)
    for salt, bags in enumerate(rows.bags.values()):
        weights = bags.weights_or_ones.view(np.uint32).astype(np.uint64)
        np.add.at(total, bags.owners, mix(mix(bags.ids, salt) + weights))
    for salt, column in enumerate(rows["numbers"].T if "numbers" in rows.arrays else ()):
        total += mix(np.nan_to_num(column, nan=np.inf).astype(np.float64), -salt - 1)
    return total


def _side_by_side(runs: Path, past: Path) -> Iterator[tuple[EncodedRows, EncodedRows]]:
    """Today's rows and the parent's pairs, for the same users."""
    empty = {"order": np.empty(0, np.int64), "item": np.empty(0, np.int64)}
    nothing = EncodedRows(0, {}, empty | {"part": np.empty(0, np.uint8)})
    for rows, old in merged_together(runs, past):
        yield rows or nothing, old or nothing

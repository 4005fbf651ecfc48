"""Side tables: user or item attributes, stored with the model so that requests send only ids."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.keys import MISSING_KEY, KeyIndex
from recommender.data.frame import Column, Frame
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.upgrade import upgrade_side_table

# Up to this many rows, a column is also cached as Python objects, which are far faster to index.
_SMALL_ROWS = 1 << 17
_SHORT_BYTES = 100
KEY_COLUMN = "\x00key"  # no input column can have this name
UPDATED = "\x00updated"  # epoch seconds; the row overrides any live field that is older

# Keys and ids are distinct, so Parquet's dictionaries would only add to a file's size.
COMPACT = {"compression": "zstd", "use_dictionary": False}


class SideTable:
    """A table of text columns, with each row's unique key in `KEY_COLUMN`."""

    _path: Path | None = None
    _upgrade = staticmethod(upgrade_side_table)

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        self.keys: np.ndarray = self.table[KEY_COLUMN].to_numpy()
        self.columns = [name for name in table.column_names if name[:1] != "\x00"]
        self._index = KeyIndex(self.keys)
        self._objects: dict[str, np.ndarray] = {}
        self._longest: dict[str, int] = {}

    @classmethod
    def load(cls, path: Path) -> Self:
        table = cls(cls._upgrade(pq.ParquetFile(path).read()))
        table._path = path
        return table

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a stored table as its path, so that each task reads the file itself."""
        return (type(self).load, (self._path,)) if self._path else super().__reduce_ex__(protocol)

    def save(self, path: Path) -> None:
        pq.write_table(self.table, path, **COMPACT)

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of each key, or -1."""
        return self._index.find(keys)

    def updated(self, keys: np.ndarray) -> np.ndarray:
        """Return when each key's row was last changed, or 0 where no row or no time is stored."""
        rows = self.find(keys)
        if UPDATED not in self.table.column_names:
            return np.zeros(len(keys))
        times = self.table[UPDATED].take(pa.array(rows, mask=rows < 0))
        return np.asarray(times.fill_null(0.0))

    def values(self, name: str, rows: np.ndarray) -> list[str | None]:
        """Return a column's values at these rows. Row -1 gives None."""
        if len(self) > _SMALL_ROWS:
            return list(self.table[name].take(pa.array(rows, mask=rows < 0)).to_pylist())
        if name not in self._objects:
            self._objects[name] = np.array([*self.table[name].to_pylist(), None], object)
        return list(self._objects[name][rows].tolist())

    def column(self, name: str, rows: np.ndarray) -> Column:
        """Return `values` as a `Column`. A repeated row's long value is held and parsed once."""
        if len(rows) == 1 or self.longest(name) <= _SHORT_BYTES:
            return Column(self.values(name, rows))
        distinct, index = np.unique(rows, return_inverse=True)
        return Column(self.values(name, distinct), index)

    def longest(self, name: str) -> int:
        """Return the length in bytes of a column's longest value."""
        if name not in self._longest:
            self._longest[name] = pc.max(pc.binary_length(self.table[name])).as_py() or 0
        return self._longest[name]


def load_sides(folder: Path, schema: Schema) -> list[SideTable]:
    return [SideTable.load(folder / layout.side(number)) for number in range(len(schema.sides))]


class SideJoiner:
    """Fills a frame's columns from side tables, wherever the frame has no value of its own."""

    def __init__(
        self,
        schema: Schema,
        tables: Sequence[SideTable],
        wanted: Collection[str],
        describes_items: bool = False,
        catalogue: SideTable | None = None,
    ) -> None:
        """Plan the joins that fill the `wanted` columns.

        Set `describes_items` if the frame's rows are items rather than events. The item tables'
        `shadowed` columns are then filled too. `catalogue` supplies the item features that came
        from the log.
        """
        self._steps: list[tuple[str, SideTable, list[str]]] = []
        self.wanted = set(wanted)  # the join keys that these columns need are added below
        for number in reversed(range(len(tables))):
            if describes_items and number not in schema.item_sides:
                continue
            side = schema.sides[number]
            offered = side.columns if describes_items else side.joined
            names = [name for name in offered if name in self.wanted]
            if names:
                self._steps.insert(0, (side.key, tables[number], names))
                self.wanted.add(side.key)
        logged = [name for name in schema.item_columns if name in self.wanted]
        if catalogue is not None and logged:
            self._steps.insert(0, (str(schema.item), catalogue, logged))

    def __call__(self, frame: Frame) -> Frame:
        for key, table, offered in self._steps:
            names = [name for name in offered if not frame.column(name).is_all_text()]
            if key not in frame.columns or not names:
                continue
            keys = frame.value_keys(key)
            rows = np.where(keys == MISSING_KEY, -1, table.find(keys))
            for name in names:
                column = table.column(name, rows).take(frame.columns[key].index)
                if name in frame.columns:
                    column = frame.columns[name].or_else(column, frame.size)
                frame.set(name, column)
        return frame

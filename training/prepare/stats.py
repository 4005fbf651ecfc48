"""Running totals of a pass over the log. Their size follows the distinct ids, not the rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from embeddings.tables import Slot
from recommender.data.rows import EncodedRows
from recommender.store.side_tables import KEY_COLUMN
from training.read.chunk import BadRow


class KeyCounts:
    def __init__(self) -> None:
        self._parts = [(np.empty(0, np.int64), np.empty(0, np.int64))]

    def add(self, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        self._parts.append(
            np.unique(keys, return_counts=True) if counts is None else (keys, counts)
        )
        if sum(len(keys) for keys, _ in self._parts[1:]) > max(len(self._parts[0][0]), 1 << 18):
            self.totals()

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Rising keys, and their counts."""
        if len(self._parts) > 1:
            keys, counts = (np.concatenate(part) for part in zip(*self._parts, strict=True))
            self._parts.clear()
            order = np.argsort(keys, kind="stable")
            keys, counts = keys[order], counts[order]
            starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
            self._parts.append((keys[starts], np.add.reduceat(counts, starts)))
        return self._parts[0]


class DistinctRows:
    """One row per key. Where rows disagree the least value stands, whatever their order."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []

    def add(self, table: pa.Table | None) -> None:
        if table is not None:
            self._parts.append(table)
            if sum(map(len, self._parts[1:])) > max(len(self._parts[0]), 1 << 18):
                self.table()

    def table(self) -> pa.Table | None:
        if not self._parts:
            return None
        table = pa.concat_tables(self._parts, promote_options="default")
        names = [name for name in table.column_names if name != KEY_COLUMN]
        least = table.group_by(KEY_COLUMN, use_threads=False).aggregate([(n, "min") for n in names])
        columns = {name: least[f"{name}_min"] for name in names}
        self._parts = [pa.table(columns | {KEY_COLUMN: least[KEY_COLUMN]})]
        return self._parts[0]


class ModeByKey:
    """Each key's most frequent text. Among equals the least stands, whatever the rows' order."""

    def __init__(self) -> None:
        self.parts: list[pa.Table] = []

    def add(self, keys: np.ndarray, texts: pa.ChunkedArray) -> None:
        rows = pa.table({KEY_COLUMN: keys, "text": texts, "count": np.ones(len(keys), np.int64)})
        self.parts.append(rows.drop_null())
        if sum(map(len, self.parts[1:])) > max(len(self.parts[0]), 1 << 18):
            self._totals()

    def _totals(self) -> pa.Table:
        groups = pa.concat_tables(self.parts).group_by([KEY_COLUMN, "text"], use_threads=False)
        self.parts = [groups.aggregate([("count", "sum")]).rename_columns({"count_sum": "count"})]
        return self.parts[0]

    def table(self, name: str) -> pa.Table:
        ranked = self._totals().sort_by([("count", "descending"), ("text", "ascending")])
        best = ranked.take(np.unique(ranked[KEY_COLUMN].to_numpy(), return_index=True)[1])
        return pa.table({name: best["text"], KEY_COLUMN: best[KEY_COLUMN]})


@dataclass
class Moments:
    """Of each column of a matrix, NaN aside."""

    sums: np.ndarray | float = 0.0  # count, sum, sum of squares

    def add(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        values = values.astype(np.float64)
        terms = np.stack([~np.isnan(values), np.nan_to_num(values), np.nan_to_num(values) ** 2])
        self.sums = self.sums + (terms if weights is None else terms * weights[:, None]).sum(axis=1)

    def statistics(self) -> list[tuple[float, float]]:
        """Mean and deviation, rounded so that the order of the sums leaves no trace."""
        results = []
        for count, total, squares in np.atleast_2d(self.sums).T.reshape(-1, 3):
            mean = total / max(count, 1)
            deviation = max(squares / max(count, 1) - mean**2, 0) ** 0.5
            deviation = deviation if deviation > 1e-6 * abs(mean) else 1.0
            results.append((float(np.float32(mean)), float(np.float32(deviation))))
        return results


@dataclass
class DatasetStats:
    rows: Counter[str] = field(default_factory=Counter)
    bad: list[BadRow] = field(default_factory=list)
    keys: defaultdict[str, KeyCounts] = field(default_factory=lambda: defaultdict(KeyCounts))
    moments: defaultdict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))
    users: DistinctRows = field(default_factory=DistinctRows)
    items: DistinctRows = field(default_factory=DistinctRows)
    described: defaultdict[str, ModeByKey] = field(default_factory=lambda: defaultdict(ModeByKey))
    """By the log's column about the item."""

    def count(self, slots: list[Slot], rows: EncodedRows) -> None:
        """Note training rows' ids, numbers, labels and weights."""
        for slot in slots:
            self.keys[slot.table].add(rows.bags[slot.name].ids)
        self.moments["numbers"].add(rows["numbers"])
        for name in ("label", "weight"):
            if name in rows.arrays:
                self.moments[name].add(rows[name][:, None])

    def absorb(self, other: DatasetStats) -> None:
        self.rows.update(other.rows)
        self.bad += other.bad
        for table, counts in other.keys.items():
            self.keys[table].add(*counts.totals())
        for name, moments in other.moments.items():
            self.moments[name].sums = self.moments[name].sums + moments.sums
        for name, texts in other.described.items():
            self.described[name].parts += texts.parts
        self.users.add(other.users.table())
        self.items.add(other.items.table())

"""Running totals of a pass over the log. Their size follows the items, not the rows or the users.

Those by item collect parts, and merge them whenever the new parts outgrow the merged one. Each
value is so merged only a logarithmic number of times.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.tables import Slot
from embeddings.tensorfile import chunks
from recommender.data.rows import EncodedRows
from recommender.features.encoder import ColumnStatistics
from recommender.store.histories import HELD_OUT, SplitPart
from recommender.store.result import RowCounts
from recommender.store.side_tables import KEY_COLUMN
from training.prepare.checks import CheckTotals
from training.prepare.key_counts import KeyCounts
from training.prepare.user_ids import UserIds
from training.read.chunk import BadRow

_LEAST_MERGED = 1 << 18


def _is_time_to_merge(sizes: list[int]) -> bool:
    merged, *new = sizes
    return sum(new) > max(merged, _LEAST_MERGED)


class DistinctRows:
    """One row per key. Where rows disagree the least value stands, whatever their order."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been added, not even a table without rows."""
        return not self._parts

    def add(self, table: pa.Table) -> None:
        self._parts.append(table)
        if _is_time_to_merge([len(part) for part in self._parts]):
            self.table()

    def absorb(self, other: DistinctRows) -> None:
        if not other.is_empty:
            self.add(other.table())

    def table(self) -> pa.Table:
        table = pa.concat_tables(self._parts, promote_options="default")
        names = [name for name in table.column_names if name != KEY_COLUMN]
        groups = table.group_by(KEY_COLUMN, use_threads=False)
        least = groups.aggregate([(name, "min") for name in names])
        columns = {name: least[f"{name}_min"] for name in names}
        self._parts = [pa.table(columns | {KEY_COLUMN: least[KEY_COLUMN]})]
        return self._parts[0]


class ModeByKey:
    """Each key's most frequent text. Among equals the least stands, whatever the rows' order."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []

    def add(self, keys: np.ndarray, texts: pa.ChunkedArray) -> None:
        rows = pa.table({KEY_COLUMN: keys, "text": texts, "count": np.ones(len(keys), np.int64)})
        self._parts.append(rows.drop_null())
        if _is_time_to_merge([len(part) for part in self._parts]):
            self._totals()

    def absorb(self, other: ModeByKey) -> None:
        self._parts += other._parts

    def table(self, name: str) -> pa.Table:
        ranked = self._totals().sort_by([("count", "descending"), ("text", "ascending")])
        _, firsts = np.unique(ranked[KEY_COLUMN].to_numpy(), return_index=True)
        best = ranked.take(firsts)
        return pa.table({name: best["text"], KEY_COLUMN: best[KEY_COLUMN]})

    def _totals(self) -> pa.Table:
        groups = pa.concat_tables(self._parts).group_by([KEY_COLUMN, "text"], use_threads=False)
        self._parts = [groups.aggregate([("count", "sum")]).rename_columns({"count_sum": "count"})]
        return self._parts[0]


class Moments:
    """The count, the sum and the sum of squares of each column of a matrix, NaN aside."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 1))  # [3, columns], by broadcasting once a matrix is added

    def add(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        """`values` is [rows, columns], and `weights` is [rows]."""
        self._sums = self._sums + np.zeros(values.shape[1])
        for rows in chunks(*values.shape):  # a catalogue's vectors may be gigabytes
            known = np.nan_to_num(values[rows].astype(np.float64))
            terms = np.stack([~np.isnan(values[rows]), known, known**2])
            if weights is not None:
                terms *= weights[rows, None]
            self._sums += terms.sum(axis=1)

    def absorb(self, other: Moments) -> None:
        self._sums = self._sums + other._sums

    def statistics(self) -> list[ColumnStatistics]:
        """Rounded to float32, so that the order of the sums leaves no trace."""
        columns = []
        for count, total, squares in self._sums.T:
            mean = total / max(count, 1)
            deviation = max(squares / max(count, 1) - mean**2, 0) ** 0.5
            if deviation <= 1e-6 * abs(mean):  # a constant column
                deviation = 1.0
            columns.append(ColumnStatistics(float(np.float32(mean)), float(np.float32(deviation))))
        return columns


@dataclass
class ValueRange:
    """The least and the most of some numbers."""

    least: float = np.inf
    most: float = -np.inf

    def add(self, values: np.ndarray) -> None:
        self.least = float(values.min(initial=self.least))
        self.most = float(values.max(initial=self.most))

    def absorb(self, other: ValueRange) -> None:
        self.least = min(self.least, other.least)
        self.most = max(self.most, other.most)


@dataclass
class DatasetStats:
    """What preparation learns of the log. Keys and moments are of the training rows alone."""

    keys: KeyCounts
    users: UserIds
    rows: Counter[str] = field(default_factory=Counter)
    """By part: train, valid and test."""
    recorded_rows: int = 0
    """The events of the live log that were kept."""
    merged_rows: int = 0
    unlisted_items: int = 0
    bad: list[BadRow] = field(default_factory=list)
    checks: CheckTotals = field(default_factory=CheckTotals)
    numbers: Moments = field(default_factory=Moments)
    item_numbers: Moments = field(default_factory=Moments)
    """Only for interactions, whose `numbers` are those of the context."""
    labels: Moments = field(default_factory=Moments)
    label_ranges: defaultdict[int, ValueRange] = field(
        default_factory=lambda: defaultdict(ValueRange)
    )
    """By the target's number. One that no training row has keeps an empty range."""
    times: defaultdict[int, ValueRange] = field(default_factory=lambda: defaultdict(ValueRange))
    """By `SplitPart`, where the log has an order."""
    weights: Moments = field(default_factory=Moments)
    items: DistinctRows = field(default_factory=DistinctRows)
    item_values: defaultdict[str, ModeByKey] = field(default_factory=lambda: defaultdict(ModeByKey))
    """By the log's column about the item."""

    @staticmethod
    def spilling_into(folder: Path, name: str) -> DatasetStats:
        """`name` keeps this pass's files apart from those of the others."""
        return DatasetStats(KeyCounts(folder / "keys", name), UserIds(folder / "users", name))

    @property
    def filtered_rows(self) -> int:
        return self.checks.dropped.total()

    def count_rows(self, parts: np.ndarray) -> None:
        for name, part in {"train": SplitPart.TRAIN, **HELD_OUT}.items():
            self.rows[name] += int((parts == part).sum())

    def add_times(self, times: np.ndarray, parts: np.ndarray) -> None:
        for part in np.unique(parts).tolist():
            self.times[part].add(times[parts == part])

    def add_labels(self, labels: np.ndarray) -> None:
        self.labels.add(labels)
        for number, column in enumerate(labels.T):
            self.label_ranges[number].add(column[~np.isnan(column)])

    def count_features(self, slots: Sequence[Slot], training_rows: EncodedRows) -> None:
        for slot in slots:
            self.keys.add(slot.table, training_rows.bags[slot.name].ids)
        self.numbers.add(training_rows.numbers)

    def row_counts(self) -> RowCounts:
        return RowCounts(**self.rows, filtered=self.filtered_rows, bad=len(self.bad))

    def absorb(self, other: DatasetStats) -> None:
        """Adds in the totals of a pass over other files."""
        self.rows.update(other.rows)
        self.checks.absorb(other.checks)
        self.recorded_rows += other.recorded_rows
        self.bad += other.bad
        self.keys.absorb(other.keys)
        self.numbers.absorb(other.numbers)
        self.labels.absorb(other.labels)
        for number, label_range in other.label_ranges.items():
            self.label_ranges[number].absorb(label_range)
        for part, times in other.times.items():
            self.times[part].absorb(times)
        self.weights.absorb(other.weights)
        self.users.absorb(other.users)
        self.items.absorb(other.items)
        for name, values in other.item_values.items():
            self.item_values[name].absorb(values)

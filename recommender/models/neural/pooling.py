"""Turns encoded rows into a network's input, by lookups in the served tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embeddings.serve.lookup import QuantizedTables
from embeddings.tables import Slot
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature, slots_of
from recommender.features.encoding import NumberScaler
from recommender.models.protocols import GivenVector

_Flags = dict[str, np.ndarray]


@dataclass(slots=True)
class NetworkInput:
    """A network's input for a batch of rows."""

    pooled: Tensor
    """[rows, sum of the slots' dims]"""
    numbers: Tensor
    """[rows, 2 * number columns]: z-scores, then missing flags."""
    unknown: dict[str, np.ndarray]
    pruned: dict[str, np.ndarray] = field(default_factory=dict)
    """See `RowScores` for `unknown` and `pruned`."""


class FeaturePooler:
    """Looks up a set of features. A bag that several rows share is pooled once."""

    def __init__(
        self, tables: QuantizedTables, features: Sequence[Feature], extra: Sequence[Slot] = ()
    ) -> None:
        """Put the `extra` slots last. Those are slots without a feature, such as a history."""
        self._tables = tables
        self._scaler = NumberScaler(features)
        self._feature_of_slot = {
            slot.name: feature.name for feature in features for slot in feature.slots
        }
        self.slots = [*slots_of(features), *extra]

        self.spans: dict[str, slice] = {}
        """The columns of `pooled`, by feature or extra slot."""
        self.width = 0
        for slot in self.slots:
            name = self._feature_of_slot.get(slot.name, slot.name)
            start = self.spans[name].start if name in self.spans else self.width
            self.width += slot.dim
            self.spans[name] = slice(start, self.width)

        self._number_spans: dict[str, slice] = {}
        self._number_count = 0
        for feature in features:
            if feature.statistics:
                start = self._number_count
                self._number_count += len(feature.statistics)
                self._number_spans[feature.name] = slice(start, self._number_count)
        self.number_width = 2 * self._number_count

    def pooled_columns(self, name: str) -> list[int]:
        """Return the columns of a feature or an extra slot in `NetworkInput.pooled`."""
        span = self.spans.get(name, slice(0, 0))
        return list(range(span.start, span.stop))

    def number_columns(self, names: Sequence[str]) -> list[int]:
        """Return these features' columns in `NetworkInput.numbers`: z-scores, then flags."""
        spans = [self._number_spans[name] for name in names if name in self._number_spans]
        scores = [column for span in spans for column in range(span.start, span.stop)]
        return scores + [self._number_count + column for column in scores]

    def __call__(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> NetworkInput:
        unknown: dict[str, np.ndarray] = {}
        pruned: dict[str, np.ndarray] = {}
        pooled = self._pool(rows, unknown, pruned)
        for vector in given:
            if vector.feature in self.spans:
                values = torch.from_numpy(vector.vector).to(pooled.device)
                pooled[vector.rows, self.spans[vector.feature]] = values
                unknown[vector.feature][vector.rows] = False

        if self._number_spans:
            is_missing = np.isnan(rows.numbers)
            for name, span in self._number_spans.items():
                unknown[name] = is_missing[:, span.start]  # its columns are missing together
        numbers = torch.from_numpy(self._scaler(rows.numbers)).to(pooled.device)
        return NetworkInput(pooled, numbers, unknown, pruned)

    def _pool(self, rows: EncodedRows, unknown: _Flags, pruned: _Flags) -> Tensor:
        """Return the pooled vectors. Slots with the same number of bags share one kernel call."""
        if not self.slots or not rows.size:
            return torch.zeros(rows.size, self.width, device=self._tables.device)
        bag_a_row: list[Slot] = []
        one_bag: list[Slot] = []
        shared: list[list[Slot]] = []
        for slot in self.slots:
            if slot.name in rows.bag_of_row:
                shared.append([slot])
            elif len(rows.bags[slot.name]) == rows.size:
                bag_a_row.append(slot)
            else:
                one_bag.append(slot)
        if len(bag_a_row) == len(self.slots):
            return self._look_up(bag_a_row, rows, unknown, pruned)

        by_slot: dict[Slot, Tensor] = {}
        for slots in [bag_a_row, one_bag, *shared]:
            if slots:
                vectors = self._look_up(slots, rows, unknown, pruned).expand(rows.size, -1)
                columns = vectors.split([slot.dim for slot in slots], 1)
                by_slot.update(zip(slots, columns, strict=True))
        return torch.cat([by_slot[slot] for slot in self.slots], 1)

    def _look_up(
        self, slots: list[Slot], rows: EncodedRows, unknown: _Flags, pruned: _Flags
    ) -> Tensor:
        """Pool the slots in one kernel call, and flag the rows that have unknown or pruned ids."""
        bags = [rows.bags[slot.name] for slot in slots]
        pooled = self._tables.lookup(slots, bags)
        bag_of_row = rows.bag_of_row.get(slots[0].name)
        for slot, slot_bags, has_row in zip(slots, bags, pooled.has_row, strict=True):
            feature = self._feature_of_slot.get(slot.name)
            if feature is None:
                continue
            is_unknown = ~has_row
            was_pruned = self._tables.was_pruned(slot.table, slot_bags.ids, is_unknown)
            if was_pruned is not None:
                is_unknown &= ~was_pruned
                _flag_rows(pruned, feature, slot_bags.any(was_pruned), bag_of_row, rows.size)
            _flag_rows(unknown, feature, slot_bags.any(is_unknown), bag_of_row, rows.size)
        if bag_of_row is None:
            return pooled.vectors
        return pooled.vectors[torch.from_numpy(bag_of_row).to(self._tables.device)]


def _flag_rows(
    flags: _Flags, feature: str, by_bag: np.ndarray, bag_of_row: np.ndarray | None, size: int
) -> None:
    by_row = by_bag
    if bag_of_row is not None:
        by_row = by_bag[bag_of_row]
    elif len(by_bag) != size:
        by_row = np.repeat(by_bag, size)
    flags[feature] = flags[feature] | by_row if feature in flags else by_row

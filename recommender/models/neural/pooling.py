"""Encoded rows to a network's input, by way of the served tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embeddings.serve.lookup import QuantizedTables
from embeddings.tables import Slot
from recommender.data.rows import EncodedRows
from recommender.features.encoding import NumberScaler
from recommender.features.schema import Feature, numbers_of, slots_of
from recommender.inference.requests import GivenVector


@dataclass(slots=True)
class NetworkInput:
    pooled: Tensor  # [rows, sum of the slots' dims]
    numbers: Tensor  # [rows, 2 * number features]
    unknown: dict[str, np.ndarray]  # per feature, per row: whether it fell back


class FeaturePooler:
    """Looks up a set of features. A column that stands for every row is looked up once."""

    def __init__(self, features: list[Feature], extra: Sequence[Slot] = ()) -> None:
        self.features, self.slots = features, [*slots_of(features), *extra]
        self._scaler = NumberScaler(features)
        self._numbers = [feature.name for feature in numbers_of(features)]
        self._owners = {slot.name: f.name for f in features for slot in f.slots}
        self.spans: dict[str, slice] = {}  # each feature's columns of `pooled`
        self.width = 0
        for slot in self.slots:
            name = self._owners.get(slot.name, slot.name)
            start = self.spans[name].start if name in self.spans else self.width
            self.width += slot.dim
            self.spans[name] = slice(start, self.width)

    def __call__(
        self, tables: QuantizedTables, rows: EncodedRows, given: Sequence[GivenVector] = ()
    ) -> NetworkInput:
        unknown: dict[str, np.ndarray] = {}
        # Slots with as many bags go through the kernel together. Shared bags are pooled once.
        own: list[Slot] = []
        for_all: list[Slot] = []
        calls: list[list[Slot]] = []
        for slot in self.slots:
            if slot.name in rows.bag_numbers:
                calls.append([slot])
            elif len(rows.bags[slot.name]) == rows.size:
                own.append(slot)
            else:
                for_all.append(slot)
        if not self.slots or not rows.size:
            pooled = torch.zeros(rows.size, self.width, device=tables.device)
        elif len(own) == len(self.slots):
            pooled = self._lookup(tables, own, rows, unknown)
        else:
            parts: dict[Slot, Tensor] = {}
            for slots in filter(None, [own, for_all, *calls]):
                vectors = self._lookup(tables, slots, rows, unknown).expand(rows.size, -1)
                parts |= dict(zip(slots, vectors.split([s.dim for s in slots], 1), strict=True))
            pooled = torch.cat([parts[slot] for slot in self.slots], 1)
        for vector in given:
            if vector.feature in self.spans:
                values = torch.from_numpy(vector.vector).to(pooled.device)
                pooled[vector.rows, self.spans[vector.feature]] = values
                unknown[vector.feature][vector.rows] = False
        for place, name in enumerate(self._numbers):
            unknown[name] = np.isnan(rows["numbers"][:, place])
        numbers = torch.from_numpy(self._scaler(rows["numbers"])).to(pooled.device)
        return NetworkInput(pooled, numbers, unknown)

    def _lookup(
        self,
        tables: QuantizedTables,
        slots: list[Slot],
        rows: EncodedRows,
        unknown: dict[str, np.ndarray],
    ) -> Tensor:
        bags = [rows.bags[slot.name] for slot in slots]
        pooled = tables.lookup(slots, bags)
        numbers = rows.bag_numbers.get(slots[0].name)
        for slot, own, found in zip(slots, bags, pooled.found, strict=True):
            if name := self._owners.get(slot.name):
                missed = own.any(~found)
                missed = missed if numbers is None else missed[numbers]
                missed = missed if len(missed) == rows.size else np.repeat(missed, rows.size)
                unknown[name] = unknown[name] | missed if name in unknown else missed
        if numbers is None:
            return pooled.vectors
        return pooled.vectors[torch.from_numpy(numbers).to(tables.device)]

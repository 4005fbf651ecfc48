"""Typed batches of encoded rows: what goes into a model, and into the shards on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors
from recommender.data.frame import Column

_FEW_IDS = 2048


@dataclass(frozen=True, slots=True)
class SharedBags:
    """The bags of one slot, in which rows that have the same value may share one bag."""

    bags: Bags
    bag_of_row: np.ndarray | None = None
    """Each row's bag, [rows]. If None, there is one bag per row, or one bag for all rows."""

    @staticmethod
    def of_column(by_value: Bags, column: Column) -> SharedBags:
        """Build from one bag for each distinct value of `column`."""
        if column.index is not None and len(column) == 1:  # one row, or one value for every row
            return SharedBags(by_value.take(column.index))
        return SharedBags(by_value, column.index)

    def unshared_if_small(self) -> SharedBags:
        """Return one bag per row, unless that would add more than `_FEW_IDS` ids.

        Shared bags need a kernel call of their own, which costs more than copying a few ids.
        """
        if self.bag_of_row is None:
            return self
        copied_ids = int(self.bags.lengths[self.bag_of_row].sum())
        if copied_ids > len(self.bags.ids) + _FEW_IDS:
            return self
        return SharedBags(self.bags.take(self.bag_of_row))


@dataclass(frozen=True)
class EncodedRows:
    """The features of `size` rows: a bag of ids for each slot, and a matrix of numbers.

    A subclass adds arrays with one entry per row, which are sliced, concatenated and saved with the
    rest. In a file, an array is named after its field, so the field names of a saved subclass are a
    stored format.

    Rows that come straight from the encoder may share bags. Call `filled_out` before slicing,
    concatenating or saving them.
    """

    size: int
    bags: dict[str, Bags]
    """The bags by slot name. Ids are hashed keys, except in a job's shards: there, row numbers."""
    numbers: np.ndarray
    """float32 [size, number columns], NaN where a value is missing."""
    bag_of_row: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    """For each slot that stores its distinct bags once, the index of each row's bag, [size]."""

    def with_slot(self, name: str, shared: SharedBags) -> Self:
        shared = shared.unshared_if_small()
        bag_of_row = dict(self.bag_of_row)
        if shared.bag_of_row is not None:
            bag_of_row[name] = shared.bag_of_row
        return replace(self, bags=self.bags | {name: shared.bags}, bag_of_row=bag_of_row)

    def filled_out(self) -> Self:
        """Return the rows with a separate bag for every row."""
        filled = {}
        for name, bags in self.bags.items():
            if name in self.bag_of_row:
                filled[name] = bags.take(self.bag_of_row[name])
            elif len(bags) == self.size:
                filled[name] = bags
            else:
                filled[name] = bags.take(np.zeros(self.size, np.int64))
        return replace(self, bags=filled, bag_of_row={})

    def take(self, index: np.ndarray) -> Self:
        bags = {name: bags.take(index) for name, bags in self.bags.items()}
        arrays = {name: array.take(index, 0) for name, array in self.arrays().items()}
        return type(self)(len(index), bags, **arrays)

    def slice(self, start: int, stop: int) -> Self:
        bags = {name: bags.slice(start, stop) for name, bags in self.bags.items()}
        arrays = {name: array[start:stop] for name, array in self.arrays().items()}
        return type(self)(len(arrays["numbers"]), bags, **arrays)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        bags = {name: Bags.concat([part.bags[name] for part in parts]) for name in first.bags}
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in first.arrays()
        }
        return type(first)(sum(part.size for part in parts), bags, **arrays)

    def save(self, path: Path) -> None:
        notes = {"size": self.size, "bags": list(self.bags), "arrays": list(self.arrays())}
        save_tensors(path, self._tensors(), notes)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Memory-map a saved file. Arrays for which this class has no field are left out."""
        file = TensorFile(path)
        bags = {}
        for name in file.notes["bags"]:
            offsets = file.get(f"offsets/{name}")
            bags[name] = Bags(file[f"ids/{name}"], offsets, file.get(f"weights/{name}"))
        names = [name for name in cls.array_fields() if name in file.notes["arrays"]]
        arrays: dict[str, Any] = {name: file[f"array/{name}"] for name in names}
        return cls(file.notes["size"], bags, **arrays)

    @classmethod
    @cache
    def array_fields(cls) -> list[str]:
        names = [member.name for member in fields(cls)]
        return [name for name in names if name not in ("size", "bags", "bag_of_row")]

    def arrays(self) -> dict[str, Any]:
        """Return the per-row arrays by field name, without the optional ones that are None."""
        arrays = {name: getattr(self, name) for name in self.array_fields()}
        return {name: array for name, array in arrays.items() if array is not None}

    def _tensors(self) -> dict[str, np.ndarray]:
        tensors = {f"array/{name}": array for name, array in self.arrays().items()}
        for name, bags in self.bags.items():
            tensors[f"ids/{name}"] = bags.ids
            if bags.offsets is not None:
                tensors[f"offsets/{name}"] = bags.offsets
            if bags.weights is not None:
                tensors[f"weights/{name}"] = bags.weights
        return tensors


RowsType = TypeVar("RowsType", bound=EncodedRows)


@dataclass(frozen=True)
class LabelledRows(EncodedRows):
    """The examples of the binary and regression tasks."""

    label: np.ndarray
    """float32 [size, targets], NaN where one is missing."""
    weight: np.ndarray | None = None
    """float32 [size]. Only training rows have one, and only if the job names a `weight`."""
    user: np.ndarray | None = None
    item: np.ndarray | None = None
    time: np.ndarray | None = None
    """`user`, `item` (both id keys) and `time` are [size], for a model that reads histories."""
    position: np.ndarray | None = None
    """float32 [size, POSITION_RAMPS], centred. Only a job with `position` has it."""
    lists: np.ndarray | None = None
    """[size]: the key of each row's `list`. Only validation rows have it."""


def no_numbers(size: int) -> np.ndarray:
    """Return the `numbers` matrix, [size, 0], of rows without a number feature."""
    return np.empty((size, 0), np.float32)

"""Encoded rows: what goes into a model, and into the shards on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors

_FEW_IDS = 2048


@dataclass(frozen=True, slots=True)
class EncodedRows:
    """Bags by slot name, and arrays with one entry a row (`numbers`, `label`, `weight`, ...).

    Fresh from the encoder, rows may share bags: a slot has one bag that stands for every row, or
    an entry in `bag_numbers`. Call `filled_out` before such rows are cut, joined or saved.
    """

    size: int
    bags: dict[str, Bags] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    bag_numbers: dict[str, np.ndarray] = field(default_factory=dict)
    """For a slot that holds each distinct bag once: which of them each row has, [size]."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def adding(self, **arrays: np.ndarray) -> EncodedRows:
        return EncodedRows(self.size, self.bags, self.arrays | arrays)

    def without(self, *names: str) -> EncodedRows:
        return EncodedRows(
            self.size, self.bags, {k: v for k, v in self.arrays.items() if k not in names}
        )

    def with_bags(self, slot: str, bags: Bags, numbers: np.ndarray | None = None) -> EncodedRows:
        """With one more slot, in which row i has bag `numbers[i]`."""
        if numbers is not None and _is_cheap_to_copy(bags, numbers):
            bags, numbers = bags.take(numbers), None
        bag_numbers = self.bag_numbers if numbers is None else self.bag_numbers | {slot: numbers}
        return EncodedRows(self.size, self.bags | {slot: bags}, self.arrays, bag_numbers)

    def filled_out(self) -> EncodedRows:
        """With a bag of its own for every row."""
        first = np.zeros(self.size, np.int64)
        filled = {}
        for name, bags in self.bags.items():
            if name in self.bag_numbers:
                filled[name] = bags.take(self.bag_numbers[name])
            else:
                filled[name] = bags if len(bags) == self.size else bags.take(first)
        return EncodedRows(self.size, filled, self.arrays)

    def take(self, index: np.ndarray) -> EncodedRows:
        bags = {name: bags.take(index) for name, bags in self.bags.items()}
        return EncodedRows(len(index), bags, {name: a[index] for name, a in self.arrays.items()})

    def slice(self, start: int, stop: int) -> EncodedRows:
        bags = {name: bags.slice(start, stop) for name, bags in self.bags.items()}
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return EncodedRows(len(range(self.size)[start:stop]), bags, arrays)

    @staticmethod
    def concat(parts: Sequence[EncodedRows]) -> EncodedRows:
        bags = {name: Bags.concat([p.bags[name] for p in parts]) for name in parts[0].bags}
        arrays = {name: np.concatenate([p[name] for p in parts]) for name in parts[0].arrays}
        return EncodedRows(sum(part.size for part in parts), bags, arrays)

    def _tensors(self) -> dict[str, np.ndarray]:
        tensors = {f"array/{name}": array for name, array in self.arrays.items()}
        for name, bags in self.bags.items():
            parts = {"ids": bags.ids, "offsets": bags.offsets, "weights": bags.weights}
            tensors |= {f"{k}/{name}": part for k, part in parts.items() if part is not None}
        return tensors

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def save(self, path: Path) -> None:
        notes = {"size": self.size, "bags": list(self.bags), "arrays": list(self.arrays)}
        save_tensors(path, self._tensors(), notes)

    @staticmethod
    def load(path: Path) -> EncodedRows:
        """Mapped, not read."""
        file = TensorFile(path)
        bags = {
            name: Bags(
                file[f"ids/{name}"], file.get(f"offsets/{name}"), file.get(f"weights/{name}")
            )
            for name in file.notes["bags"]
        }
        arrays = {name: file[f"array/{name}"] for name in file.notes["arrays"]}
        return EncodedRows(file.notes["size"], bags, arrays)


def _is_cheap_to_copy(bags: Bags, numbers: np.ndarray) -> bool:
    """Shared bags take a kernel call of their own, which costs more than copying a few ids."""
    return int(bags.lengths[numbers].sum()) <= len(bags.ids) + _FEW_IDS

"""Encoded rows: what goes into a model, and into the shards on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.tensorfile import TensorFile, save_tensors


@dataclass(frozen=True, slots=True)
class Rows:
    """Bags by slot name, and arrays with one entry a row (`numbers`, `label`, `weight`, ...)."""

    size: int
    bags: dict[str, Bags] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def adding(self, **arrays: np.ndarray) -> Rows:
        return Rows(self.size, self.bags, self.arrays | arrays)

    def without(self, *names: str) -> Rows:
        return Rows(self.size, self.bags, {k: v for k, v in self.arrays.items() if k not in names})

    def filled_out(self) -> Rows:
        """With bags that stand for every row repeated for each."""
        first = np.zeros(self.size, np.int64)
        bags = {k: v if len(v) == self.size else v.take(first) for k, v in self.bags.items()}
        return Rows(self.size, bags, self.arrays)

    def take(self, index: np.ndarray) -> Rows:
        bags = {name: bags.take(index) for name, bags in self.bags.items()}
        return Rows(len(index), bags, {name: a[index] for name, a in self.arrays.items()})

    def slice(self, start: int, stop: int) -> Rows:
        bags = {name: bags.slice(start, stop) for name, bags in self.bags.items()}
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return Rows(len(range(self.size)[start:stop]), bags, arrays)

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        bags = {name: Bags.concat([p.bags[name] for p in parts]) for name in parts[0].bags}
        arrays = {name: np.concatenate([p[name] for p in parts]) for name in parts[0].arrays}
        return Rows(sum(part.size for part in parts), bags, arrays)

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
    def load(path: Path) -> Rows:
        """Mapped, not read."""
        file = TensorFile(path)
        bags = {
            name: Bags(
                file[f"ids/{name}"], file.get(f"offsets/{name}"), file.get(f"weights/{name}")
            )
            for name in file.notes["bags"]
        }
        arrays = {name: file[f"array/{name}"] for name in file.notes["arrays"]}
        return Rows(file.notes["size"], bags, arrays)

"""Dictionary coding for a stored column that has few distinct values, such as dates or types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_VALUES = 1 << 16


@dataclass(frozen=True, slots=True)
class CodedArray:
    """An array that is indexed like `values[codes]`, but decodes only the indexed elements."""

    codes: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values.take(self.codes[index])

    def __eq__(self, other: object) -> bool:
        raise TypeError("Index a coded array before comparing it: `[:]` decodes all of it.")


Column = np.ndarray | CodedArray


def values_name(name: str) -> str:
    return f"{name}/values"


def read_column(tensors: Mapping[str, np.ndarray], name: str) -> Column | None:
    if values_name(name) in tensors:
        return CodedArray(tensors[name], tensors[values_name(name)])
    return tensors.get(name)


class Dictionary:
    """Collects a column's distinct values, a block at a time. It stops once it has over 65,536."""

    def __init__(self, dtype: type[np.generic]) -> None:
        self.values = np.empty(0, dtype)

    def add(self, block: np.ndarray) -> None:
        if len(self.values) <= _MOST_VALUES:
            self.values = np.union1d(self.values, block.astype(self.values.dtype))

    def code_type(self, entries: int) -> type[np.generic] | None:
        """Return the dtype of the codes, or None if a column of this length should not be coded.

        That is the case if it has too many distinct values, or if coding would save no space.
        """
        dtype = np.uint8 if len(self.values) <= 1 << 8 else np.uint16
        saved = entries * (self.values.itemsize - np.dtype(dtype).itemsize)
        return dtype if len(self.values) <= _MOST_VALUES and saved > self.values.nbytes else None

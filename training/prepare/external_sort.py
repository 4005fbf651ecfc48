"""An external merge sort, for more rows than memory holds.

Writers leave sorted runs on disk. The keys are hashes, and so spread evenly over the 64-bit range:
the merge cuts that range into equal pieces, and sorts one piece of all runs at a time.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Generic, Self

import numpy as np

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.data.rows import EncodedRows, RowsType

RUN_BYTES = 16 << 20


class RunWriter:
    """Collects rows with int64 sort keys. Use it in a `with` block, which writes the last run."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._name = name
        self._rows: list[EncodedRows] = []
        self._keys: list[np.ndarray] = []
        self._bytes = 0
        self._runs = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write_run()

    def add(self, rows: EncodedRows, keys: np.ndarray) -> None:
        if rows.size:
            self._rows.append(rows)
            self._keys.append(keys)
            self._bytes += rows.bytes + keys.nbytes
        if self._bytes >= RUN_BYTES:
            self._write_run()

    def _write_run(self) -> None:
        if not self._rows:
            return
        rows = EncodedRows.concat(self._rows)
        keys = np.concatenate(self._keys)
        self._rows.clear()
        self._keys.clear()
        self._bytes = 0
        order = np.argsort(keys)
        path = self._folder / f"{self._name}-{self._runs:06}.safetensors"
        rows.take(order).save(path)
        save_tensors(_keys_path(path), {"keys": keys[order]})
        self._runs += 1


class SortedRuns(Generic[RowsType]):
    """The runs in one folder. Each is mapped only for a moment: they may outnumber open files."""

    def __init__(self, folder: Path, rows_type: type[RowsType]) -> None:
        self._paths = sorted(folder.glob("*.safetensors"))
        self._rows_type = rows_type

    @property
    def row_count(self) -> int:
        return sum(len(_load_keys(path)) for path in self._paths)

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size + _keys_path(path).stat().st_size for path in self._paths)

    def merged(self) -> Iterator[RowsType]:
        """All rows by rising key. Rows with equal keys come in one piece."""
        for rows in self.pieces(piece_count(self.bytes)):
            if rows is not None:
                yield rows

    def pieces(self, count: int) -> Iterator[RowsType | None]:
        """The rows in each of `count` equal ranges of keys. None for a range that has none."""
        bounds = np.array([(n << 64) // count - (1 << 63) for n in range(1, count)], np.int64)
        spans_by_run = []
        for path in self._paths:
            keys = _load_keys(path)
            spans_by_run.append(list(pairwise([0, *keys.searchsorted(bounds), len(keys)])))
        for piece in range(count):
            yield self._sort_piece([spans[piece] for spans in spans_by_run])

    def _sort_piece(self, spans: list[tuple[int, int]]) -> RowsType | None:
        parts = []
        keys = []
        for path, (start, stop) in zip(self._paths, spans, strict=True):
            if start < stop:
                # `take` copies, which lets go of the file.
                parts.append(self._rows_type.load(path).take(np.arange(start, stop)))
                keys.append(np.array(_load_keys(path)[start:stop]))
        if not parts:
            return None
        rows = self._rows_type.concat(parts)
        parts.clear()
        return rows.take(np.argsort(np.concatenate(keys), kind="stable"))


def piece_count(total_bytes: int) -> int:
    """So that a piece is about as large as a run."""
    return 1 + total_bytes // RUN_BYTES


def _keys_path(run: Path) -> Path:
    return run.with_suffix(".keys")


def _load_keys(run: Path) -> np.ndarray:
    return TensorFile(_keys_path(run))["keys"]

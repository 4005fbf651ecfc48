"""fp32 weights and optimizer state on disk, readable under any sharding.

A file holds pieces. A piece is every `stride`-th row of a table from row `first`, over a range
of columns. A checkpoint has a file per worker; a version has one file of whole tables.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embeddings.formats import WeightsPieceNote
from embeddings.tensorfile import TensorFile, chunks

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TablePiece:
    table: str
    first: int
    stride: int
    rows: int
    column: int
    columns: int

    @staticmethod
    def from_note(note: WeightsPieceNote) -> TablePiece:
        return TablePiece(
            note["table"],
            note["first"],
            note["stride"],
            note["rows"],
            note["column"],
            note["columns"],
        )

    def note(self) -> WeightsPieceNote:
        return {
            "table": self.table,
            "first": self.first,
            "stride": self.stride,
            "rows": self.rows,
            "column": self.column,
            "columns": self.columns,
        }

    def tensor_name(self, part: int) -> str:
        """Part 0 is the weights; the optimizer's state tensors follow."""
        return f"{part}/{self.first}/{self.column}/{self.table}"

    def row_numbers(self, part: slice) -> np.ndarray:
        return self.first + self.stride * np.arange(part.start, part.stop)


@dataclass(frozen=True)
class LocalShard:
    """A piece as it lies in this worker's kernel. Writing to `parts` changes the table."""

    piece: TablePiece
    parts: list[torch.Tensor]  # [rows, columns], or [rows] for state kept per row
    replica: bool = False


def save_shards(path: Path, shards: Sequence[LocalShard]) -> None:
    tensors = {
        shard.piece.tensor_name(number): part
        for shard in shards
        for number, part in enumerate(shard.parts)
    }
    shapes = {name: (np.float32, tuple(tensor.shape)) for name, tensor in tensors.items()}
    file = TensorFile.create(path, shapes, notes=[shard.piece.note() for shard in shards])
    for name, tensor in tensors.items():
        for part in chunks(len(tensor), tensor.shape[-1] if tensor.ndim == 2 else 1):
            file[name][part] = tensor[part].cpu().numpy()
    file.flush()


class IncompleteWeightsError(ValueError):
    """The files do not hold every value of the tables."""


class StoredWeights:
    """Tables as pieces in files, known to cover each table exactly once."""

    def __init__(self, paths: Iterable[Path], shapes: Mapping[str, tuple[int, int]]) -> None:
        """`shapes` gives the rows and columns that each table must have."""
        self._shapes = shapes
        self._pieces: dict[str, list[tuple[TablePiece, TensorFile]]] = {
            table: [] for table in shapes
        }
        for path in sorted(paths):
            try:
                file = TensorFile(path)
                for note in file.notes:
                    self._pieces[note["table"]].append((TablePiece.from_note(note), file))
            except (ValueError, KeyError, TypeError):
                raise IncompleteWeightsError(f"{path.name} is cut short or overwritten") from None
        for table, (rows, columns) in shapes.items():
            if not _cover([piece for piece, _ in self._pieces[table]], rows, columns):
                raise IncompleteWeightsError(f"a part of the table {table!r} is missing")

    def read(self, wanted: TablePiece, part: int, rows: np.ndarray) -> np.ndarray:
        """These rows of a part of the table, over the columns of `wanted`."""
        out: np.ndarray | None = None
        for piece, file in self._pieces[wanted.table]:
            stored = file[piece.tensor_name(part)]
            if out is None:
                out = np.zeros((len(rows), wanted.columns)[: stored.ndim], np.float32)
            start = max(piece.column, wanted.column)
            stop = min(piece.column + piece.columns, wanted.column + wanted.columns)
            if start >= stop:
                continue
            here = rows % piece.stride == piece.first
            values = stored[rows[here] // piece.stride]
            if stored.ndim == 1:
                # A row's accumulator is a mean over its columns, so column shards average to it.
                out[here] += values * ((stop - start) / wanted.columns)
            else:
                columns = slice(start - wanted.column, stop - wanted.column)
                out[here, columns] = values[:, start - piece.column : stop - piece.column]
        assert out is not None
        return out

    def gather(self, path: Path, states: Sequence[bool]) -> None:
        """Write whole tables to one file, which is the same whatever sharding trained them."""
        pieces = [
            TablePiece(table, 0, 1, rows, 0, dim) for table, (rows, dim) in self._shapes.items()
        ]
        shapes = {
            piece.tensor_name(number): (np.float32, (piece.rows, piece.columns)[: 2 - per_row])
            for piece in pieces
            for number, per_row in enumerate([False, *states])
        }
        file = TensorFile.create(path, shapes, notes=[piece.note() for piece in pieces])
        for piece in pieces:
            for number in range(1 + len(states)):
                for part in chunks(piece.rows, piece.columns):
                    values = self.read(piece, number, piece.row_numbers(part))
                    file[piece.tensor_name(number)][part] = values


def _cover(pieces: Sequence[TablePiece], rows: int, columns: int) -> bool:
    """Whether the pieces tile a table. No two start at the same row and column."""
    distinct = {(piece.first, piece.column) for piece in pieces}
    values = sum(piece.rows * piece.columns for piece in pieces)
    return len(distinct) == len(pieces) and values == rows * columns

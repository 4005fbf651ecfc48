"""fp32 weights and optimizer state on disk, readable under any sharding.

A file holds pieces. A piece is every `stride`-th row of a table from row `first`, over a range
of columns. A checkpoint has a file per worker; a version has one file of whole tables.

A piece is stored as several tensors, its parts: the weights, then the optimizer's state tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embeddings.formats import WeightsPieceNote
from embeddings.tables import state_shape
from embeddings.tensorfile import TensorFile, chunks

if TYPE_CHECKING:
    import torch

WEIGHTS_PART = 0


@dataclass(frozen=True)
class TablePiece:
    """A part of a table: rows `first + i * stride` for i < `rows`, in a range of columns.

    The range starts at `column` and is `columns` wide.
    """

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
        """Return a part's name in the file. Part 0 is the weights; optimizer states follow."""
        return f"{part}/{self.first}/{self.column}/{self.table}"

    def row_numbers(self, chunk: slice) -> np.ndarray:
        """Return the table's row numbers for a slice of this piece's rows."""
        return self.first + self.stride * np.arange(chunk.start, chunk.stop)


@dataclass(frozen=True)
class LocalShard:
    """A piece of a table in this worker's kernel. Writing to `parts` changes the table."""

    piece: TablePiece
    parts: list[torch.Tensor]  # [rows, columns], or [rows] for state kept per row
    replica: bool = False  # True for a data-parallel table, which every worker holds

    @property
    def weights(self) -> torch.Tensor:
        return self.parts[WEIGHTS_PART]


def save_shards(path: Path, shards: Sequence[LocalShard]) -> None:
    tensors = {
        shard.piece.tensor_name(part): tensor
        for shard in shards
        for part, tensor in enumerate(shard.parts)
    }
    shapes = {name: (np.float32, tuple(tensor.shape)) for name, tensor in tensors.items()}
    file = TensorFile.create(path, shapes, notes=[shard.piece.note() for shard in shards])
    for name, tensor in tensors.items():
        width = tensor.shape[-1] if tensor.ndim == 2 else 1
        for chunk in chunks(len(tensor), width):
            file[name][chunk] = tensor[chunk].cpu().numpy()
    file.flush()


class IncompleteWeightsError(ValueError):
    """The files do not hold every value of the tables."""


class StoredWeights:
    """Tables as pieces in files, known to cover each table exactly once."""

    def __init__(self, paths: Iterable[Path], shapes: Mapping[str, tuple[int, int]]) -> None:
        """Open the files, and check that they cover `shapes`: each table's rows and columns."""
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
            if not _tiles_table([piece for piece, _ in self._pieces[table]], rows, columns):
                raise IncompleteWeightsError(f"a part of the table {table!r} is missing")

    def read(self, wanted: TablePiece, part: int, rows: np.ndarray) -> np.ndarray:
        """Read these rows of the weights or of an optimizer state, over the columns of `wanted`.

        The result is fp32 [rows, wanted.columns], or [rows] for state that is kept per row.
        """
        values: np.ndarray | None = None
        for piece, file in self._pieces[wanted.table]:
            stored = file[piece.tensor_name(part)]
            per_row = stored.ndim == 1
            if values is None:
                values = np.zeros(state_shape(len(rows), wanted.columns, per_row), np.float32)
            start = max(piece.column, wanted.column)
            stop = min(piece.column + piece.columns, wanted.column + wanted.columns)
            if start >= stop:
                continue
            in_piece = rows % piece.stride == piece.first
            piece_values = stored[rows[in_piece] // piece.stride]
            if per_row:
                # A row's accumulator is a mean over its columns, so column shards average to it.
                values[in_piece] += piece_values * ((stop - start) / wanted.columns)
            else:
                source_columns = slice(start - piece.column, stop - piece.column)
                target_columns = slice(start - wanted.column, stop - wanted.column)
                values[in_piece, target_columns] = piece_values[:, source_columns]
        assert values is not None
        return values

    def gather(self, path: Path, states: Sequence[bool]) -> None:
        """Write whole tables to one file, which is the same whatever sharding trained them.

        `states` is the optimizer's entry in `STATES`.
        """
        pieces = [
            TablePiece(table, first=0, stride=1, rows=rows, column=0, columns=dim)
            for table, (rows, dim) in self._shapes.items()
        ]
        part_is_per_row = [False, *states]  # the weights come first
        shapes = {
            piece.tensor_name(part): (np.float32, state_shape(piece.rows, piece.columns, per_row))
            for piece in pieces
            for part, per_row in enumerate(part_is_per_row)
        }
        file = TensorFile.create(path, shapes, notes=[piece.note() for piece in pieces])
        for piece in pieces:
            for part in range(len(part_is_per_row)):
                for chunk in chunks(piece.rows, piece.columns):
                    values = self.read(piece, part, piece.row_numbers(chunk))
                    file[piece.tensor_name(part)][chunk] = values


def _tiles_table(pieces: Sequence[TablePiece], rows: int, columns: int) -> bool:
    """Return whether the pieces' sizes add up to the table's, and no two have the same start."""
    corners = {(piece.first, piece.column) for piece in pieces}
    values = sum(piece.rows * piece.columns for piece in pieces)
    return len(corners) == len(pieces) and values == rows * columns

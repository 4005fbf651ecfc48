"""How a table is stored for serving, and the bytes that it then takes."""

from __future__ import annotations

from dataclasses import dataclass

from embeddings.compress import hashmap, perfect_hash
from embeddings.compress.perfect_hash import SHARED_ROWS, MapShape
from embeddings.compress.quantize import row_bytes
from embeddings.formats import PackedTableNote, RemapKind

WHOLE_ROW_BITS = 8


def rare_table(name: str) -> str:
    """No table of a user's has a zero byte in its name."""
    return f"{name}\x00rare"


@dataclass(frozen=True)
class Narrowing:
    """Past its first `whole_rows`, a table's kept rows have only so many `columns`.

    A file then holds two tables for it. The first has the fallback row and the whole rows. The
    second has what a rare id adds to the fallback row, and zeros for any other id. A lookup reads
    both, and adds them. See `ColumnBasis`.
    """

    whole_rows: int
    columns: int
    shared: bool = False
    """Whether the rare ids share 255 rows, through a perfect hash."""


@dataclass(frozen=True)
class TablePacking:
    """A table's bit width, and its kept rows, which include the fallback row."""

    name: str
    dim: int
    bits: int
    """With a `narrowing`, those of the narrow rows."""
    rows: int
    remap: RemapKind = "hashmap"
    """The same for all tables of a file."""
    narrowing: Narrowing | None = None
    shared_by: int | None = None
    """In the second part of a table with shared rows: how many ids its map has."""

    @staticmethod
    def from_note(note: PackedTableNote) -> TablePacking:
        remap = note.get("remap", "hashmap")
        shape = (note["name"], note["dim"], note["bits"], note["rows"])
        return TablePacking(*shape, remap, shared_by=note.get("shared_by"))

    def note(self) -> PackedTableNote:
        """Of one of the `parts`."""
        return {
            "name": self.name,
            "dim": self.dim,
            "bits": self.bits,
            "rows": self.rows,
            "remap": self.remap,
            "shared_by": self.shared_by,
        }

    @property
    def parts(self) -> list[TablePacking]:
        """The one or two tables in the file."""
        if self.narrowing is None:
            return [self]
        whole_rows = self.narrowing.whole_rows
        whole = TablePacking(self.name, self.dim, WHOLE_ROW_BITS, whole_rows, self.remap)
        shape = (rare_table(self.name), self.narrowing.columns, self.bits)
        if self.narrowing.shared:
            # The map has the whole rows' ids too, at row 0, so that none is taken for a rare one.
            return [whole, TablePacking(*shape, SHARED_ROWS, self.remap, shared_by=self.rows - 1)]
        return [whole, TablePacking(*shape, 1 + self.rows - whole_rows, self.remap)]

    @property
    def bytes(self) -> int:
        """Of the rows and any decoder, without the id maps."""
        decoder = 4 * self.narrowing.columns * self.dim if self.narrowing else 0
        return decoder + sum(part.rows * row_bytes(part.dim, part.bits) for part in self.parts)

    @property
    def slots(self) -> int:
        """The capacity of one part's hash map."""
        return hashmap.capacity(self.rows - 1)

    @property
    def map_shape(self) -> MapShape:
        """That of one part's perfect hash."""
        return MapShape(self.rows - 1) if self.shared_by is None else MapShape(self.shared_by, True)

    @property
    def remap_bytes(self) -> int:
        if self.remap == "perfect":
            return sum(perfect_hash.size(part.map_shape) for part in self.parts)
        return sum(hashmap.size(part.rows - 1) for part in self.parts)

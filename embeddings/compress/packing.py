"""The layout of a table for serving, and its size in bytes."""

from __future__ import annotations

from dataclasses import dataclass

from embeddings.compress import hashmap, perfect_hash
from embeddings.compress.perfect_hash import SHARED_ROWS, MapShape
from embeddings.compress.quantize import row_bytes
from embeddings.formats import PackedTableNote, RemapKind

WHOLE_ROW_BITS = 8


def rare_table(name: str) -> str:
    """Return the name of a table's rare-id part. No user's table name has a zero byte in it."""
    return f"{name}\x00rare"


@dataclass(frozen=True)
class Narrowing:
    """A layout in which the kept rows after the first `whole_rows` have only `columns` columns.

    The file then holds two tables in place of one. The first has the fallback row and the
    full-width rows. The second has each rare id's difference from the fallback row, and gives zeros
    for any other id. A lookup reads both and adds them. See `ColumnBasis`.
    """

    whole_rows: int
    columns: int
    shared: bool = False
    """Whether the rare ids share 255 rows, through a perfect hash."""


@dataclass(frozen=True)
class TablePacking:
    """How a table is stored: its bit width and its row count, which includes the fallback row."""

    name: str
    dim: int
    bits: int
    """The bit width. With a `narrowing` it applies to the narrow rows, and the others have 8."""
    rows: int
    remap: RemapKind = "hashmap"
    """The kind of id map. It is the same for all tables of a file."""
    narrowing: Narrowing | None = None
    shared_by: int | None = None
    """The number of ids in the map. Set only for the rare-id part of a table with shared rows."""

    @staticmethod
    def from_note(note: PackedTableNote) -> TablePacking:
        remap = note.get("remap", "hashmap")
        shape = (note["name"], note["dim"], note["bits"], note["rows"])
        return TablePacking(*shape, remap, shared_by=note.get("shared_by"))

    def note(self) -> PackedTableNote:
        """Return the file header's note for this table, which must be one of `parts`."""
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
        """The one or two tables that represent this table in the file."""
        if self.narrowing is None:
            return [self]
        whole_rows = self.narrowing.whole_rows
        whole = TablePacking(self.name, self.dim, WHOLE_ROW_BITS, whole_rows, self.remap)
        shape = (rare_table(self.name), self.narrowing.columns, self.bits)
        if self.narrowing.shared:
            # The map also sends the ids of full-width rows to row 0, so that none of them is
            # mistaken for a rare id.
            return [whole, TablePacking(*shape, SHARED_ROWS, self.remap, shared_by=self.rows - 1)]
        return [whole, TablePacking(*shape, 1 + self.rows - whole_rows, self.remap)]

    @property
    def bytes(self) -> int:
        """The size of the rows and of any decoder, without the id maps."""
        decoder = 4 * self.narrowing.columns * self.dim if self.narrowing else 0
        return decoder + sum(part.rows * row_bytes(part.dim, part.bits) for part in self.parts)

    @property
    def slots(self) -> int:
        """The capacity of one part's hash map."""
        return hashmap.capacity(self.rows - 1)

    @property
    def map_shape(self) -> MapShape:
        """The shape of one part's perfect hash."""
        return MapShape(self.rows - 1) if self.shared_by is None else MapShape(self.shared_by, True)

    @property
    def remap_bytes(self) -> int:
        if self.remap == "perfect":
            return sum(perfect_hash.size(part.map_shape) for part in self.parts)
        return sum(hashmap.size(part.rows - 1) for part in self.parts)

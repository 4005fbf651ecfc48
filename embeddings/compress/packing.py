"""How a table is stored for serving, and the bytes that it then takes."""

from __future__ import annotations

from dataclasses import dataclass

from embeddings.compress import hashmap, perfect_hash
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

    @staticmethod
    def from_note(note: PackedTableNote) -> TablePacking:
        remap = note.get("remap", "hashmap")
        return TablePacking(note["name"], note["dim"], note["bits"], note["rows"], remap)

    def note(self) -> PackedTableNote:
        """Of one of the `parts`."""
        return {
            "name": self.name,
            "dim": self.dim,
            "bits": self.bits,
            "rows": self.rows,
            "remap": self.remap,
        }

    @property
    def parts(self) -> list[TablePacking]:
        """The one or two tables in the file."""
        if self.narrowing is None:
            return [self]
        whole_rows = self.narrowing.whole_rows
        rare_rows = 1 + self.rows - whole_rows
        columns = self.narrowing.columns
        return [
            TablePacking(self.name, self.dim, WHOLE_ROW_BITS, whole_rows, self.remap),
            TablePacking(rare_table(self.name), columns, self.bits, rare_rows, self.remap),
        ]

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
    def remap_bytes(self) -> int:
        size = perfect_hash.size if self.remap == "perfect" else hashmap.size
        return sum(size(part.rows - 1) for part in self.parts)

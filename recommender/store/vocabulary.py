"""The ids that have table rows. Row 0 is the fallback, and the rest are by descending count."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, KeyIndex, is_among
from embeddings.tables import Slot
from embeddings.tensorfile import TensorFile

_ALL = slice(None)


class Vocabulary:
    """Reads a vocabulary file. `training/stages/vocabulary.py` writes it."""

    def __init__(self, path: Path, withheld: Mapping[str, np.ndarray] | None = None) -> None:
        """Open the file. `withheld` has sorted keys per table, which will read as `MISSING_KEY`."""
        self._path = path
        self._file = TensorFile(path)
        self._withheld = withheld or {}

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the path rather than the data, so that each task memory-maps the file itself."""
        return Vocabulary, (self._path, self._withheld)

    def keys(self, table: str, rows: slice = _ALL) -> np.ndarray:
        """Return int64 [rows]: the key of each table row."""
        keys = self._file[f"keys/{table}"][rows]
        if table not in self._withheld:
            return keys
        return np.where(is_among(keys, self._withheld[table]), MISSING_KEY, keys)

    def counts(self, table: str) -> np.ndarray:
        """Return int64 [rows]: each id's count. Row 0 has the fallback's expected lookups."""
        return self._file[f"counts/{table}"]

    def rows_in(self, other: "Vocabulary", table: str) -> np.ndarray:
        """Return, for each row, the row with the same key in the other's table, or -1."""
        rows = KeyIndex(other.keys(table)).find(self.keys(table))
        rows[0] = 0  # the row of a forgotten user has the fallback's key too
        return rows

    def with_keys(self, bags: Mapping[str, Bags], slots: Sequence[Slot]) -> dict[str, Bags]:
        """Convert bags of table rows, by slot name, to bags of keys."""
        tables = {slot.name: slot.table for slot in slots}
        return {
            name: each.with_ids(self.keys(tables[name])[each.ids]) for name, each in bags.items()
        }

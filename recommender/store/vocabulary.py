"""The ids that have table rows. Row 0 is the fallback, and the others go by falling count."""

from pathlib import Path

import numpy as np

from embeddings.tensorfile import TensorFile


class Vocabulary:
    """Reads a vocabulary file. `training/prepare/vocabulary.py` writes it."""

    def __init__(self, path: Path) -> None:
        self._file = TensorFile(path)

    def keys(self, table: str) -> np.ndarray:
        """int64 [rows]"""
        return self._file[f"keys/{table}"]

    def counts(self, table: str) -> np.ndarray:
        """int64 [rows]. The fallback's is how often it should expect to be read."""
        return self._file[f"counts/{table}"]

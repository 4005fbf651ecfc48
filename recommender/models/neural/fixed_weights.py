"""Weights that are solved for during preparation, and that gradient descent then leaves alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.store.vocabulary import Vocabulary

_COLUMNS = "columns/"
_BUFFERS = "buffers/"


class FixedWeights:
    """The file of fixed weights. It may also hold tensors that only the family reads."""

    def __init__(self, path: Path) -> None:
        self.file = TensorFile(path)
        self.table_columns = self._under(_COLUMNS)
        """The trailing columns of each table: [rows, `NeuralFamily.fixed_columns`]."""
        self.buffers = self._under(_BUFFERS)
        """The network's fixed buffers, by their names in the network."""

    @staticmethod
    def save(
        path: Path,
        table_columns: Mapping[str, np.ndarray],
        buffers: Mapping[str, np.ndarray],
        others: Mapping[str, np.ndarray],
    ) -> None:
        tensors = {_COLUMNS + name: values for name, values in table_columns.items()}
        tensors |= {_BUFFERS + name: values for name, values in buffers.items()}
        save_tensors(path, tensors | dict(others))

    def _under(self, prefix: str) -> dict[str, np.ndarray]:
        names = [name for name in self.file if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.file[name] for name in names}


@dataclass(frozen=True)
class FixedInputs:
    """The inputs from which a family solves for its fixed weights."""

    training_shards: list[Path]
    validation_shards: list[Path]
    vocabulary: Vocabulary
    weight_mean: float
    parent: FixedWeights | None
    parent_vocabulary: Vocabulary | None
    """`parent` and `parent_vocabulary` are set only in a warm start."""
    validated: FixedWeights | None
    """In a refit, the fixed weights of the first fit, whose tuned settings are reused."""

    def parent_rows(self, table: str) -> np.ndarray:
        """Return each table row's index in the parent's table, or -1."""
        assert self.parent_vocabulary is not None
        return self.vocabulary.rows_in(self.parent_vocabulary, table)

"""The typed batches that preparation writes for every neural retrieval family."""

from dataclasses import dataclass

import numpy as np

from recommender.data.rows import EncodedRows


@dataclass(frozen=True)
class ItemRows(EncodedRows):
    """The item features of the whole catalogue: row i is the item at position i."""

    count: np.ndarray
    """[items]: how often each is trained on."""
    part: np.ndarray
    """[items]: the earliest `SplitPart` that names each."""


@dataclass(frozen=True)
class ValidationUsers(EncodedRows):
    """The context features of the users who have validation items, a row each."""

    user: np.ndarray
    """[users]: keys."""

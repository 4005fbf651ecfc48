"""The typed batches that preparation writes for every neural retrieval family."""

from dataclasses import dataclass

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.log.histories import HistoryBlock, SplitPart, starts_run


@dataclass(frozen=True)
class ItemRows(EncodedRows):
    """The item features of the whole catalogue: row i is the item at position i."""

    count: np.ndarray
    """[items]: how often each has been trained on, or 0 for one that is to be no negative."""
    part: np.ndarray
    """[items]: the earliest `SplitPart` that names each."""


@dataclass(frozen=True)
class ValidationUsers(EncodedRows):
    """The context features of the users who have validation items, a row each."""

    user: np.ndarray
    """[users]: keys."""

    @staticmethod
    def of(block: HistoryBlock) -> "ValidationUsers":
        """A user is validated in the context of their first validation entry."""
        starts_part = starts_run(block.users) | starts_run(block.parts)
        is_first = starts_part & (block.parts == SplitPart.VALID)
        rows = block.context(np.flatnonzero(is_first))
        return ValidationUsers(rows.size, rows.bags, rows.numbers, user=block.users[is_first])

"""The typed batches that preparation writes for every neural retrieval family."""

from dataclasses import dataclass

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.log.histories import HistoryBlock, SplitPart, starts_run


@dataclass(frozen=True)
class ItemRows(EncodedRows):
    """The item features of the whole catalogue: row i is the item at position i."""

    count: np.ndarray
    """[items]: each item's training count, or 0 if it must not be drawn as a negative."""
    part: np.ndarray
    """[items]: the earliest `SplitPart` in which each item occurs."""


@dataclass(frozen=True)
class ValidationUsers(EncodedRows):
    """The context features of the users who have validation items, one row per user."""

    user: np.ndarray
    """[users]: keys."""

    @staticmethod
    def of(block: HistoryBlock) -> "ValidationUsers":
        """Return the block's validation users, in the context of their first validation event."""
        starts_part = starts_run(block.users) | starts_run(block.parts)
        is_first = starts_part & (block.parts == SplitPart.VALID)
        rows = block.context(np.flatnonzero(is_first))
        return ValidationUsers(rows.size, rows.bags, rows.numbers, user=block.users[is_first])

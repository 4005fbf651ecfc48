"""The forgotten (erased) users, whom serving and jobs must leave out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embeddings.keys import is_among
from recommender.log.live_events import SERIALS_A_SECOND
from recommender.store.live_log import LiveRecord
from recommender.store.side_tables import KEY_COLUMN


@dataclass(frozen=True)
class ForgottenUsers:
    """Erased users' keys and erasure serials, both int64 [users]. It is pickled for Ray tasks."""

    keys: np.ndarray
    """Sorted."""
    serials: np.ndarray

    @staticmethod
    def of(records: Iterable[LiveRecord]) -> ForgottenUsers:
        return ForgottenUsers.latest(
            (record.key, record.forgotten) for record in records if record.forgotten
        )

    @staticmethod
    def latest(erasures: Iterable[tuple[int, int]]) -> ForgottenUsers:
        """Build from (key, serial) pairs, keeping each user's latest erasure."""
        pairs = list(dict(sorted(erasures)).items())
        return ForgottenUsers(*np.array(pairs, np.int64).reshape(-1, 2).T)

    def since(self, serial: int) -> ForgottenUsers:
        """Return the users erased after `serial`, whom a version that read up to it may hold."""
        is_later = self.serials > serial
        return ForgottenUsers(self.keys[is_later], self.serials[is_later])

    def had_rows(self, users: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Return bool [rows]: whether each is an erased user's, and not dated after the erasure."""
        is_theirs = is_among(users, self.keys)
        if times is not None and is_theirs.any():
            serials = self.serials.take(self.keys.searchsorted(users), mode="clip")
            is_theirs &= ~(times * SERIALS_A_SECOND > serials)
        return is_theirs

    def removed_from(self, table: pa.Table) -> pa.Table:
        """Return a table that has one row per user, without the rows of the erased users."""
        return table.filter(~is_among(table[KEY_COLUMN].to_numpy(), self.keys))


NOBODY = ForgottenUsers.of([])

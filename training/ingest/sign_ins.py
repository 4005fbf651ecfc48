"""Decides which account a visitor's anonymous rows belong to.

    one account in the files     all of the visitor's rows
    one, only in the live log    the rows up to its last sign-in, as in serving
    several accounts             the rows before the first sign-in go to that account

Any other row stays the visitor's own, so a shared device never joins two accounts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import keys_of
from recommender.log.histories import starts_run
from recommender.log.visitors import SignIn
from recommender.store import layout
from recommender.store.forgotten import ForgottenUsers
from training.parent import ParentVersion

# A row for each visitor and account. `erased` is true for sign-ins from before the account's
# erasure, which in the live log have lost their `user`.
PAIRS = pa.schema(
    {
        "visitor": pa.int64(),
        "user": pa.string(),
        "erased": pa.bool_(),
        "first": pa.float64(),
        "last": pa.float64(),
    }
)


def distinct_pairs(tables: Iterable[pa.Table]) -> pa.Table:
    groups = pa.concat_tables([PAIRS.empty_table(), *tables]).group_by(
        PAIRS.names[:3], use_threads=False
    )
    return groups.aggregate([("first", "min"), ("last", "max")]).rename_columns(PAIRS.names)


def live_pairs(sign_ins: Sequence[SignIn], has_clock: bool) -> pa.Table:
    rows = [
        (
            each.visitor,
            each.user_id,
            not each.user_id,
            each.time,
            each.time if has_clock else np.inf,
        )
        for each in sign_ins
    ]
    return pa.Table.from_pylist([dict(zip(PAIRS.names, row, strict=True)) for row in rows], PAIRS)


@dataclass(frozen=True)
class VisitorAccounts:
    """The arrays are [visitors who have signed in]. It travels to tasks."""

    visitors: np.ndarray
    """Their sorted keys."""
    ids: pa.Array
    keys: np.ndarray
    """Of the accounts."""
    until: np.ndarray
    """The time of the last row that the account takes."""

    @staticmethod
    def of(pairs: pa.Table) -> "VisitorAccounts":
        pairs = pairs.sort_by([(name, "ascending") for name in ("visitor", "first", "user")])
        visitors = np.asarray(pairs["visitor"])
        firsts = np.flatnonzero(starts_run(visitors))
        is_shared = np.diff(firsts, append=len(visitors)) > 1
        is_kept = ~np.asarray(pairs["erased"], bool)[firsts]
        firsts, is_shared = firsts[is_kept], is_shared[is_kept]
        pairs = pairs.take(firsts)
        ids = pairs["user"].combine_chunks()
        until = np.where(is_shared, pairs["first"], pairs["last"])
        return VisitorAccounts(visitors[firsts], ids, keys_of(ids.to_pylist()), until)

    def find(self, users: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Return for each row the number of the account that takes it, or -1. There must be one.

        Without `times`, only a visitor with one account is joined to it.
        """
        numbers = np.minimum(self.visitors.searchsorted(users), len(self.visitors) - 1)
        is_in_time = (np.inf if times is None else times) <= self.until[numbers]
        return np.where((self.visitors[numbers] == users) & is_in_time, numbers, -1)


def save_links(pairs: pa.Table, parent: ParentVersion | None, path: Path) -> None:
    """Store the keys of the pairs, and a parent's, by which an erasure finds a user's visitors."""
    pairs = pairs.filter(~np.asarray(pairs["erased"], bool))
    links = pa.table({"visitor": pairs["visitor"], "user": keys_of(pairs["user"].to_pylist())})
    if parent and (parent.folder / layout.VISITORS).exists():
        old = pq.read_table(parent.folder / layout.VISITORS)
        old = old.filter(~parent.forgotten.had_rows(np.asarray(old["user"]), None))
        links = (
            pa.concat_tables([links, old])
            .group_by(links.column_names, use_threads=False)
            .aggregate([])
        )
    if len(links):
        pq.write_table(links, path)


NO_ACCOUNTS = VisitorAccounts.of(PAIRS.empty_table())


def with_their_visitors(forgotten: ForgottenUsers, pairs: pa.Table) -> ForgottenUsers:
    """Return the erased users, and with them the visitors that they had signed in from."""
    erased = pairs.filter(pairs["erased"]).drop_null()
    serials = forgotten.serials[forgotten.keys.searchsorted(keys_of(erased["user"].to_pylist()))]
    keys = np.append(forgotten.keys, erased["visitor"]).tolist()
    serials = np.append(forgotten.serials, serials).tolist()
    return ForgottenUsers.latest(zip(keys, serials, strict=True))

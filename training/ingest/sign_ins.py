"""Decides which account a visitor's anonymous rows belong to.

    The visitor signed in to             The account gets
    one account, in the files            all of the visitor's rows
    one account, only in the live log    the rows up to the last sign-in, as in serving
    several accounts                     the first account gets the rows up to its first sign-in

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

# One row per visitor and account. `erased` is true for sign-ins from before the account was
# erased. In the live log, such sign-ins have no `user`.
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
    """The account of each visitor who has signed in. All arrays are [visitors]. Sent to tasks."""

    visitors: np.ndarray
    """The visitors' keys, sorted."""
    ids: pa.Array
    keys: np.ndarray
    """The accounts' keys."""
    until: np.ndarray
    """The latest time at which a visitor's row still belongs to the account."""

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
        """Return the index of the account that each row belongs to, or -1.

        `visitors` must not be empty. Without `times`, only a visitor with a single account is
        matched.
        """
        numbers = np.minimum(self.visitors.searchsorted(users), len(self.visitors) - 1)
        is_in_time = (np.inf if times is None else times) <= self.until[numbers]
        return np.where((self.visitors[numbers] == users) & is_in_time, numbers, -1)


def save_links(pairs: pa.Table, parent: ParentVersion | None, path: Path) -> None:
    """Store the visitor and user keys of `pairs` and of the parent version.

    An erasure uses them to find a user's visitors.
    """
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

"""Joins a shop's table of orders, which has the customer and the time, to its order lines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recommender.data.frame import Column, fold
from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.keys import KeyCandidate, find_key
from training.draft.sample import DataSample, take_sample
from training.draft.tables import Table


def with_orders(
    log: DataSample, sides: Sequence[Table], named: Sequence[str]
) -> tuple[DataSample, DataSample | None]:
    """Join the first order or session table that has a person column, if the log has none.

    If the user has `named` a column that the log lacks, join the table with that column instead.
    The joined columns can then take roles like the log's own. Return the log's sample and the
    joined table's sample, which is None if nothing was joined.
    """
    wanted = set(map(fold, named)) - set(map(fold, log.columns))
    if not wanted and names.named_like(log.columns.values(), names.PEOPLE, loosely=True):
        return log, None
    keys = names.named_like(log.columns.values(), [*names.ORDERS, *names.SESSIONS], loosely=True)
    if wanted:
        keys += [column for column in log.columns.values() if column not in keys]
    for table in sides if keys else ():
        orders = take_sample(table)
        columns = orders.columns.values()
        key = find_key(keys, columns, table.subject)
        is_useful = (
            wanted & set(map(fold, orders.columns))
            if wanted
            else names.named_like(columns, names.PEOPLE, loosely=True)
        )
        if is_useful and key and (key.has_one_name or wanted) and not key.problem:
            return _joined(log, orders, key), orders
    return log, None


def _joined(log: DataSample, orders: DataSample, key: KeyCandidate) -> DataSample:
    taken = {fold(name) for name in [*log.columns, key.side.name]}
    rows = _side_rows(key)
    added = {
        name: _at_rows(column, rows)
        for name, column in orders.columns.items()
        if fold(name) not in taken
    }
    # Drop lines whose order may lie outside the sample: they would seem to have no customer.
    is_judged = (rows >= 0) | orders.is_whole
    return replace(
        log,
        rows=int(is_judged.sum()),
        is_whole=log.is_whole and orders.is_whole,
        columns={name: column.where(is_judged) for name, column in (log.columns | added).items()},
        joined=frozenset(added),
    )


def _side_rows(key: KeyCandidate) -> np.ndarray:
    """Return int64 [log rows]: the side table's last row with each row's key, or -1."""
    last_rows = {
        key.side.values[code]: row for row, code in enumerate(key.side.codes.tolist()) if code >= 0
    }
    rows = [last_rows.get(value, -1) for value in key.log.values]
    return np.array([*rows, -1], np.int64)[key.log.codes]


def _at_rows(column: ColumnProfile, rows: np.ndarray) -> ColumnProfile:
    codes = np.append(column.codes, -1)[rows]
    return ColumnProfile.of(column.name, Column([*column.values, None], codes))

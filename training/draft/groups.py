"""Drafts `fill_down`, for an export that gives an order's or a product's details only once."""

from dataclasses import replace

import numpy as np

from training.draft import names
from training.draft.columns import ColumnProfile
from training.draft.sample import DataSample

_LEAST_ROWS = 5  # not counting the first row of each group
_MOSTLY = 0.9


def filled_down(sample: DataSample) -> tuple[DataSample, str | None]:
    """Return the sample after `fill_down`, and the column to group by, or None if not needed."""
    columns = list(sample.columns.values())
    named = names.named_like(columns, [*names.ORDERS, *names.VAGUE_ORDERS, "handle"], loosely=True)
    for group in named:
        is_first = np.zeros(sample.rows, bool)
        is_first[np.unique(group.codes, return_index=True)[1]] = True
        is_later = ~is_first & (group.codes >= 0)
        if is_later.sum() >= _LEAST_ROWS and any(
            (each.codes[is_later] < 0).all() and (each.codes[is_first] >= 0).mean() >= _MOSTLY
            for each in columns
        ):
            # The item column is not filled, and neither is the key of an item table.
            own = names.named_like(columns, names.ITEMS, loosely=True)[:1]
            filled = {each.name: each if each in own else _filled(each, group) for each in columns}
            return replace(sample, columns=filled), group.name
    return sample, None


def _filled(column: ColumnProfile, group: ColumnProfile) -> ColumnProfile:
    given = np.flatnonzero((column.codes >= 0) & (group.codes >= 0))
    groups, firsts = np.unique(group.codes[given], return_index=True)
    first_codes = np.full(len(group.values) + 1, -1)
    first_codes[groups] = column.codes[given[firsts]]
    codes = np.where(column.codes < 0, first_codes[group.codes], column.codes)
    return ColumnProfile(column.name, column.values, codes)

"""Decides whether a column of the log, such as a device, is worth having as context."""

import numpy as np

from training.draft import names
from training.draft.columns import ColumnProfile

_MOST_VALUES = 1000
_LEAST_KAPPA = 0.5
_PRIOR_USERS = (3, 30)
_LEAST_GAIN = 0.001  # in nats, of the log-likelihood of an item


def why_not_context(column: ColumnProfile, user: ColumnProfile, item: ColumnProfile) -> str | None:
    if (
        column.type != "id"
        or len(column.values) > _MOST_VALUES
        or not _is_known_beforehand(column, user, item)
    ):
        return "it describes neither the item, nor the user or the visit"
    if not _predicts_items(column, user, item):
        return "it does not help to tell which items a user chooses"
    return None


def _is_known_beforehand(column: ColumnProfile, user: ColumnProfile, item: ColumnProfile) -> bool:
    """Return whether the column's value seems to be known before the user chooses an item.

    A device stays the same from one item to the next, but a price or a quantity depends on the
    item. Unless the name is a usual one for context, Cohen's kappa between a user's consecutive
    rows with different items must exceed 0.5.
    """
    if names.CONTEXT_WORDS.intersection(names.words(column.name)):
        return True
    order = np.argsort(user.codes, kind="stable")
    is_pair = (np.diff(user.codes[order]) == 0) & (np.diff(item.codes[order]) != 0)
    agreements = (np.diff(column.codes[order]) == 0)[is_pair]
    by_chance = np.square(np.bincount(column.codes + 1) / len(order)).sum()
    return bool(len(agreements) and agreements.mean() - by_chance > _LEAST_KAPPA * (1 - by_chance))


def _predicts_items(column: ColumnProfile, user: ColumnProfile, item: ColumnProfile) -> bool:
    """Return whether the column helps to predict the item.

    Each item's lift for each value of the column is estimated on half of the users. It must improve
    the log-likelihood of the other half by more than two standard errors, and by more than
    `_LEAST_GAIN` per row.
    """
    _, rows = np.unique(user.codes * len(item.values) + item.codes, return_index=True)
    users, items, values = user.codes[rows], item.codes[rows], column.codes[rows] + 1
    cells = np.unique(values * len(item.values) + items, return_inverse=True)[1]
    is_counted = users % 2 == 0

    def counts(codes: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(codes, is_counted)[codes[~is_counted]])

    expected = counts(values) * counts(items) / max(is_counted.sum(), 1)
    for prior in _PRIOR_USERS:
        gains = np.log((counts(cells) + prior) / (expected + prior))
        error = np.linalg.norm(np.bincount(users[~is_counted], gains))
        if gains.sum() > max(2 * error, _LEAST_GAIN * len(gains)):
            return True
    return False

"""Detects label leakage by measuring how much of a label one column explains by itself."""

import numpy as np

LEAK_R_SQUARED = 0.97
_LEAST_ROWS = 40
_LEAST_ROWS_OFF_THE_MODE = 5
_ONE_SIDED_R_SQUARED = 0.5
_ONE_SIDED_PURITY = 0.99
_ONE_SIDED_ROWS = 20


def leaked_variance(values: np.ndarray, labels: np.ndarray, is_ordered: bool) -> float | None:
    """Return the column's `explained_variance` if it leaks the label, and otherwise None."""
    explained = explained_variance(values, labels, is_ordered)
    if explained > LEAK_R_SQUARED:
        return explained
    if explained > _ONE_SIDED_R_SQUARED and _comes_with_one_label(values, labels):
        return explained
    return None


def _comes_with_one_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the column is filled for only one outcome, as revenue is for purchases.

    "Filled" means different from the most frequent value, which is usually blank or 0. The column
    must have more than two values, and 99% of its filled rows must share one label, which differs
    from the median label of the other rows.
    """
    values = values[np.isfinite(labels)]
    labels = labels[np.isfinite(labels)]
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_filled = ranks != np.argmax(counts)
    if len(counts) <= 2 or is_filled.sum() < _ONE_SIDED_ROWS:
        return False
    outcome = np.median(labels[is_filled])
    is_pure = (labels[is_filled] == outcome).mean() >= _ONE_SIDED_PURITY
    return bool(is_pure and outcome != np.median(labels[~is_filled]))


def explained_variance(values: np.ndarray, labels: np.ndarray, is_ordered: bool) -> float:
    """Return the best leave-one-out R squared among a few models that use only this column.

    `values` and `labels` are float64 [rows], and NaN is a missing value. The models are target
    encodings: by value, by whether the value is missing, by whether it is the most frequent one,
    and for numbers by quantile and by one threshold.
    """
    values = values[np.isfinite(labels)]
    labels = labels[np.isfinite(labels)]
    if len(labels) < _LEAST_ROWS or (labels != np.median(labels)).sum() < _LEAST_ROWS_OFF_THE_MODE:
        return 0.0
    is_missing = np.isnan(values)
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    groupings = [ranks, is_missing.astype(np.int64), (ranks == np.argmax(counts)).astype(np.int64)]
    if is_ordered:
        mid_ranks = (counts.cumsum() - counts / 2) / len(values)
        bins = (mid_ranks * min(256, len(values) // 10)).astype(np.int64)
        groupings.append(np.where(is_missing, 0, 1 + bins[ranks]))
        groupings.append((ranks > _best_threshold(ranks, labels)).astype(np.int64))
    return max(_leave_one_out_r_squared(groups, labels) for groups in groupings)


def _best_threshold(ranks: np.ndarray, labels: np.ndarray) -> int:
    """Return the rank at which a regression stump would split."""
    counts_below = np.bincount(ranks).cumsum()
    sums_below = np.bincount(ranks, labels - labels.mean()).cumsum()
    sizes = np.maximum(counts_below * (len(labels) - counts_below), 1)
    return int(np.argmax(sums_below**2 / sizes))


def _leave_one_out_r_squared(groups: np.ndarray, labels: np.ndarray) -> float:
    """Return the R squared of predicting each row by the mean label of the others in its group.

    A row that is alone in its group is predicted by the overall mean.
    """
    others = np.bincount(groups)[groups] - 1
    sums_of_others = np.bincount(groups, labels)[groups] - labels
    predictions = np.where(others, sums_of_others / np.maximum(others, 1), labels.mean())
    return float(1 - np.mean((labels - predictions) ** 2) / labels.var())

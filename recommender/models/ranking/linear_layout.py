"""Where a ranking model stores its linear weights, and its piecewise-linear encoding of numbers.

An id's linear weights are the last columns of its table row, one for each target. So they are
looked up, pruned and quantized with the row, and need no id map of their own.
"""

from collections.abc import Sequence

import numpy as np

from recommender.features.encoder import Feature

# A stored weight times this is its logit. It makes the column about as large as the row's others,
# with which it shares a scale once it is quantized.
WEIGHT_SCALE = 4.0
RAMPS = 8
_NO_RAMP = 1e9  # a start that no z-score reaches


def linear_columns(dim: int, targets: int) -> int:
    """Return how many columns of a table hold linear weights: 0 if the table is too narrow."""
    return targets if dim >= 2 * targets else 0


def ramped_columns(features: Sequence[Feature]) -> list[int]:
    """Return the number columns that get ramps: those of numbers and counts, not of vectors."""
    kinds = [feature.value_kind for feature in features for _ in feature.statistics]
    return [column for column, kind in enumerate(kinds) if kind in ("number", "derived")]


def quantile_ramps(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and widths, each [RAMPS], of a piecewise-linear encoding.

    A ramp rises from 0 to 1 between two quantiles (arXiv 2203.05556). Each distinct value is
    weighted by the square root of its count, so that a column which is nearly always 0 still has
    ramps for its other values.
    """
    starts = np.full(RAMPS, _NO_RAMP, np.float32)
    widths = np.ones(RAMPS, np.float32)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 2:  # the number itself tells two values apart
        mass = np.sqrt(counts).cumsum()
        places = mass.searchsorted(np.linspace(0, mass[-1], RAMPS + 1)).clip(max=len(distinct) - 1)
        knots = distinct[np.unique(places)]
        starts[: len(knots) - 1] = knots[:-1]
        widths[: len(knots) - 1] = np.diff(knots)
    return starts, widths

"""Position bias: the effect of an item's position in a list, independent of the item.

It is a term that is added to the output in training only, as in YouTube's shallow tower (RecSys
2019). The term is piecewise linear in the position, and has a mean of 0 over the training rows.
Leaving it out therefore scores every item as if it were shown in an average place.
"""

import numpy as np

_KNOTS = np.array([0, 1, 2, 3, 4, 6, 9, 14, 22, 40, 100], np.float32)
POSITION_RAMPS = len(_KNOTS) - 1


def position_ramps(positions: np.ndarray) -> np.ndarray:
    """Return [rows, POSITION_RAMPS]. Each ramp goes from 0 to 1 between two knots. NaN is kept."""
    return np.asarray(((positions[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS)).clip(0, 1))

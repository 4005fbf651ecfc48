"""Normalised discounted cumulative gain, the main metric of retrieval."""

import numpy as np

from recommender.store.result import METRIC_CUTOFF

_DISCOUNTS = 1 / np.log2(np.arange(2, METRIC_CUTOFF + 2))


def ndcg(hits: np.ndarray, wanted_counts: np.ndarray) -> np.ndarray:
    """Return NDCG, [users], from `hits`, bool [users, METRIC_CUTOFF].

    `wanted_counts` is each user's number of relevant items. A user with none scores 0.
    """
    ideal = _DISCOUNTS.cumsum()[wanted_counts.clip(1, METRIC_CUTOFF) - 1]
    return np.asarray(hits @ _DISCOUNTS / ideal)

"""The grouped top k, against a stable sort."""

import numpy as np
import pytest

from embeddings.bags import Bags
from embeddings.serve.selection import top_k


@pytest.mark.parametrize("seed", range(40))
def test_it_equals_a_stable_sort_with_ties_gaps_and_exclusions(seed):
    random = np.random.default_rng(seed)
    queries = random.choice([1, 7])
    width = random.integers(1, random.choice([9, 700]))
    k = int(random.choice([1, 3, 10, 100]))
    positions = 5 + np.arange(width) * random.choice([1, 3])
    scores = random.integers(random.choice([2, 50, 10**6]), size=(queries, width)).astype("f4")
    excluded = [random.integers(2 * width, size=random.integers(3 * width)) for _ in scores]

    tops, top_scores = top_k(scores.copy(), positions, k, Bags.of(excluded))
    for row, left_out, top, top_row in zip(scores, excluded, tops, top_scores, strict=True):
        order = np.argsort(-row, kind="stable")
        best = order[~np.isin(positions[order], left_out)][:k]
        assert top.tolist() == [*positions[best], *[-1] * (k - len(best))]
        assert top_row[: len(best)].tolist() == row[best].tolist()

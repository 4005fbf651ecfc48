"""Ranks a text query's matches by combining text relevance with the user's preferences.

    score = relevance^2 / (2 + rank among the matches, by the model)

`relevance` is the BM25 score divided by that of the best match. The model contributes a rank rather
than a score, because different models' scores have different scales.
"""

from dataclasses import replace

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among
from recommender.inference.lists.ranked import Ranking
from recommender.inference.lists.text_index import Matches
from recommender.models.protocols import TopItems, top_items
from recommender.models.sources import largest

_RELEVANCE_POWER = 2.0
_RANK_OFFSET = 2.0
_EXACT_SCORE = 1.0  # the score of an exact id match; any other match has at most 0.5


def with_relevance(ranking: Ranking, matches: Matches) -> Ranking:
    """Return the ranking combined with text relevance. The list must allow only these matches."""

    def relevance(positions: np.ndarray) -> np.ndarray:
        return np.asarray(matches.relevance[matches.positions.searchsorted(positions)])

    def search(count: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
        assert allowed is not None
        (liked,), (scores,) = ranking.search(count, excluded, allowed)
        liked, scores = liked[liked >= 0], scores[liked >= 0]
        ranks = np.unique(-scores, return_inverse=True)[1]  # equal scores share a rank
        # Also include the best text matches that the model missed, all at the next rank.
        others = allowed[~is_among(allowed, np.union1d(excluded.ids, liked))]
        others = others[np.sort(largest(relevance(others), count))]
        positions = np.append(liked, others)
        ranks = np.append(ranks, np.full(len(others), ranks.max(initial=0) + 1))
        fused = relevance(positions) ** _RELEVANCE_POWER / (_RANK_OFFSET + ranks)
        return top_items(positions, np.minimum(fused, _EXACT_SCORE), max(count, len(liked)))

    return replace(ranking, search=search, scale="chance")

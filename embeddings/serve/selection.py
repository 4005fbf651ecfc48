"""Selects the k highest scores in each row. Ties go to the earlier position.

That rule gives the same list whether a query is searched alone or in a batch, so consecutive pages
neither repeat nor skip items.
"""

import math
from collections.abc import Sequence

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import is_among

TopK = tuple[np.ndarray, np.ndarray]  # positions and scores [queries, k]; -1 pads the positions
_LOWEST = np.finfo(np.float32).min


def top_k(scores: np.ndarray, positions: np.ndarray, k: int, excluded: Bags) -> TopK:
    """Return the top k positions and scores of each row of `scores`, float32 [queries, n].

    `scores` is overwritten. `positions` [n] must be ascending. `excluded` has a bag of positions
    for each query.
    """
    if positions[-1] - positions[0] == len(positions) - 1:  # no gaps, so no search
        columns = excluded.ids - positions[0]
        is_scored = (columns >= 0) & (columns < len(positions))
    else:
        columns = positions.searchsorted(excluded.ids)
        is_scored = is_among(excluded.ids, positions)
    scores[excluded.owners[is_scored], columns[is_scored]] = -np.inf

    rows, columns = _contenders(scores, k)
    values = scores[rows, columns]
    order = np.lexsort((columns, -values, rows))
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    is_top = ranks < k
    places = (rows[is_top], ranks[is_top])
    top_positions, top_scores = no_top_k(len(scores), k)
    top_positions[places] = positions[columns[order[is_top]]]
    top_scores[places] = values[order[is_top]]
    return top_positions, top_scores


def _contenders(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows (ascending) and columns of a small superset of each row's top k.

    Each row is split into groups. The k-th highest group maximum is a lower bound on the row's k-th
    highest score, so only the groups that reach it are read again. Taking maxima is many times
    faster than partitioning the whole row.
    """
    count, width = scores.shape
    size = max(1, math.isqrt(width // k)) if count > 1 else 1
    groups = width // size  # group g has the columns g, g + groups, g + 2 * groups and so on
    maxima = scores
    if size > 1:
        maxima = scores[:, : size * groups].reshape(count, size, groups).max(axis=1)
        rest = scores[:, size * groups :]
        np.maximum(maxima[:, : rest.shape[1]], rest, out=maxima[:, : rest.shape[1]])
    place = max(0, groups - k)
    floors = np.partition(maxima, place, axis=1)[:, place].clip(_LOWEST)
    rows, firsts = np.divmod(np.flatnonzero(maxima >= floors[:, None]), groups)
    if size == 1:
        return rows, firsts

    offsets = np.arange(0, width, groups)
    members = scores.take((rows * width + firsts)[:, None] + offsets, mode="clip")
    reached, member = np.divmod(np.flatnonzero(members >= floors[rows, None]), len(offsets))
    columns = firsts[reached] + offsets[member]
    return rows[reached][columns < width], columns[columns < width]


def no_top_k(queries: int, k: int) -> TopK:
    """Return an empty result, in which every position is -1 and every score is -inf."""
    return np.full((queries, k), -1), np.full((queries, k), -np.inf, np.float32)


def stacked(tops: Sequence[TopK]) -> TopK:
    """Concatenate the results of several batches of queries."""
    if len(tops) == 1:
        return tops[0]
    positions, scores = zip(*tops, strict=True)
    return np.concatenate(positions), np.concatenate(scores)


def best_of(tops: Sequence[TopK], k: int) -> TopK:
    """Merge results for the same queries into one top k. Ties go to the earlier result."""
    positions, scores = (np.concatenate(each, axis=1) for each in zip(*tops, strict=True))
    best = (-scores).argsort(axis=1, kind="stable")[:, :k]
    rows = np.arange(len(best))[:, None]
    return positions[rows, best], scores[rows, best]

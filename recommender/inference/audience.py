"""Finds the users who are most likely to want some items, from all stored and live events.

    score    log(1 + own) + 0.25 log(1 + related)
    own      the user's events on those items
    related  their other events, each weighted by its item's squared cosine with those items

Events decay with a half-life of 4 * `HalfLives.habits[0]`. A model's own scores cannot be used
here: they rank one user's items, and say nothing about how much each user buys.
"""

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import distinct, is_among
from recommender.inference.served import ServedModel
from recommender.log.histories import Events

_HALF_LIFE_FACTOR = 4
_RELATED_WEIGHT = 0.25
_PRIOR_SHARE = 0.25  # times the mean number of users per item; shrinks a rare item's cosine
_ACTIVITY_SHARE = 1e-3  # so that among users without a related event the most active come first
_FEW_ROWS = 10
_SIMILAR_ITEMS = 10


def likeliest_users(
    served: ServedModel, positions: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the users' keys and scores, highest score first. `positions` must be sorted.

    `products` holds each item's product number, from 0. A user is left out if all of those products
    are excluded from their own list, as when they have bought them all.
    """
    log, settings = served.data.log, served.schema.events
    weights = _related_weights(served, positions)
    all_scores = []
    blocks = log.user_blocks()
    for keys in blocks:
        histories = log.histories(keys)
        items, strengths = histories.events.items, _faded(served, histories.events)
        own = np.bincount(items.owners, strengths * is_among(items.ids, positions), len(keys))
        related = np.bincount(items.owners, strengths * weights[items.ids], len(keys))
        scores = np.log1p(own) + _RELATED_WEIGHT * np.log1p(related)
        excluded = histories.excluded(settings, not settings.repeats)
        excluded = excluded.where(is_among(excluded.ids, positions))
        owners, _ = _distinct(excluded.with_ids(products[positions.searchsorted(excluded.ids)]))
        all_scores.append(scores * (np.bincount(owners, minlength=len(keys)) <= products.max()))
    keys, scores = np.concatenate(blocks), np.concatenate(all_scores)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    return keys[order], scores[order]


def _related_weights(served: ServedModel, positions: np.ndarray) -> np.ndarray:
    """Return [items]: how related each is to `positions`, scaled so that events average 1."""
    log, seeds = served.data.log, _with_similar(served, positions)
    users, shared, volume = np.zeros((3, len(log.items.keys)))
    for events in log.all_events():
        owners, items = _distinct(events.items)
        # A user with many items is weaker evidence that any two of them are related.
        votes = np.bincount(owners)[owners] ** -0.5
        has_seed = np.bincount(owners, is_among(items, seeds))[owners] > 0
        users += np.bincount(items, votes, len(users))
        shared += np.bincount(items, votes * has_seed, len(users))
        volume += np.bincount(events.items.ids, _faded(served, events), len(users))
    weights = shared**2 / (users + _PRIOR_SHARE * users.mean()).clip(1e-12)
    weights[positions] = 0
    return np.asarray(weights * volume.sum() / max(weights @ volume, 1e-12) + _ACTIVITY_SHARE)


def _with_similar(served: ServedModel, positions: np.ndarray) -> np.ndarray:
    """Return `positions`, plus the most similar items if they have under 10 users in total."""
    assert served.data.catalogue is not None
    if served.data.catalogue.popularity[positions].sum() >= _FEW_ROWS:
        return positions
    sold = np.flatnonzero(served.data.catalogue.popularity)
    tops = [
        served.retriever.similar(item, _SIMILAR_ITEMS, Bags.one(positions), sold)
        for item in positions[:_SIMILAR_ITEMS].tolist()
    ]
    return np.union1d(positions, [item for top in tops if top for item in top[0][top[0] >= 0]])


def _faded(served: ServedModel, events: Events) -> np.ndarray:
    strengths, habits = events.items.weights_or_ones, served.half_lives.habits
    if events.ages is None or not habits:
        return strengths
    return np.asarray(strengths * np.exp2(-events.ages / (_HALF_LIFE_FACTOR * habits[0])))


def _distinct(items: Bags) -> tuple[np.ndarray, np.ndarray]:
    """Return the owner and the item of each distinct pair."""
    pairs = distinct(items.owners << 32 | items.ids)
    return pairs >> 32, pairs & 0xFFFFFFFF

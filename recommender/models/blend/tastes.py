"""A user's taste for the values that many items share, such as a section, a genre or a brand.

    lift = (the user's events with the value + 3 x its share of all events)
           / (the user's events + 3) / its share of all events

The `content` source links an item to only a few dozen others. This source scores every item with
the value, so it can match a new item to a user whose history is much older.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, is_among, mix
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.models.protocols import Proposal, UserBatch
from recommender.models.sources import PopularityOrder
from recommender.models.sparse_scores import SparseScores
from recommender.store.version_data import VersionData

_MOST_FEATURES = 4
_MOST_VALUES = 16  # per feature and item
_PRIOR_EVENTS = 3.0
_LATEST_EVENTS = 200
_POOL = 5  # each pool has this many times the requested number of candidates


def taste_features(schema: Schema) -> list[str]:
    names = [each.name for each in schema.item_features if each.value_kind in ("id", "list")]
    return [name for name in names if name != schema.item][:_MOST_FEATURES]


@dataclass(frozen=True)
class ItemValues:
    """Each item's values of the `taste_features`. A value that no stored item has is left out."""

    keys: np.ndarray
    features: np.ndarray
    shares: np.ndarray
    """Three [values] arrays: the sorted keys, each one's feature index, and its share of events."""
    of_items: Bags
    """Each item's values, as indexes into `keys`."""

    @staticmethod
    def count(data: VersionData, events: np.ndarray) -> ItemValues | None:
        """Collect the catalogue's values, or return None if there are no taste features.

        `events` is [items]: each item's number of events.
        """
        if not taste_features(data.schema):
            return None
        bags, features = _keys_of(data.schema, data.encode_catalogue())
        keys, firsts, values = np.unique(bags.ids, return_index=True, return_inverse=True)
        shares = (np.bincount(values, events[bags.owners], len(keys)) + 1) / (events.sum() + 1)
        return ItemValues(keys, features[firsts], shares, bags.with_ids(values.astype(np.int32)))

    def with_items(self, data: VersionData, positions: np.ndarray) -> ItemValues:
        """Return a copy with the values of the changed items at `positions` read again.

        `positions` must include every item that `data` has gained.
        """
        assert data.catalogue is not None
        if not len(positions):
            return self
        bags, _ = _keys_of(
            data.schema, data.encode_items(data.catalogue.frame(positions)).filled_out()
        )
        bags = bags.where(is_among(bags.ids, self.keys))
        changed = bags.with_ids(self.keys.searchsorted(bags.ids).astype(np.int32))
        return replace(self, of_items=self.of_items.with_bags(positions, changed))

    def tensors(self) -> dict[str, np.ndarray]:
        arrays = (
            self.keys,
            self.features,
            self.shares,
            self.of_items.ids,
            offsets_of(self.of_items.lengths),
        )
        return {f"values/{number}": array for number, array in enumerate(arrays)}

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray]) -> ItemValues | None:
        if "values/0" not in tensors:
            return None
        keys, features, shares, ids, offsets = (tensors[f"values/{number}"] for number in range(5))
        return ItemValues(keys, features, shares, Bags(ids, offsets))


def _keys_of(schema: Schema, items: EncodedRows) -> tuple[Bags, np.ndarray]:
    """Return a bag of keys for each item, and the index of each key's feature."""
    keys = features = Bags.empty(items.size)
    for number, name in enumerate(taste_features(schema)):
        values = items.bags[name].where(items.bags[name].ids != MISSING_KEY).last(_MOST_VALUES)
        keys = keys.joined(Bags(mix(values.ids, number).view(np.int64), values.offsets))
        features = features.joined(Bags(np.full(len(values.ids), number), values.offsets))
    return keys, features.ids


class TasteItems:
    """The `CandidateSource` of the newest and trending items that best match a user's tastes."""

    def __init__(self, schema: Schema, values: ItemValues, pools: list[PopularityOrder]) -> None:
        self._values = values
        self._pools = pools
        names = taste_features(schema)
        self.priors = {f"log lift {number}": 0.5 / len(names) for number in range(len(names))}

    def propose(
        self, users: UserBatch, count: int, excluded: Bags, allowed: np.ndarray | None
    ) -> Proposal:
        history = users.history.last(_LATEST_EVENTS).items
        strengths = history.weights_or_ones
        had = self._values.of_items.take(history.ids)
        by_user = Bags(had.ids, offsets_of(history.sums(had.lengths)))
        events = SparseScores.of_terms(len(self._values.keys), by_user, [strengths[had.owners]])
        signals = partial(self._signals, events, history.sums(strengths))

        size = _POOL * count
        pool = np.hstack([order.best_of_each(size, excluded, allowed) for order in self._pools])
        is_item = pool >= 0
        scores = np.full(pool.shape, -np.inf)
        scores[is_item] = np.sum(signals(Bags(pool[is_item], offsets_of(is_item.sum(axis=1)))), 0)
        scores -= np.log(count / 4 + np.arange(pool.shape[1]) % size)
        best = np.argpartition(-scores, count // 2, axis=1)[:, : count // 2]
        return Proposal(np.take_along_axis(pool, best, axis=1), signals)

    def _signals(
        self, events: SparseScores, totals: np.ndarray, positions: Bags
    ) -> list[np.ndarray]:
        """Return for each feature the logarithm of the mean lift of an item's values, or 0."""
        values = self._values.of_items.take(positions.ids)
        by_user = Bags(values.ids, offsets_of(positions.sums(values.lengths)))
        ratios = events.at(by_user)[0] / self._values.shares[values.ids]
        lifts = (ratios + _PRIOR_EVENTS) / (totals.repeat(by_user.lengths) + _PRIOR_EVENTS)
        cells = self._values.features[values.ids] * len(values) + values.owners
        size = len(self.priors) * len(values)
        sums, counts = (np.bincount(cells, weights, size) for weights in (lifts - 1, None))
        return list(np.log1p(sums / counts.clip(1)).reshape(len(self.priors), -1))

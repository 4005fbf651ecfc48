"""A two-tower model in use. The user tower runs for each request, and item vectors are stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from recommender.data.frame import Column, Frame, is_blank
from recommender.data.rows import EncodedRows, SharedBags
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import NetworkScorer, ServedWeights
from recommender.models.protocols import GivenVector, TopItems, UserBatch
from recommender.models.two_tower.network import TwoTower
from recommender.models.two_tower.slots import history_slot
from recommender.store.version_data import VersionData


@dataclass(frozen=True)
class UserItemRows(EncodedRows):
    """Rows to score. `bags` has the slots of both towers, and `numbers` are the user tower's."""

    item_numbers: np.ndarray
    stored_item: np.ndarray
    """[rows]: the position of the item's stored vector, or -1 where the item tower must run."""


class TwoTowerScorer(NetworkScorer):
    """Scores a user against an item's stored vector, unless the row describes its item anew."""

    def __init__(self, weights: ServedWeights, data: VersionData) -> None:
        schema = data.schema
        self._history_slot = history_slot(schema)
        user_pooler = FeaturePooler(weights.tables, schema.context_features, [self._history_slot])
        super().__init__(weights, data, user_pooler)
        assert isinstance(weights.network, TwoTower)
        assert data.catalogue is not None and data.histories is not None
        self.item_pooler = FeaturePooler(weights.tables, schema.item_features)
        self.towers = weights.network
        self.catalogue = data.catalogue
        self.histories = data.histories

    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> UserItemRows:
        stored_item = self._fill_in_items(frame, given)
        items = self.data.encode_items(frame)
        histories = self._stored_histories(frame)
        users = self.with_histories(self.data.encode_context(frame), histories)
        return UserItemRows(
            frame.size,
            users.bags | items.bags,
            users.numbers,
            items.numbers,
            stored_item,
            bag_of_row=users.bag_of_row | items.bag_of_row,
        )

    def network_input(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> NetworkInput:
        """`pooled` is the user tower's input, with the item's finished vector after it."""
        assert isinstance(rows, UserItemRows) and self.weights.item_vectors is not None
        item_rows = EncodedRows(rows.size, rows.bags, rows.item_numbers, bag_of_row=rows.bag_of_row)
        items = self.item_pooler(item_rows, given)
        item_vectors = self.towers.item(items.pooled, items.numbers)
        is_stored = rows.stored_item >= 0
        stored_vectors = self.weights.item_vectors.at(rows.stored_item[is_stored])
        item_vectors[is_stored] = torch.from_numpy(stored_vectors).to(item_vectors.device)

        users = self.user_input(rows, given)
        unknown = users.unknown | {
            name: flags & ~is_stored for name, flags in items.unknown.items()
        }
        return NetworkInput(torch.cat([users.pooled, item_vectors], 1), users.numbers, unknown)

    def input_columns(self) -> dict[str, list[int]]:
        """The item's features are credited to the item, because they are stored as one vector."""
        width = self.pooler.width + self.towers.dim
        columns = {name: self.pooler.pooled_columns(name) for name in self.pooler.spans}
        columns[str(self.data.schema.item)] = list(range(self.pooler.width, width))
        return self._with_number_columns(columns, width)

    def with_histories(self, context: EncodedRows, histories: SharedBags) -> EncodedRows:
        """The user tower's rows. `histories` holds catalogue positions."""
        keys = histories.bags.with_ids(self.catalogue.keys[histories.bags.ids])
        shared = SharedBags(keys.or_else(MISSING_KEY), histories.bag_of_row)
        return context.with_slot(self._history_slot.name, shared)

    def user_input(self, rows: EncodedRows, given: Sequence[GivenVector]) -> NetworkInput:
        inputs = self.pooler(rows, given)
        inputs.pooled = self.towers.with_unit_history(inputs.pooled)
        return inputs

    def run_item_tower(self, positions: np.ndarray) -> np.ndarray:
        """[positions, dim]"""
        inputs = self.item_pooler(self.data.encode_items(self.catalogue.frame(positions)))
        vectors: np.ndarray = self.towers.item(inputs.pooled, inputs.numbers).cpu().numpy()
        return vectors

    def _stored_histories(self, frame: Frame) -> SharedBags:
        """A bag for each distinct user."""
        users = self.histories.find(frame.keys(str(self.data.schema.user)))
        if len(users) == 1:  # one user stands for all rows
            return SharedBags(self.histories.of(users))
        distinct_users, user_of_row = np.unique(users, return_inverse=True)
        return SharedBags(self.histories.of(distinct_users), user_of_row)

    def _fill_in_items(self, frame: Frame, given: Sequence[GivenVector]) -> np.ndarray:
        """Fills the frame's blanks from the catalogue, and returns `UserItemRows.stored_item`."""
        schema = self.data.schema
        item = str(schema.item)
        positions = np.broadcast_to(self.catalogue.find(frame.keys(item)), frame.size)
        is_as_stored = positions >= 0
        stored = self.data.join(self.catalogue.frame(positions))
        columns = {column for feature in schema.item_features for column in feature.columns}
        for name in columns - {item}:
            is_as_stored &= _is_blank_or_equal(frame.column(name), stored.column(name), frame.size)
            frame.set(name, frame.column(name).or_else(stored.column(name), frame.size))
        for vector in given:
            if schema.by_name[vector.feature].of_item:
                is_as_stored[vector.rows] = False
        return np.where(is_as_stored, positions, -1)


def _is_blank_or_equal(given: Column, stored: Column, size: int) -> np.ndarray:
    """bool [size]. Each given value is made text once, however many rows have it."""
    texts = [None if is_blank(value) else str(value) for value in given.values]
    pairs = zip(given.positions(size).tolist(), stored.positions(size).tolist(), strict=True)
    return np.array([texts[a] is None or texts[a] == stored.values[b] for a, b in pairs], bool)


class TwoTowerRetriever:
    """The `Retriever` of a two-tower model: a search in the stored item vectors."""

    uses_history = True

    def __init__(self, scorer: TwoTowerScorer) -> None:
        assert scorer.weights.item_vectors is not None
        self._scorer = scorer
        self._item_vectors = scorer.weights.item_vectors

    def retrieve(
        self, users: UserBatch, k: int, excluded: Bags, allowed: np.ndarray | None
    ) -> TopItems:
        """By inner product."""
        return self._item_vectors.search(self.user_vectors(users), k, excluded, allowed)

    def similar(self, item: int, k: int, excluded: Bags, allowed: np.ndarray | None) -> TopItems:
        """By cosine."""
        query = self._item_vectors.at(np.array([item]), cosine=True)
        return self._item_vectors.search(query, k, excluded, allowed, cosine=True)

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """[users, dim]"""
        rows = self._scorer.with_histories(users.context, SharedBags(users.histories))
        inputs = self._scorer.user_input(rows, users.given)
        return self._scorer.towers.users(inputs.pooled, inputs.numbers).cpu().numpy()

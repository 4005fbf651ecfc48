"""Scores by inner product: a user's vector is made on request, and item vectors are stored."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from recommender.data.frame import Column, Frame, is_blank
from recommender.data.rows import EncodedRows
from recommender.log.histories import Events
from recommender.models.neural.layers import Tower
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.neural.serving import NetworkScorer, ServedWeights
from recommender.models.protocols import GivenVector
from recommender.store.segments import with_last_context
from recommender.store.version_data import VersionData


@dataclass(frozen=True)
class UserItemRows(EncodedRows):
    """Rows to score. `bags` has the slots of both towers, and `numbers` are the user tower's."""

    item_numbers: np.ndarray
    stored_item: np.ndarray
    """[rows]: the position of the item's stored vector, or -1 where the item tower must run."""


class VectorScorer(NetworkScorer):
    """Scores a user against an item's stored vector, unless the row overrides item features.

    A subclass defines how a history and a context become the user's vector.
    """

    def __init__(
        self, weights: ServedWeights, data: VersionData, pooler: FeaturePooler, item_tower: Tower
    ) -> None:
        """Take the `pooler` of the user tower. The item tower's is built here."""
        super().__init__(weights, data, pooler)
        assert data.catalogue is not None and data.histories is not None
        self.item_pooler = FeaturePooler(weights.tables, data.schema.item_features)
        self.item_tower = item_tower
        self.dim = item_tower.dim
        self.catalogue = data.catalogue
        self.histories = data.histories

    @abstractmethod
    def with_histories(
        self, context: EncodedRows, events: Events, user_of_row: np.ndarray | None = None
    ) -> EncodedRows:
        """Return the user tower's rows: the context with each user's history added.

        `user_of_row` has the meaning of `SharedBags.bag_of_row`.
        """

    @abstractmethod
    def user_input(self, rows: EncodedRows, given: Sequence[GivenVector]) -> NetworkInput:
        """Return the user tower's input for rows that `with_histories` has returned."""

    @abstractmethod
    def user_vectors(self, inputs: NetworkInput) -> Tensor:
        """Return the user vectors, [rows, dim], from the result of `user_input`."""

    def for_new_items(self, users: np.ndarray, histories: Bags) -> np.ndarray:
        """Return the user vectors, corrected for users whose history has only untrained items."""
        return users

    def user_columns(self) -> dict[str, list[int]]:
        """Return by name all the columns of the `pooled` that `user_input` returns."""
        return {name: self.pooler.pooled_columns(name) for name in self.pooler.spans}

    def encode(self, frame: Frame, given: Sequence[GivenVector] = ()) -> UserItemRows:
        stored_item = self._fill_in_items(frame, given)
        items = self.data.encode_items(frame)
        users = self._encode_users(frame)
        return UserItemRows(
            frame.size,
            users.bags | items.bags,
            users.numbers,
            items.numbers,
            stored_item,
            bag_of_row=users.bag_of_row | items.bag_of_row,
        )

    def network_input(self, rows: EncodedRows, given: Sequence[GivenVector] = ()) -> NetworkInput:
        """Return an input whose `pooled` is the user tower's input, then the item's vector."""
        assert isinstance(rows, UserItemRows) and self.weights.item_vectors is not None
        item_rows = EncodedRows(rows.size, rows.bags, rows.item_numbers, bag_of_row=rows.bag_of_row)
        items = self.item_pooler(item_rows, given)
        item_vectors = self.item_tower(items.pooled, items.numbers)
        is_stored = rows.stored_item >= 0
        stored_vectors = self.weights.item_vectors.at(rows.stored_item[is_stored])
        item_vectors[is_stored] = torch.from_numpy(stored_vectors).to(item_vectors.device)

        users = self.user_input(rows, given)
        unknown = users.unknown | {
            name: flags & ~is_stored for name, flags in items.unknown.items()
        }
        pruned = users.pruned | {name: flags & ~is_stored for name, flags in items.pruned.items()}
        pooled = torch.cat([users.pooled, item_vectors], 1)
        return NetworkInput(pooled, users.numbers, unknown, pruned)

    def input_columns(self) -> dict[str, list[int]]:
        """Return the columns by name. Item features share one vector, credited to the item."""
        columns = self.user_columns()
        user_width = sum(map(len, columns.values()))
        width = user_width + self.dim
        columns[str(self.data.schema.item)] = list(range(user_width, width))
        return self._with_number_columns(columns, width)

    def run_item_tower(self, positions: np.ndarray) -> np.ndarray:
        """Compute the items' vectors, [positions, dim], from their features."""
        inputs = self.item_pooler(self.data.encode_items(self.catalogue.frame(positions)))
        vectors: np.ndarray = self.item_tower(inputs.pooled, inputs.numbers).cpu().numpy()
        return vectors

    def items_by_popularity(self, count: int) -> EncodedRows:
        """Return the features of `count` items, drawn in proportion to their training counts."""
        counts = self.catalogue.train_counts
        drawn = np.random.default_rng(0).choice(len(counts), count, p=counts / counts.sum())
        return self.data.encode_items(self.catalogue.frame(drawn)).filled_out()

    def _encode_users(self, frame: Frame) -> EncodedRows:
        """Return the user tower's rows, reading each distinct user's history once."""
        users = frame.keys(str(self.data.schema.user))
        user_of_row = None  # all rows have the same user
        if len(users) > 1:
            users, user_of_row = np.unique(users, return_inverse=True)
        histories = self.data.log.histories(users)
        context = with_last_context(
            self.data.schema, self.data.encode_context(frame), histories, user_of_row
        )
        return self.with_histories(context, histories.events, user_of_row)

    def _fill_in_items(self, frame: Frame, given: Sequence[GivenVector]) -> np.ndarray:
        """Fill the frame's blanks from the catalogue, and return `UserItemRows.stored_item`."""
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
    """Return bool [size]: whether each row's given value is blank or equals the stored one.

    Each distinct given value is converted to text only once.
    """
    texts = [None if is_blank(value) else str(value) for value in given.values]
    pairs = zip(given.positions(size).tolist(), stored.positions(size).tolist(), strict=True)
    return np.array([texts[a] is None or texts[a] == stored.values[b] for a, b in pairs], bool)

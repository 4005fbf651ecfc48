"""Scores rows with a bundle. Evaluation, batch scoring and HTTP all use this."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY
from recommender.data.frame import Column, Frame, is_blank
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.inference.cost import CostModel
from recommender.inference.requests import GivenVector, RequestReader, Row
from recommender.inference.version import Bundle
from recommender.models.neural.linear import padded
from recommender.models.neural.pooling import FeaturePooler, NetworkInput
from recommender.models.two_tower.network import TwoTower
from recommender.store.side_tables import SideJoiner

ROWS_AT_ONCE = 8192


@dataclass(frozen=True, slots=True)
class Prediction:
    scores: list[float]
    unknown: list[list[str]]


def to_scores(schema: Schema, outputs: Tensor) -> np.ndarray:
    """A network's outputs in the task's units, as float64."""
    values = outputs.detach().cpu().numpy().astype(np.float64)
    if schema.task == "binary":
        return np.exp(-np.logaddexp(0, -values))
    return values * schema.label_deviation + schema.label_mean


class Predictor:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.schema = bundle, bundle.schema
        schema = self.schema
        self.reader = RequestReader(schema)
        self.join = SideJoiner(schema, bundle.sides, schema.feature_columns)
        retrieval = schema.task == "retrieval"
        self.pooler = FeaturePooler(schema.row_features, [schema.history_slot] if retrieval else [])
        self.item_pooler = FeaturePooler(schema.item_features)

    @cached_property
    def cost(self) -> CostModel:
        return CostModel(self.bundle)

    def predict(self, rows: Sequence[Row], context: Row | None = None) -> Prediction:
        inputs = self.request_inputs(rows, context)
        return Prediction(self.scores(inputs).tolist(), self.unknown(inputs))

    def unknown(self, inputs: NetworkInput) -> list[list[str]]:
        """Per row, the features that fell back."""
        unknown: list[list[str]] = [[] for _ in range(len(inputs.pooled))]
        for feature in self.schema.features:
            if feature.name in inputs.unknown:
                for row in inputs.unknown[feature.name].nonzero()[0].tolist():
                    unknown[row].append(feature.name)
        return unknown

    def request_inputs(self, rows: Sequence[Row], context: Row | None) -> NetworkInput:
        if not rows:
            one = self.request_inputs([{}], context)
            return NetworkInput(one.pooled[:0], one.numbers[:0], {})
        frame, given = self.reader.frame(rows, context)
        inputs = self.inputs(frame, given)
        self.reader.check(frame, rows, context)
        return inputs

    def scores(self, inputs: NetworkInput) -> np.ndarray:
        outputs = self.bundle.network(padded(inputs.pooled), padded(inputs.numbers))
        scores = to_scores(self.schema, outputs[: len(inputs.pooled)])
        if not np.isfinite(scores).all():
            raise InputError("these vectors or weights are too large to give a score.", "rows")
        return scores

    def encode(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.row_features, self.join(frame))

    def inputs(self, frame: Frame, given: Sequence[GivenVector] = ()) -> NetworkInput:
        """What the network takes. Unreadable values are left in the frame's `problems`."""
        if self.schema.task != "retrieval":
            return self.pooler(self.bundle.tables, self.encode(frame), given)
        items, unknown = self._item_vectors(frame, given)
        histories, history_of_row = self._stored_histories(frame)
        users = self.user_inputs(self.encode(frame), histories, given, history_of_row)
        return NetworkInput(
            torch.cat([users.pooled, items], 1), users.numbers, users.unknown | unknown
        )

    def user_inputs(
        self,
        rows: EncodedRows,
        histories: Bags,
        given: Sequence[GivenVector] = (),
        history_of_row: np.ndarray | None = None,
    ) -> NetworkInput:
        """For a two-tower model. `histories` holds item keys."""
        slot = self.schema.history_slot.name
        rows = rows.with_bags(slot, histories.or_else(MISSING_KEY), history_of_row)
        inputs = self.pooler(self.bundle.tables, rows, given)
        inputs.pooled = self.towers.with_unit_history(inputs.pooled)
        return inputs

    def user_vectors(
        self, rows: EncodedRows, histories: Bags, given: Sequence[GivenVector] = ()
    ) -> np.ndarray:
        inputs = self.user_inputs(rows, histories, given)
        return self.towers.users(inputs.pooled, inputs.numbers).cpu().numpy()

    def encode_items(self, frame: Frame) -> EncodedRows:
        return encode(self.schema, self.schema.item_features, self.join(frame))

    def item_inputs(self, frame: Frame, given: Sequence[GivenVector] = ()) -> NetworkInput:
        return self.item_pooler(self.bundle.tables, self.encode_items(frame), given)

    @property
    def towers(self) -> TwoTower:
        assert isinstance(self.bundle.network, TwoTower)
        return self.bundle.network

    def _stored_histories(self, frame: Frame) -> tuple[Bags, np.ndarray | None]:
        """Each distinct user's item keys, and whose each row has. One user stands for all rows."""
        histories, catalogue = self.bundle.histories, self.bundle.catalogue
        assert histories and catalogue and self.schema.user
        users = histories.find(frame.keys(self.schema.user))
        user_of_row = None
        if len(users) > 1:
            users, user_of_row = np.unique(users, return_inverse=True)
        bags = histories.of(users)
        return bags.with_ids(catalogue.keys[bags.ids]), user_of_row

    def _item_vectors(
        self, frame: Frame, given: Sequence[GivenVector]
    ) -> tuple[Tensor, dict[str, np.ndarray]]:
        """The stored vector, as `recommend` uses, unless a row describes its item anew."""
        catalogue, stored, item = self.bundle.catalogue, self.bundle.vectors, self.schema.item
        assert catalogue and stored and item
        positions = np.broadcast_to(catalogue.find(frame.keys(item)), frame.size)
        as_stored = positions >= 0
        described = self.join(catalogue.frame(positions))
        for name in {column for f in self.schema.item_features for column in f.columns} - {item}:
            own, usual = frame.column(name), described.column(name)
            as_stored &= _blank_or_equal(own, usual, frame.size)
            frame.set(name, own.or_else(usual, frame.size))
        for vector in given:
            as_stored[vector.rows] &= not self.schema.by_name[vector.feature].of_item
        inputs = self.item_inputs(frame, given)
        vectors = self.towers.item(inputs.pooled, inputs.numbers)
        vectors[as_stored] = torch.from_numpy(stored.at(positions[as_stored])).to(vectors.device)
        return vectors, {name: missed & ~as_stored for name, missed in inputs.unknown.items()}


def _blank_or_equal(given: Column, stored: Column, size: int) -> np.ndarray:
    """bool [size]. Each given value is made text once, however many rows have it."""
    texts = [None if is_blank(value) else str(value) for value in given.values]
    pairs = zip(given.positions(size).tolist(), stored.positions(size).tolist(), strict=True)
    return np.array([texts[a] is None or texts[a] == stored.values[b] for a, b in pairs], bool)

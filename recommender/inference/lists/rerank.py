"""Reranks a retriever's best items with a second model, of the binary or regression task."""

from dataclasses import replace

import numpy as np

from embeddings.keys import keys_of
from recommender.data.frame import fold
from recommender.errors import InputError
from recommender.features.encoding import unreadable_values
from recommender.features.schema import Schema
from recommender.inference.lists.objective import objective_weights
from recommender.inference.predict import Predictor
from recommender.inference.query import UserQuery
from recommender.inference.requests import Row
from recommender.store.live_log import Fields
from recommender.store.version_data import VersionData

_RERANKED = 200


def reranked_count(k: int) -> int:
    """Return how many of the best candidates the second model reranks."""
    return max(_RERANKED, 2 * k)


class Reranker:
    """Scores candidates for one request. Each model gets the context columns that it knows."""

    def __init__(self, data: VersionData, ranker: Predictor, user: UserQuery) -> None:
        """Split the request's context between the models. `data` belongs to the retrieval model."""
        if not (ranker.schema.has_label and ranker.schema.has_catalogue):
            message = "must be a binary or regression model with `user` and `item`."
            raise InputError(message, "rerank")
        self._data = data
        self._ranker = ranker

        our_columns = data.schema.spellings
        ranker_columns = ranker.schema.spellings
        our_context = {}
        ranker_context = {}
        for name, value in (user.context or {}).items():
            if fold(name) in ranker_columns:
                ranker_context[name] = value
            if fold(name) in our_columns or fold(name) not in ranker_columns:
                our_context[name] = value
        self._context = with_user(ranker_context, str(ranker.schema.user), user.user)
        self._objective = objective_weights(ranker.schema, user.objective)
        self.has_objective = self._objective is not None
        history = keys_of(user.history)
        assert ranker.served.data.catalogue is not None
        self._just_had = history[ranker.served.data.catalogue.find(history) >= 0]
        self.for_retriever = replace(user, context=our_context, objective=None)
        """The retriever's query. Keys that neither model knows stay in it, to be rejected."""

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        catalogue = self._data.catalogue
        assert catalogue is not None
        live = self._data.live_item_fields(catalogue.keys[positions])
        rows = _item_rows(self._ranker, catalogue.ids(positions), live)
        scorer = self._ranker.served.scorer
        scored = scorer.score(*self._ranker.encode(scorer, rows, self._context, self._just_had))
        if self._objective is None:
            return scored.scores
        return np.asarray(scored.by_target @ self._objective)


def _item_rows(ranker: Predictor, ids: list[str | None], live: list[Fields | None]) -> list[Row]:
    """Return a row per item from the ranker's catalogue, overridden by the `live` fields.

    The live fields are those of the retrieval model.
    """
    catalogue = ranker.served.data.catalogue
    assert catalogue is not None
    rows: list[dict[str, object]] = [{} for _ in ids]
    frame = catalogue.frame(catalogue.find(keys_of(ids)))
    for name in frame.columns:
        for row, value in zip(rows, frame.texts(name), strict=True):
            row[name] = value
    if any(live):
        for row, fields in zip(rows, _as_item_features(ranker.schema, live), strict=True):
            row.update(fields)
    return [row | {str(ranker.schema.item): id} for row, id in zip(rows, ids, strict=True)]


def _as_item_features(schema: Schema, live: list[Fields | None]) -> list[Fields]:
    """Return those of another model's live fields that this schema uses and can parse."""
    columns = {fold(name): name for feature in schema.item_features for name in feature.columns}
    spellings = {name: columns.get(fold(name)) for name in set().union(*filter(None, live))}
    rows: list[Fields] = [{} for _ in live]
    for row, fields in zip(rows, live, strict=True):
        for name, value in (fields or {}).items():
            spelling = spellings[name]
            if spelling and value:
                row[spelling] = value
    for number, name, _ in unreadable_values(schema, rows):
        rows[number].pop(name, None)
    return rows


def with_user(context: Row, column: str, user: object) -> Row:
    if user is None:
        return context
    others = {name: value for name, value in context.items() if fold(name) != fold(column)}
    return others | {column: user}

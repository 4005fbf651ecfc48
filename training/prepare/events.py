"""Reads what a chunk's rows say of their events: when, of what type, and in which basket."""

from dataclasses import dataclass

import numpy as np

from embeddings.keys import MISSING_KEY, canonical_id, mix
from recommender.config.events import EventColumn
from recommender.config.job import JobSpec
from recommender.data.event_names import DEFAULT_WEIGHTS
from recommender.data.frame import Frame
from recommender.data.values import parse_finite, parse_number, parse_weight
from recommender.errors import suggest
from recommender.features.schema import Schema
from recommender.store.histories import SEEN_ONLY
from training.prepare.recorded_events import DEFAULT_TYPE, has_default_types

_LINE_BITS = 40


@dataclass(frozen=True)
class EventColumns:
    """Every array is [rows], and None where the job lacks the key that it follows from."""

    places: np.ndarray
    """int64, rising through the files. It orders the rows that have equal times."""
    times: np.ndarray | None
    weights: np.ndarray | None
    """`weight` times that of the `event`, or `SEEN_ONLY`."""
    types: np.ndarray | None
    baskets: np.ndarray | None
    """These two are keys. A row without a basket has one to itself."""


class EventReader:
    """Values that cannot be read are left in the frame's `problems`."""

    def __init__(self, spec: JobSpec, schema: Schema) -> None:
        self._spec = spec
        self._schema = schema

    def __call__(
        self, frame: Frame, file_number: int, lines: np.ndarray, is_train: bool
    ) -> EventColumns:
        spec = self._spec
        places = file_number << _LINE_BITS | lines
        weights = self._weights(frame, is_train)
        types = None
        if spec.event or has_default_types(spec):
            types = frame.role_keys(spec.event.column if spec.event else DEFAULT_TYPE)
            type_weights = _type_weights(frame, spec.event)
            weights = type_weights if weights is None else weights * type_weights
            weights = np.where(type_weights > 0, weights, SEEN_ONLY).astype(np.float32)
        baskets = None
        if spec.basket:
            baskets = frame.keys(spec.basket)
            baskets = np.where(baskets == MISSING_KEY, mix(places).view(np.int64), baskets)
        return EventColumns(places, self._times(frame, is_train), weights, types, baskets)

    def _weights(self, frame: Frame, is_train: bool) -> np.ndarray | None:
        if self._spec.weight is None:
            return None
        # Held-out files need not have the column, and only a refit has a use for it.
        if not (is_train or (self._spec.refits and self._spec.weight.column in frame.columns)):
            return np.ones(frame.size, np.float32)
        return frame.numbers(self._spec.weight.column, self._weight).astype(np.float32)

    def _weight(self, value: object) -> float:
        try:
            parse_number(value)
        except ValueError as error:
            if self._schema.has_label:
                raise
            raise ValueError(f"{error}; weigh types of event with `event.weights`") from None
        return parse_weight(value)

    def _times(self, frame: Frame, is_train: bool) -> np.ndarray | None:
        column = self._spec.order_column
        if column is None or not (is_train or self._spec.has_time_or_order):
            return None
        if self._spec.order:
            return frame.numbers(column, parse_finite)
        times = frame.numbers(column, self._schema.time_reader(column))
        reason = f"the time is missing, and {'`time`' if self._spec.time else 'the split'} needs it"
        for row in np.flatnonzero(np.isnan(times)).tolist():
            frame.problems.setdefault(row, (column, reason))
        return times


def _type_weights(frame: Frame, event: EventColumn | None) -> np.ndarray:
    if event is None:
        return frame.numbers(DEFAULT_TYPE, lambda name: DEFAULT_WEIGHTS.get(name, 1.0))

    def weight(value: object) -> float:
        name = canonical_id(value)
        if name is None:
            raise ValueError("is blank, and `event` needs a type")
        if name not in event.weights:
            raise ValueError(f"has no weight in `event.weights`. {suggest(name, event.weights)}")
        return event.weights[name]

    return frame.numbers(event.column, weight)

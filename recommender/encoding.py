"""The one encoder. Training, evaluation, batch scoring and HTTP all come through here."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, tzinfo
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, id_key
from recommender.frame import Frame
from recommender.rows import Rows
from recommender.schema import Feature, Schema, numbers_of
from recommender.values import parse_finite, parse_list, parse_number, parse_time

_MAX_DEVIATIONS = 8.0
_MAX_ID_WEIGHT = 1e6
_CLOCK_KEYS = np.array([*map(id_key, range(24)), MISSING_KEY])


def encode(schema: Schema, features: Sequence[Feature], frame: Frame) -> Rows:
    """Bags of keys, and `numbers` [size, number features] as signed logarithms or NaN.

    A slot has one bag when its column stands for every row.
    """
    bags: dict[str, Bags] = {}
    numbers = []
    for feature in features:
        if feature.type == "id":
            bags[feature.name] = Bags(frame.keys(feature.name))
        elif feature.type == "ids":
            bags[feature.name] = _list_bags(feature, frame)
        elif feature.type == "time":
            names = [slot.name for slot in feature.slots]
            bags.update(zip(names, _time_bags(schema, feature, frame), strict=True))
        else:
            numbers.append(frame.numbers(feature.name, _signed_log))
    matrix = np.array(numbers, np.float32).reshape(len(numbers), frame.size).T
    return Rows(frame.size, bags, {"numbers": matrix})


def _signed_log(value: object) -> float:
    """Counts and prices span orders of magnitude. An infinity counts as missing."""
    number = parse_number(value)
    return math.copysign(math.log1p(abs(number)), number) if math.isfinite(number) else math.nan


class NumberScaler:
    """Signed logarithms to network input [rows, 2 * features]: standard scores, missing flags."""

    def __init__(self, features: list[Feature]) -> None:
        self._mean = np.array([f.mean for f in numbers_of(features)], np.float32)
        self._deviation = np.array([f.deviation for f in numbers_of(features)], np.float32)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        if not len(self._mean):
            return np.empty((len(numbers), 0), np.float32)
        missing = np.isnan(numbers)
        scores = ((numbers - self._mean) / self._deviation).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        scores[missing] = 0
        return np.concatenate([scores, missing], axis=1, dtype=np.float32)


@lru_cache(maxsize=1 << 14)
def _short_list_keys(text: str, separator: str) -> tuple[int, ...]:
    return tuple(map(id_key, parse_list(text, separator)))


def _list_keys(separator: str, value: object) -> Sequence[int]:
    # Short lists, such as genres, come again and again from side tables.
    if isinstance(value, str) and len(value) < 100:
        return _short_list_keys(value, separator)
    return [id_key(member) for member in parse_list(value, separator)]


def _list_weights(separator: str, value: object) -> list[float]:
    weights = [parse_finite(member) for member in parse_list(value, separator)]
    if any(abs(weight) > _MAX_ID_WEIGHT for weight in weights):
        raise ValueError(f"holds a weight above {_MAX_ID_WEIGHT:g}")
    return weights


def _list_bags(feature: Feature, frame: Frame) -> Bags:
    lists = frame.parse(feature.name, partial(_list_keys, feature.separator), ())
    if feature.weights is None:
        return frame.bags(feature.name, Bags.of(lists).or_else(MISSING_KEY))
    given = frame.parse(feature.weights, partial(_list_weights, feature.separator), [])
    values = np.array([weight for weights in given for weight in weights], np.float32)
    places = Bags.of([range(len(weights)) for weights in given])
    weights = Bags(values, places.offsets).take(frame.column(feature.weights).positions(frame.size))
    bags = Bags.of(lists).take(frame.column(feature.name).positions(frame.size))
    fits = weights.lengths == bags.lengths
    for row in np.flatnonzero(~fits & (weights.lengths > 0)).tolist():
        counts = f"{weights.lengths[row]} weights for the {bags.lengths[row]} ids"
        frame.problems.setdefault(row, (feature.weights, f"there are {counts} of {feature.name}"))
    per_id = np.ones(len(bags.ids), np.float32)  # ids that come without weights weigh 1
    per_id[fits[bags.owners]] = weights.ids[fits[weights.owners]]
    return Bags(bags.ids, bags.offsets, per_id).or_else(MISSING_KEY)


def _zone(schema: Schema, column: str) -> tzinfo:
    feature = schema.by_name.get(column)
    return ZoneInfo(feature.timezone) if feature and feature.timezone != "UTC" else UTC


def time_reader(schema: Schema, column: str) -> Callable[[Any], float]:
    return partial(parse_time, form=schema.time_formats.get(column), zone=_zone(schema, column))


def _time_bags(schema: Schema, feature: Feature, frame: Frame) -> list[Bags]:
    seconds = np.array(frame.parse(feature.name, time_reader(schema, feature.name), math.nan))
    missing = np.isnan(seconds)
    seconds[missing] = 0
    if (zone := _zone(schema, feature.name)) is not UTC:
        moments = (datetime.fromtimestamp(second, zone) for second in seconds.tolist())
        seconds += [offset.total_seconds() if (offset := m.utcoffset()) else 0 for m in moments]
    hours = (seconds // 3600).astype(np.int64)
    weekday = (hours // 24 + 3) % 7  # 1970 began on a Thursday; Monday is 0
    spread = frame.column(feature.name).spread
    return [Bags(spread(_CLOCK_KEYS[np.where(missing, -1, n)])) for n in (hours % 24, weekday)]

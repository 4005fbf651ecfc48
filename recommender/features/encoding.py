"""The one encoder. Training, evaluation, batch scoring and HTTP all come through here."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, tzinfo
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from embeddings.bags import Bags, offsets_of
from embeddings.keys import MISSING_KEY, id_key
from recommender.data.frame import Frame, distinct_pairs
from recommender.data.rows import EncodedRows
from recommender.data.values import parse_finite, parse_list, parse_number, parse_time
from recommender.features.schema import Feature, Schema, numbers_of

_MAX_DEVIATIONS = 8.0
_MAX_ID_WEIGHT = 1e6
_CLOCK_KEYS = np.array([*map(id_key, range(24)), MISSING_KEY])
# Distinct bags, and which of them each row has. Without that, a bag a row or one for all.
_SharedBags = tuple[Bags, np.ndarray | None]


def encode(schema: Schema, features: Sequence[Feature], frame: Frame) -> EncodedRows:
    """Bags of keys, and `numbers` [size, number features] as signed logarithms or NaN.

    Rows that have one value share its bag, however long that is: see `EncodedRows`.
    """
    bags: dict[str, Bags] = {}
    lists: dict[str, _SharedBags] = {}
    numbers = []
    for feature in features:
        if feature.type == "id":
            bags[feature.name] = Bags(frame.keys(feature.name))
        elif feature.type == "ids":
            lists[feature.name] = _list_bags(feature, frame)
            bags[feature.name] = lists[feature.name][0]  # so that the slots keep their order
        elif feature.type == "time":
            names = [slot.name for slot in feature.slots]
            bags.update(zip(names, _time_bags(schema, feature, frame), strict=True))
        else:
            numbers.append(frame.numbers(feature.name, _signed_log))
    matrix = np.array(numbers, np.float32).reshape(len(numbers), frame.size).T
    rows = EncodedRows(frame.size, bags, {"numbers": matrix})
    for name, (distinct, bag_numbers) in lists.items():
        rows = rows.with_bags(name, distinct, bag_numbers)
    return rows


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


def _list_bags(feature: Feature, frame: Frame) -> _SharedBags:
    lists = Bags.of(frame.parse(feature.name, partial(_list_keys, feature.separator), ()))
    column = frame.column(feature.name)
    if feature.weights is not None:
        return _weighted_bags(feature, frame, lists)
    if column.index is not None and len(column) == 1:  # one row, or one value for every row
        return lists.take(column.index).or_else(MISSING_KEY), None
    return lists.or_else(MISSING_KEY), column.index


def _weighted_bags(feature: Feature, frame: Frame, lists: Bags) -> _SharedBags:
    """A bag for each distinct pair of a list and its weights. Ids without weights weigh 1."""
    assert feature.weights is not None
    given = frame.parse(feature.weights, partial(_list_weights, feature.separator), [])
    given.append([])  # for rows whose own weights do not count
    weights = Bags(
        np.array([weight for own in given for weight in own], np.float32),
        offsets_of(np.array([len(own) for own in given])),
    )
    list_of_row = frame.column(feature.name).positions(frame.size)
    weights_of_row = frame.column(feature.weights).positions(frame.size)
    id_counts = lists.lengths[list_of_row]
    weight_counts = weights.lengths[weights_of_row]
    fits = id_counts == weight_counts
    for row in np.flatnonzero(~fits & (weight_counts > 0)).tolist():
        counts = f"{weight_counts[row]} weights for the {id_counts[row]} ids"
        frame.problems.setdefault(row, (feature.weights, f"there are {counts} of {feature.name}"))

    weights_of_row = np.where(fits, weights_of_row, len(given) - 1)
    list_of_pair, weights_of_pair, pair_of_row = distinct_pairs(list_of_row, weights_of_row)
    bags = lists.take(list_of_pair)
    weights = weights.take(weights_of_pair)
    per_id = np.ones(len(bags.ids), np.float32)
    per_id[(weights.lengths > 0)[bags.owners]] = weights.ids
    return Bags(bags.ids, bags.offsets, per_id).or_else(MISSING_KEY), pair_of_row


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

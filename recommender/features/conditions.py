"""Evaluates filters and labels, which are both conditions on a column's values."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from embeddings.keys import canonical_id, keys_of
from recommender.config.filters import Condition
from recommender.data.event_names import FAILED, SHOWN, UNDO, kind_of
from recommender.data.frame import Column, Frame, is_blank
from recommender.data.values import (
    is_relative_time,
    parse_binary,
    parse_bound,
    parse_finite,
    parse_list,
    parse_number,
    with_decimal_point,
)
from recommender.features.schema import Schema, Target

_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def compares_times(condition: Condition) -> bool:
    for bound in (condition.at_least, condition.at_most):
        if bound is not None:
            _, is_time = parse_bound(bound)
            if is_time:
                return True
    return False


def is_missing(value: object) -> bool:
    return is_blank(value) or value == "[]"


def passes(schema: Schema, condition: Condition, frame: Frame) -> np.ndarray:
    """Return whether each row passes the condition, bool [rows]."""
    name = condition.column
    passing = np.ones(frame.size, bool)
    if condition.missing is not None:
        passing &= frame.numbers(name, is_missing) == condition.missing
    if condition.among is not None:
        passing &= frame.numbers(name, _membership(schema, condition, condition.among)) == 1
    if condition.not_in is not None:
        passing &= frame.numbers(name, _membership(schema, condition, condition.not_in)) == 0
    if not condition.has_bounds:
        return passing

    read: Callable[[Any], float] = parse_number
    if compares_times(condition) or schema.value_kind(name) == "time":
        read = schema.time_reader(name)
    return np.asarray(passing & is_within(frame.numbers(name, read), condition, read))


def is_within(
    numbers: np.ndarray, condition: Condition, read: Callable[[Any], float]
) -> np.ndarray:
    """Return whether each number is within the bounds. `read` is the column's parser."""
    passing = np.ones(len(numbers), bool)
    if condition.at_least is not None:
        passing &= numbers >= _limit(condition.at_least, read)
    most = condition.at_most
    if isinstance(most, str) and _ISO_DAY.fullmatch(most):
        most += "T23:59:59.999"  # a date as an upper bound includes that day
    if most is not None:
        passing &= numbers <= _limit(most, read)
    return passing


def _limit(bound: float | str, read: Callable[[Any], float]) -> float:
    """Parse a bound as its column is, so that a time without an offset is in the column's zone."""
    with suppress(ValueError):
        limit = math.nan if is_relative_time(bound) else read(bound)
        if not math.isnan(limit):  # a time column may read 0 as missing
            return limit
    limit, _ = parse_bound(bound)
    return limit


def _membership(schema: Schema, condition: Condition, values: list[Any]) -> Callable[[Any], float]:
    name = condition.column
    separator = condition.separator or schema.separator(name)
    if separator is not None:
        # A list is among the values when one of its members is.
        ids = set(values)
        return lambda value: not ids.isdisjoint(map(canonical_id, parse_list(value, separator)))
    normalize = plain_id if schema.value_kind(name) == "id" else plain_value
    wanted = set(map(normalize, values))
    return lambda value: normalize(value) in wanted


def plain_id(value: object) -> str | None:
    """Return the id that a condition compares. `TRUE`, `true` and JSON's true are all equal."""
    text = canonical_id(value)
    return text.casefold() if text and text.casefold() in ("true", "false") else text


def plain_value(value: object) -> str | None:
    """Return `plain_id`, but with `2.50` and `2,5` as `2.5`. Use it for all but id features."""
    text = plain_id(value)
    if text and ("." in text or "," in text):
        try:
            return canonical_id(float(with_decimal_point(text, None)))
        except ValueError:
            pass
    return text


def labels(schema: Schema, frame: Frame) -> np.ndarray:
    """Return the labels, float32 [rows, targets]. A blank is NaN, and only `labels` allows it."""
    columns = [_labels_of(schema, target, frame) for target in schema.targets]
    return np.stack(columns, axis=1, dtype=np.float32)


def are_positive_types(schema: Schema, types: Sequence[str | None]) -> np.ndarray:
    """Return whether each event type is a positive value of the binary main label.

    A type that is not a value of the label counts as positive, unless its name means an impression,
    a failure or an undo such as a refund.
    """
    given = main_labels(schema, types)
    by_name = [kind_of(name) not in (UNDO, SHOWN, FAILED) for name in types]
    return np.where(np.isnan(given), by_name, given > 0)


def main_labels(schema: Schema, types: Sequence[str | None]) -> np.ndarray:
    """Return each event type as a value of the main label, or NaN if it is not such a value."""
    frame = Frame(len(types), {schema.label_columns[0]: Column(list(types))})
    values = _labels_of(schema, schema.targets[0], frame)
    return np.where(np.array([name is None for name in types], bool), np.nan, values)


def label_type_keys(schema: Schema, types: Sequence[str | None]) -> np.ndarray:
    """Return the keys by which count features distinguish the values of a binary main label.

    A row's label value, a live event's `type` and a count's `event` are all converted here. For a
    0/1 label, `1`, `true` and `click` get one key, and `0` and `impression` another.
    """
    label = schema.targets[0].label

    def name_of(name: str | None, is_positive: bool) -> str | None:
        if not is_positive and kind_of(name) in (UNDO, SHOWN):
            return kind_of(name)
        if not label.is_test:
            return "1" if is_positive else SHOWN
        return plain_value(label.among[0] if name is None and label.among else name)

    return keys_of(list(map(name_of, types, are_positive_types(schema, types).tolist())))


def _labels_of(schema: Schema, target: Target, frame: Frame) -> np.ndarray:
    label = target.label
    read: Callable[[Any], float] = parse_finite
    if not label.is_test:
        read = parse_binary if target.task == "binary" else parse_finite
    elif not label.has_bounds:
        read = _any_value
    elif compares_times(label):
        read = _present
    if target.name and label.missing is None:
        read = partial(_unless_blank, read)
    # Parse the values even for a condition. An unreadable value must be reported as a bad row, and
    # not just fail the condition.
    values = frame.numbers(label.column, read)
    if not label.is_test:
        return values
    return np.where(np.isnan(values), np.nan, passes(schema, label, frame))


def _unless_blank(read: Callable[[Any], float], value: object) -> float:
    return math.nan if is_blank(value) else read(value)


def _any_value(value: object) -> float:
    return 1.0


def _present(value: object) -> float:
    if is_blank(value):
        raise ValueError("is missing, and a row needs a label")
    return 1.0

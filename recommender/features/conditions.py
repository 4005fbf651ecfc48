"""Filters and labels: tests of a column's values."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from embeddings.keys import canonical_id
from recommender.config.job import Condition
from recommender.data.frame import Frame, is_blank
from recommender.data.values import (
    parse_binary,
    parse_bound,
    parse_finite,
    parse_list,
    parse_number,
    with_decimal_point,
)
from recommender.features.schema import Schema


def compares_times(condition: Condition) -> bool:
    for bound in (condition.at_least, condition.at_most):
        if bound is not None:
            _, is_time = parse_bound(bound)
            if is_time:
                return True
    return False


def passes(schema: Schema, condition: Condition, frame: Frame) -> np.ndarray:
    """bool [rows]"""
    name = condition.column
    passing = np.ones(frame.size, bool)
    if condition.among is not None:
        passing &= frame.numbers(name, _membership(schema, condition, condition.among)) == 1
    if condition.not_in is not None:
        passing &= frame.numbers(name, _membership(schema, condition, condition.not_in)) == 0
    if not condition.has_bounds:
        return passing

    read: Callable[[Any], float] = parse_number
    if compares_times(condition) or schema.value_kind(name) == "time":
        read = schema.time_reader(name)
    numbers = frame.numbers(name, read)
    if condition.at_least is not None:
        passing &= numbers >= _limit(condition.at_least, read)
    if condition.at_most is not None:
        passing &= numbers <= _limit(condition.at_most, read)
    return passing


def _limit(bound: float | str, read: Callable[[Any], float]) -> float:
    """Read as its column is, so that a time without an offset is in the column's zone."""
    with suppress(ValueError):
        limit = read(bound)
        if not math.isnan(limit):  # as 0 is, among times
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
    normalize = canonical_id if schema.value_kind(name) == "id" else plain_value
    wanted = set(map(normalize, values))
    return lambda value: normalize(value) in wanted


def plain_value(value: object) -> str | None:
    """Outside id features, `2.50` and `2,5` are `2.5`, and `TRUE` is `true`."""
    text = canonical_id(value)
    if text and text.casefold() in ("true", "false"):
        return text.casefold()
    if text and ("." in text or "," in text):
        try:
            return canonical_id(float(with_decimal_point(text, None)))
        except ValueError:
            pass
    return text


def labels(schema: Schema, frame: Frame) -> np.ndarray:
    """float32 [rows]"""
    label = schema.label
    assert label is not None
    if not label.is_test:
        read = parse_binary if schema.task == "binary" else parse_finite
        return frame.numbers(label.column, read).astype(np.float32)
    if label.has_bounds:
        # A missing value would merely fail the test. Parsing it notes the row as a bad one.
        frame.parse(label.column, _present if compares_times(label) else parse_finite, 0.0)
    return passes(schema, label, frame).astype(np.float32)


def _present(value: object) -> float:
    if is_blank(value):
        raise ValueError("is missing, and a row needs a label")
    return 1.0

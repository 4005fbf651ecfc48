"""Filters and labels: tests of a column's values."""

from collections.abc import Callable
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
from recommender.features.encoding import time_reader
from recommender.features.schema import Schema


def compares_times(condition: Condition) -> bool:
    bounds = (condition.at_least, condition.at_most)
    return any(bound is not None and parse_bound(bound)[1] for bound in bounds)


def passes(schema: Schema, condition: Condition, frame: Frame) -> np.ndarray:
    """bool [size]"""
    name, result = condition.column, np.ones(frame.size, bool)
    for wanted, values in ((True, condition.among), (False, condition.not_in)):
        if values is not None:
            result &= frame.numbers(name, _membership(schema, name, values)) == wanted
    if condition.at_least is None and condition.at_most is None:
        return result
    feature = schema.by_name.get(name)
    is_time = compares_times(condition) or (feature is not None and feature.type == "time")
    read = time_reader(schema, name) if is_time else parse_number
    numbers = frame.numbers(name, read)
    if condition.at_least is not None:
        result &= numbers >= _limit(condition.at_least, read)
    if condition.at_most is not None:
        result &= numbers <= _limit(condition.at_most, read)
    return result


def _limit(bound: float | str, read: Callable[[Any], float]) -> float:
    """Read as its column is, so that a time without an offset is in the column's zone."""
    try:
        return read(bound)
    except ValueError:
        return parse_bound(bound)[0]


def _membership(schema: Schema, name: str, values: list[Any]) -> Callable[[Any], float]:
    feature = schema.by_name.get(name)
    if feature and feature.type == "ids":
        # A list is among the values when one of its members is.
        wanted = set(values)
        return lambda v: any(canonical_id(m) in wanted for m in parse_list(v, feature.separator))
    form = canonical_id if feature and feature.type == "id" else _plain_decimal
    wanted = set(map(form, values))
    return lambda value: form(value) in wanted


def _plain_decimal(value: object) -> str | None:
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
    """float32 [size]"""
    label = schema.label
    assert label is not None
    if not label.is_test:
        read = parse_binary if schema.task == "binary" else parse_finite
        return frame.numbers(label.column, read).astype(np.float32)
    if label.at_least is not None or label.at_most is not None:
        frame.parse(label.column, _present if compares_times(label) else parse_finite, 0.0)
    return passes(schema, label, frame).astype(np.float32)


def _present(value: object) -> float:
    if is_blank(value):
        raise ValueError("is missing, and a row needs a label")
    return 1.0

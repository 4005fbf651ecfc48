"""Encodes a frame as model input. Training, evaluation, batch scoring and HTTP all use this."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recommender.data.frame import Column, Frame
from recommender.data.rows import EncodedRows, no_numbers
from recommender.features.encoder import Feature
from recommender.features.schema import Schema

_MAX_DEVIATIONS = 8.0


def encode(schema: Schema, features: Sequence[Feature], frame: Frame) -> EncodedRows:
    """Encode the frame's rows. Rows with the same value may share a bag: see `EncodedRows`."""
    bags = {}
    bag_of_row = {}
    columns = []
    for feature in features:
        encoded = feature.encode_bags(frame, schema.time_formats)
        for slot, shared in zip(feature.slots, encoded, strict=True):
            shared = shared.unshared_if_small()
            bags[slot.name] = shared.bags
            if shared.bag_of_row is not None:
                bag_of_row[slot.name] = shared.bag_of_row
        columns += feature.encode_numbers(frame)
    numbers = np.array(columns, np.float32).reshape(len(columns), frame.size).T
    return EncodedRows(frame.size, bags, numbers, bag_of_row=bag_of_row)


def unreadable_values(
    schema: Schema, rows: Sequence[Mapping[str, object]]
) -> Iterator[tuple[int, str, str]]:
    """Yield the row number, the column and the reason for each value that its feature refuses."""
    present = set().union(*rows)
    for feature in schema.features:
        if feature.name in present and feature.value_kind != "id":  # any text is an id
            columns = {name: Column([row.get(name) for row in rows]) for name in feature.columns}
            frame = Frame(len(rows), columns)
            encode(schema, [feature], frame)
            for number, (name, reason) in frame.problems.items():
                yield number, name, reason


class NumberScaler:
    """Scales numbers [rows, columns] to [rows, 2 * columns]: z-scores, then missing flags."""

    def __init__(self, features: Sequence[Feature]) -> None:
        columns = [column for feature in features for column in feature.statistics]
        self._mean = np.array([column.mean for column in columns], np.float32)
        self._deviation = np.array([column.deviation for column in columns], np.float32)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        if not len(self._mean):
            return no_numbers(len(numbers))
        is_missing = np.isnan(numbers)
        scores = ((numbers - self._mean) / self._deviation).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        scores[is_missing] = 0
        return np.concatenate([scores, is_missing], axis=1, dtype=np.float32)

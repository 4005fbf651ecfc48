"""The `number` type: one column of the network's dense input."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from recommender.data.frame import Frame
from recommender.data.values import parse_number
from recommender.features.encoder import ColumnStatistics, FeatureEncoder, FeatureSettings


class NumberSettings(FeatureSettings):
    """The mean and deviation of the number's signed logarithm, over the training rows."""

    mean: float = 0.0
    deviation: float = 1.0


class NumberEncoder(FeatureEncoder[NumberSettings]):
    """Encodes x as sign(x) * log(1 + |x|), because counts and prices span orders of magnitude."""

    type_name = "number"
    value_kind = "number"
    Settings = NumberSettings

    @property
    def statistics(self) -> list[ColumnStatistics]:
        return [ColumnStatistics(self.settings.mean, self.settings.deviation)]

    def with_statistics(self, statistics: Sequence[ColumnStatistics]) -> Self:
        (column,) = statistics
        settings = NumberSettings(mean=column.mean, deviation=column.deviation)
        return type(self)(self.name, settings, self.of_item)

    def encode_numbers(self, frame: Frame) -> list[np.ndarray]:
        numbers = frame.numbers(self.name, parse_number)
        logarithms = np.copysign(np.log1p(np.abs(numbers)), numbers)
        logarithms[np.isinf(logarithms)] = np.nan  # an infinity counts as missing
        return [logarithms]

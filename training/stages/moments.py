"""Running sums that give the mean, standard deviation and range of numeric columns."""

from dataclasses import dataclass

import numpy as np

from embeddings.tensorfile import chunks
from recommender.features.encoder import ColumnStatistics


@dataclass(frozen=True)
class Moments:
    """Per-column sums that skip NaN values. Every array is [columns]. Instances can be added."""

    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @staticmethod
    def of(values: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        """Return the moments of `values`, [rows, columns], with optional `weights`, [rows]."""
        count, total, squares = np.zeros((3, values.shape[1]))
        for rows in chunks(*values.shape):  # a catalogue's vectors may be gigabytes
            is_known = ~np.isnan(values[rows])
            known = np.where(is_known, values[rows], np.float64(0))
            factors = np.ones(len(known)) if weights is None else weights[rows].astype(np.float64)
            count += factors @ is_known
            total += factors @ known
            squares += factors @ known**2
        least = np.fmin.reduce(values, initial=np.inf)
        return Moments(count, total, squares, least, np.fmax.reduce(values, initial=-np.inf))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
        )

    def statistics(self) -> list[ColumnStatistics]:
        """Return each column's mean and standard deviation.

        They are rounded to float32, so that the order of summation does not affect them.
        """
        means = self.total / np.maximum(self.count, 1)
        deviations = np.sqrt(np.maximum(self.squares / np.maximum(self.count, 1) - means**2, 0))
        deviations[deviations <= 1e-6 * np.abs(means)] = 1  # a constant column
        return [
            ColumnStatistics(*pair) for pair in np.array([means, deviations], np.float32).T.tolist()
        ]

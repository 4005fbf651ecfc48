"""Compares the rows that `predict` has scored lately with a version's training rows."""

import threading
import time
from dataclasses import dataclass

import numpy as np

from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.store.drift import DriftReference, Histogram, watched_values

_LEAST_ROWS = 200  # with fewer rows, chance alone gives a stability index above 0.05
_MEMORY = 2000  # an observation's weight decays by a factor of e over this many later rows
_ROWS_A_CALL = 500
_CALLS_A_SECOND = 20
_LARGE_CHANGE = 0.25  # the customary threshold for a population stability index
_BURST = 2000  # the most calls that are observed in a burst, before the rate limit applies
_LEAST_SHARE = 1e-3  # a floor on each bin's share, so that an empty bin has a finite logarithm


@dataclass(frozen=True)
class Drift:
    """Population stability indexes. With too few rows, a feature is omitted and a score is None."""

    features: dict[str, float]
    score: float | None
    mean_score: float | None
    expected_mean_score: float

    @property
    def drifted(self) -> list[str]:
        """The features whose distribution has changed a lot."""
        return [name for name, index in self.features.items() if index > _LARGE_CHANGE]


class _Recent:
    """The decaying histogram of one feature, or of the scores."""

    def __init__(self, reference: Histogram) -> None:
        self._reference = reference
        self.counts = np.zeros(len(reference.counts))

    def add(self, values: np.ndarray) -> None:
        # A value that all rows of a call share, such as the user's, is only one observation.
        counts = self._reference.count(values)
        is_shared = values[0] == values[-1] and (values == values[0]).all()
        counts = counts / len(values) if is_shared else counts
        self.counts = self.counts * np.exp(-counts.sum() / _MEMORY) + counts

    def stability_index(self) -> float | None:
        if self.counts.sum() < _LEAST_ROWS:
            return None
        served, trained = (
            np.maximum(counts / counts.sum(), _LEAST_SHARE)
            for counts in (self.counts, self._reference.counts)
        )
        return float((served - trained) @ np.log(served / trained))


class DriftMonitor:
    """Monitors a sample of one version's calls: on average at most `_CALLS_A_SECOND` per second."""

    def __init__(self, schema: Schema, reference: DriftReference) -> None:
        self._schema = schema
        self._features = {name: _Recent(each) for name, each in reference.features.items()}
        self._scores = _Recent(reference.scores)
        self._expected_mean = reference.mean_score
        self._score_sums = np.zeros(2)  # the decayed sum of the scores, and their decayed count
        self._busy_until = 0.0
        self._lock = threading.Lock()

    def observe(self, rows: EncodedRows, scores: np.ndarray) -> None:
        now = time.monotonic()
        if self._busy_until > now + _BURST / _CALLS_A_SECOND:
            return
        sample = slice(None, None, 1 + (rows.size - 1) // _ROWS_A_CALL)
        scores = scores[sample]
        with self._lock:
            self._busy_until = max(self._busy_until, now) + 1 / _CALLS_A_SECOND
            for name, values in watched_values(self._schema, rows):
                self._features[name].add(values[sample])
            self._scores.add(scores)
            self._score_sums *= np.exp(-len(scores) / _MEMORY)
            self._score_sums += scores.sum(), len(scores)

    def drift(self) -> Drift:
        with self._lock:
            indexes = {name: each.stability_index() for name, each in self._features.items()}
            score, (total, weight) = self._scores.stability_index(), self._score_sums.tolist()
        return Drift(
            {name: index for name, index in indexes.items() if index is not None},
            score,
            None if score is None else total / weight,
            self._expected_mean,
        )

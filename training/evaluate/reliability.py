"""Checks calibration: whether predicted probabilities match the observed rates."""

import numpy as np

from recommender.store.result import ReliabilityBin

_BINS = 10
_LEAST_ROWS_A_BIN = 20
_TOLERANCE = 0.05  # relative to the observed rate for the overall mean, and absolute for a bin
_NOISE_OF_THE_MEAN = 2  # standard errors
_NOISE_OF_A_BIN = 4  # standard errors. It is higher because the worst of ten bins is tested.


def reliability_curve(probabilities: np.ndarray, labels: np.ndarray) -> list[ReliabilityBin]:
    """Return up to 10 bins of similar size, by ascending probability. Ties share a bin."""
    if not len(labels):
        return []
    count = int(np.clip(len(labels) // _LEAST_ROWS_A_BIN, 1, _BINS))
    edges = np.quantile(probabilities, np.arange(1, count) / count)
    bins = edges.searchsorted(probabilities)
    return [
        ReliabilityBin(
            rows=int((bins == number).sum()),
            predicted=float(probabilities[bins == number].mean()),
            observed=float(labels[bins == number].mean(dtype=np.float64)),
        )
        for number in np.unique(bins)
    ]


def miscalibration(curve: list[ReliabilityBin]) -> str | None:
    """Describe the miscalibration, or return None if it is within the tolerance or the noise."""
    predicted = sum(each.rows * each.predicted for each in curve)
    observed = sum(each.rows * each.observed for each in curve)
    noise = _NOISE_OF_THE_MEAN * sum(_variance(each) * each.rows**2 for each in curve) ** 0.5
    if observed and abs(predicted - observed) > max(_TOLERANCE * observed, noise):
        return f"they average {predicted / observed:.2f} of the observed rate"
    off = [
        each
        for each in curve
        if _gap(each) > max(_TOLERANCE, _NOISE_OF_A_BIN * _variance(each) ** 0.5)
    ]
    if not off:
        return None
    worst = max(off, key=_gap)
    return f"where they average {worst.predicted:.2f}, the observed rate is {worst.observed:.2f}"


def _gap(point: ReliabilityBin) -> float:
    return abs(point.predicted - point.observed)


def _variance(point: ReliabilityBin) -> float:
    """Return the variance of a bin's observed rate, assuming that its probabilities are right."""
    return point.predicted * (1 - point.predicted) / point.rows

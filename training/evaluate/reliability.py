"""Whether probabilities come true as often as they say."""

import numpy as np

from recommender.store.result import ReliabilityBin

_BINS = 10
_LEAST_ROWS_A_BIN = 20
_TOLERANCE = 0.05  # of the observed rate for the mean, and of a probability for a bin
_NOISE_OF_THE_MEAN = 2  # standard errors
_NOISE_OF_A_BIN = 4  # more, as the worst of ten is judged


def reliability_curve(probabilities: np.ndarray, labels: np.ndarray) -> list[ReliabilityBin]:
    """Bins of about equally many rows, by rising probability. Equal ones share a bin."""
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
    """How the probabilities are off, if by more than is tolerable and than chance explains."""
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
    """Of the observed rate, were the probabilities right."""
    return point.predicted * (1 - point.predicted) / point.rows

"""Fits each target's calibration on validation rows: the linear part's share and Platt scaling."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from recommender.features.schema import Calibration, Target
from recommender.models.neural.objective import ValidationScores

LEAST_OF_A_CLASS = 100  # with fewer rows of a class, its rate has a relative error above 10%
_SHARES = np.linspace(0, 1, 21)
# A Gaussian prior around the share that does best on little data. It matters only with few rows.
_LOG_PRIOR = -(((_SHARES - 0.72) / 0.1) ** 2) / 2
_MOST_ROWS = 100_000
# The precision of a Gaussian prior. It keeps the slope finite if the classes are separable.
_SCALING_PRIOR = 1.0
_NEWTON_STEPS = 30


def calibrations(
    targets: Sequence[Target], scores: ValidationScores, is_weighted: bool
) -> list[Calibration]:
    """Return each target's calibration, fitted to the validation scores.

    With `is_weighted` there is no Platt scaling: a model trained with row weights is meant to
    differ from the unweighted positive rate.
    """
    chosen = []
    for number, target in enumerate(targets):
        rows = _labelled_sample(scores.labels[:, number])
        labels = target.standardised(scores.labels[rows, number].astype(np.float64))
        outputs = scores.outputs[rows, number]
        calibration = Calibration()
        if scores.linear_outputs is not None and len(rows):
            linear = scores.linear_outputs[rows, number]
            bias = 0 if scores.position_bias is None else scores.position_bias[rows, number]
            lists = None if scores.lists is None else scores.lists[rows]
            share = _linear_share(target, outputs + bias, linear + bias, labels, lists)
            calibration = Calibration(share)
            outputs = outputs + calibration.linear_share * (linear - outputs)
        if target.task == "binary" and can_calibrate(labels) and not is_weighted:
            slope, shift = _platt_scaling(outputs, labels)
            calibration = replace(calibration, slope=slope, shift=shift)
        chosen.append(calibration)
    if scores.live_outputs is None:
        return chosen
    with_events = replace(scores, outputs=scores.live_outputs, live_outputs=None)
    pairs = zip(chosen, calibrations(targets, with_events, is_weighted), strict=True)
    return [replace(stale, live=live) for stale, live in pairs]


def can_calibrate(labels: np.ndarray) -> bool:
    return bool(min((labels == 0).sum(), (labels == 1).sum()) >= LEAST_OF_A_CLASS)


def recentred(
    calibration: Calibration, probabilities: np.ndarray, labels: np.ndarray
) -> Calibration:
    """Return the calibration, shifted so that the mean probability equals the mean label.

    This is for a refitted model, which has trained on the validation rows. A slope fitted on them
    would be overconfident, and the old shift would correct a bias that the refit has already
    removed.
    """
    rows = ~np.isnan(labels)
    clipped = probabilities[rows].clip(1e-12, 1 - 1e-12)
    shift = _best_shift(np.log(clipped / (1 - clipped)), labels[rows])
    return replace(calibration, shift=calibration.shift + shift)


def _labelled_sample(labels: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that have this label.

    They are subsampled evenly if even the rarer class has at least 100,000 rows.
    """
    rows = np.flatnonzero(~np.isnan(labels))
    rarer = min((labels[rows] == 0).sum(), (labels[rows] != 0).sum()) or len(rows)
    return rows[:: 1 + rarer // _MOST_ROWS]


def _linear_share(
    target: Target,
    network: np.ndarray,
    linear: np.ndarray,
    labels: np.ndarray,
    lists: np.ndarray | None,
) -> float:
    """Return the weight of the linear part in its mix with the network, from 0 to 1 (stacking).

    It is the posterior mean, which is more stable on few rows than the maximum-likelihood value.
    """
    likelihoods = []
    owners = None if lists is None else np.unique(lists, return_inverse=True)[1]
    for share in _SHARES:
        outputs = network + share * (linear - network)
        if target.task == "binary" and owners is not None:  # only the order within a list counts
            totals = np.bincount(owners, np.exp(outputs.clip(-50, 50)))
            likelihoods.append(float(labels @ (outputs.clip(-50, 50) - np.log(totals)[owners])))
        elif target.task == "binary":  # at the best intercept, as Platt scaling will fit one
            likelihoods.append(-_log_loss(outputs + _best_shift(outputs, labels, 2), labels))
        else:
            squares = max(1e-12, float(np.mean((outputs - labels) ** 2)))
            likelihoods.append(-len(labels) / 2 * np.log(squares))
    return round(float(softmax(likelihoods + _LOG_PRIOR) @ _SHARES), 2)


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(np.logaddexp(0, logits).sum() - labels @ logits)


def _best_shift(logits: np.ndarray, labels: np.ndarray, steps: int = _NEWTON_STEPS) -> float:
    shift = 0.0
    for _ in range(steps):
        probabilities = expit(logits + shift)
        curvature = probabilities @ (1 - probabilities) + _SCALING_PRIOR
        shift += float(np.clip((labels - probabilities).sum() / curvature, -1, 1))
    return shift


def _platt_scaling(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept of Platt scaling, fitted by Newton's method.

    They are shrunk towards 1 and 0 by the James-Stein rule, so that a model that is already
    calibrated does not pick up the noise of the validation rows.
    """
    inputs = np.stack([logits, np.ones(len(logits))], axis=1)

    def loss(change: np.ndarray) -> float:
        return (
            _log_loss(logits + inputs @ change, labels)
            + _SCALING_PRIOR * float(change @ change) / 2
        )

    change = np.zeros(2)
    unscaled = least = loss(change)
    for _ in range(_NEWTON_STEPS):
        probabilities = expit(logits + inputs @ change)
        gradient = (probabilities - labels) @ inputs + _SCALING_PRIOR * change
        hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs
        step = np.linalg.solve(hessian + _SCALING_PRIOR * np.eye(2), gradient)
        while (tried := loss(change - step)) > least and np.abs(step).max() > 1e-9:
            step /= 2
        change -= step
        gain, least = least - tried, tried
        if gain < 1e-6:
            break
    chi_squared = 2 * (unscaled - least)
    if chi_squared <= len(change) or change[0] <= -1:  # a slope below 0 would reverse the order
        return 1.0, 0.0
    change *= 1 - len(change) / chi_squared
    return float(np.float32(1 + change[0])), float(np.float32(change[1]))

"""Fits the linear part: logistic or ridge regression, with a penalty for each feature.

A row's inputs are its ids, its scaled numbers and their ramps (see `quantile_ramps`). Each target
is fitted by L-BFGS:

    1. one L2 penalty for all features is chosen on the validation rows;
    2. each feature's own penalty then follows from its weights, by MacKay's evidence updates. A
       feature with little signal is thus held near zero, however many ids it has.

A rare id's weight is its own weight + the fallback row's weight / the id's count. So the fallback
row learns from the rare ids, which are most like the unknown ids that it will stand for.

A warm start uses its parent's weights as a prior, with the curvature of the parent's loss as their
precision (a diagonal Laplace approximation). Rows that the parent has already learnt then count
twice, which over repeated warm starts cancels the penalty. So the model is also fitted from
scratch, and validation picks one of the two. A warm start and a refit both keep the penalties.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

_FIRST_PENALTY = 10.0
_PENALTY_STEP = 3.0
_PENALTY_RANGE = (0.1, 3000.0)
_EVIDENCE_ROUNDS = 2
_PRIOR_WEIGHTS = 2  # a pseudo-count that shrinks each feature's penalty towards the common one
_BIAS_PENALTY = 1e-3
_MOST_ITERATIONS = 100


@dataclass(frozen=True)
class Regression:
    """One target's rows. The last column of `inputs` is all ones, for the bias."""

    inputs: sparse.csr_array
    """float32 [rows, columns]"""
    labels: np.ndarray
    """[rows]: 0 or 1, or a z-score."""
    weights: np.ndarray
    """[rows]: 0 for a row that lacks the label."""
    is_binary: bool

    def outputs(self, coefficients: np.ndarray) -> np.ndarray:
        return np.asarray(self.inputs @ coefficients.astype(np.float32), np.float64)

    def loss(self, outputs: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the weighted sum of the losses, and its gradient with respect to the outputs."""
        if not self.is_binary:
            errors = self.weights * (outputs - self.labels)
            return float(errors @ (outputs - self.labels)) / 2, errors
        softplus = np.maximum(outputs, 0) + np.log1p(np.exp(-np.abs(outputs)))
        loss = self.weights @ (softplus - self.labels * outputs)
        return float(loss), self.weights * (expit(outputs) - self.labels)

    def curvature(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the diagonal of the loss's Hessian, [columns]."""
        by_row = self.weights
        if self.is_binary:
            probabilities = expit(self.outputs(coefficients))
            by_row = by_row * probabilities * (1 - probabilities)
        return np.asarray(by_row.astype(np.float32) @ self.inputs.power(2), np.float64)

    def solve(self, prior: Prior, start: np.ndarray) -> np.ndarray:
        """Return the coefficients that minimise loss plus penalty, preconditioned by curvature."""
        scale = (self.curvature(start) + prior.precisions + 1) ** -0.5

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = scaled * scale
            loss, errors = self.loss(self.outputs(coefficients))
            pull = prior.precisions * (coefficients - prior.means)
            gradient = errors.astype(np.float32) @ self.inputs + pull
            return loss + pull @ (coefficients - prior.means) / 2, gradient * scale

        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5}
        found = minimize(objective, start / scale, jac=True, method="L-BFGS-B", options=options)
        return np.asarray(found.x * scale)


@dataclass(frozen=True)
class Prior:
    """A Gaussian on each coefficient. Both arrays are [columns]."""

    means: np.ndarray
    precisions: np.ndarray

    @staticmethod
    def around_zero(penalties: np.ndarray, groups: np.ndarray) -> Prior:
        """Return a zero-mean prior. `groups`, [columns], indexes `penalties`.

        The last column is the bias, which has almost no penalty.
        """
        precisions = penalties[groups]
        precisions[-1] = _BIAS_PENALTY
        return Prior(np.zeros(len(groups)), precisions)


def best_solution(
    training: Regression, validation: Regression | None, priors: list[Prior], start: np.ndarray
) -> tuple[Prior, np.ndarray]:
    """Return the prior whose solution has the lowest validation loss, and that solution.

    Without validation rows, use the first prior. Each solve starts at the prior's means plus
    `start`.
    """
    if validation is None:
        return priors[0], training.solve(priors[0], priors[0].means + start)
    solutions = [training.solve(prior, prior.means + start) for prior in priors]
    best = int(np.argmin([validation.loss(validation.outputs(each))[0] for each in solutions]))
    return priors[best], solutions[best]


def choose_penalties(
    training: Regression, validation: Regression | None, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a penalty for each group of columns, and coefficients near the resulting solution."""
    group_count = int(groups[-1]) + 1
    common, coefficients = _common_penalty(training, validation, groups, group_count)
    penalties = np.full(group_count, common)
    for round_number in range(_EVIDENCE_ROUNDS):
        if round_number:
            coefficients = training.solve(Prior.around_zero(penalties, groups), coefficients)
        curvature = training.curvature(coefficients)
        determined = (curvature / (curvature + penalties[groups]))[:-1]
        noise = 1.0
        if not training.is_binary:
            loss, _ = training.loss(training.outputs(coefficients))
            noise = max(1e-3, 2 * loss / max(1.0, training.weights.sum() - determined.sum()))
        counts = np.bincount(groups[:-1], determined, group_count) + _PRIOR_WEIGHTS
        squares = np.bincount(groups[:-1], coefficients[:-1] ** 2, group_count)
        penalties = counts / (squares / noise + _PRIOR_WEIGHTS / common)
    return penalties, coefficients


def _common_penalty(
    training: Regression, validation: Regression | None, groups: np.ndarray, group_count: int
) -> tuple[float, np.ndarray]:
    """Return the best single penalty for all groups, and its coefficients.

    The search lowers the penalty while the validation loss falls. If that gains nothing, it raises
    it.
    """

    def solved(penalty: float, start: np.ndarray) -> np.ndarray:
        return training.solve(Prior.around_zero(np.full(group_count, penalty), groups), start)

    best = _FIRST_PENALTY
    coefficients = solved(best, np.zeros(len(groups)))
    if validation is None:
        return best, coefficients
    least_loss, _ = validation.loss(validation.outputs(coefficients))
    lowest, highest = _PENALTY_RANGE
    for step in (1 / _PENALTY_STEP, _PENALTY_STEP):
        while lowest <= best * step <= highest:
            tried = solved(best * step, coefficients)
            loss, _ = validation.loss(validation.outputs(tried))
            if loss >= least_loss:
                break
            best *= step
            coefficients = tried
            least_loss = loss
        if best != _FIRST_PENALTY:
            break
    return best, coefficients

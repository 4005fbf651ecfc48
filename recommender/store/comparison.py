"""The one test of whether a model is better than another. Its names are public and stored."""

from typing import Literal

import numpy as np

from recommender.store.report import Report

NOISE = 2  # standard errors
LEAST_USERS = 30  # or rows, where they have no users. With fewer, a standard error means little.


class PairedTest(Report):
    """A model against another, on the same rows. Users count as independent, and rows do not."""

    against: str
    gain: float
    """In the main metric, with its sign set so that more is better."""
    standard_error: float
    verdict: Literal["better", "worse", "undecided"]

    @staticmethod
    def of(against: str, gain: float, influences: np.ndarray, support: int) -> "PairedTest":
        """`influences` has each user's first-order effect on `gain`.

        `support` is how many cases carry the evidence: for AUC, the rows of the rarer class.
        """
        error = float(np.linalg.norm(influences))
        test = PairedTest(against=against, gain=gain, standard_error=error, verdict="undecided")
        if min(support, len(influences)) >= LEAST_USERS and abs(gain) > NOISE * error:
            test.verdict = "better" if gain > 0 else "worse"
        return test

    def figures(self, metric: str) -> str:
        return (
            f"{abs(self.gain):.4f} in {metric}, with a standard error of {self.standard_error:.4f}"
        )

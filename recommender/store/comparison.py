"""The paired test that all model comparisons use. Its field names are public and stored."""

from typing import Literal

import numpy as np

from recommender.store.report import Report

NOISE = 2  # a gain must exceed this many standard errors to be significant
# With fewer users (or rows, if there are no users), a standard error is unreliable.
LEAST_USERS = 30


class PairedTest(Report):
    """A comparison of two models on the same rows. The standard error is clustered by user."""

    against: str
    gain: float
    """The difference in the main metric, signed so that positive means better."""
    standard_error: float
    verdict: Literal["better", "worse", "undecided"]

    @staticmethod
    def of(against: str, gain: float, influences: np.ndarray, support: int) -> "PairedTest":
        """Run the test. `influences` holds each user's first-order effect on `gain`.

        `support` is the effective number of cases: for AUC, the rows of the rarer class.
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

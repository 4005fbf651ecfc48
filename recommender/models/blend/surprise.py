"""Measures how much more popular each item was in the validation rows than a forecast predicts.

Those rows are one time window, with its own holidays and promotions. A ranker would mistake such
chance effects for a rule, such as "whatever rose last week goes on rising". So the forecast error
is added to its scores as an offset during fitting, and it learns only the pattern that has held
over several windows.
"""

from dataclasses import dataclass

import numpy as np
import torch

from recommender.log.half_lives import HalfLives
from recommender.log.histories import Histories, SplitPart, last_of_each

_WINDOWS = 6  # each has as many events as the validation rows, which are the last window
_HORIZON = 3  # in windows
_LEAST_PAST_SHARE = 0.2
_PRIOR_VOTES = 30.0  # smoothing, so that only a popular item can get a large offset
_L2 = 1e-3


def surprises(histories: Histories, half_lives: HalfLives, item_count: int) -> np.ndarray:
    """Return float32 [items]: log((validation votes + 30) / (forecast votes + 30)).

    The forecast is log-linear in the decayed counts. The rows must be split by time.
    """
    assert histories.times is not None
    entries = histories.sample_of_entries(SplitPart.VALID)
    entries = entries[np.argsort(histories.times[entries], kind="stable")]
    positions, items = np.unique(histories.items[entries], return_inverse=True)
    sample = _Sample(
        histories.offsets.searchsorted(entries, "right"),
        items,
        -histories.ages(histories.times[entries], SplitPart.VALID),
        half_lives.counts,
    )
    size = max(1, int((histories.parts[entries] == SplitPart.VALID).sum()))
    starts = np.arange(len(entries) - size, _LEAST_PAST_SHARE * len(entries), -size)[:_WINDOWS]
    cuts = sample.times.searchsorted(sample.times[starts.astype(int)])
    windows = [sample.window(cut, cut + _HORIZON * size) for cut in cuts[cuts > 0].tolist()]
    offsets = np.zeros(item_count, np.float32)
    if windows:
        last = windows[0]
        forecast = last.votes.sum() * (last.log_counts @ _fit_forecast(windows)).softmax(0)
        ratios = (last.votes + _PRIOR_VOTES) / (forecast + _PRIOR_VOTES)
        offsets[positions[last.items]] = ratios.log().numpy()
    return offsets


@dataclass(frozen=True)
class _Window:
    """The items that were known at one cut-off time, with their counts before and after it."""

    items: np.ndarray
    log_counts: torch.Tensor
    """[items, 1 + half-lives]: the logarithms of the decayed counts before the cut-off."""
    votes: torch.Tensor
    """[items]: the votes after the cut-off."""


@dataclass(frozen=True)
class _Sample:
    """Positive events in order of time."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    lives: list[float]

    def window(self, cut: int, stop: int) -> _Window:
        pairs, width = self.users << 32 | self.items, self.items.max() + 1
        before, after = last_of_each(pairs[:cut]), cut + last_of_each(pairs[cut:stop])
        ages = self.times[cut - 1] - self.times[before]
        decays = (np.exp2(-ages / life) for life in (np.inf, *self.lives))
        counts = np.stack([np.bincount(self.items[before], each, width) for each in decays], 1)
        known = np.flatnonzero(counts[:, 0])
        votes = np.bincount(self.items[after], minlength=width)[known].astype(float)
        return _Window(known, torch.tensor(np.log(counts[known] + 0.1)), torch.tensor(votes))


def _fit_forecast(windows: list[_Window]) -> torch.Tensor:
    """Return the maximum-likelihood weights of the log counts. All windows weigh the same."""
    width = windows[0].log_counts.shape[1]
    weights = torch.full((width,), 1 / width, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        likelihoods = [
            (each.log_counts @ weights).log_softmax(0) @ each.votes / each.votes.sum().clip(1)
            for each in windows
        ]
        total = _L2 * (weights - weights.mean()).square().sum() - torch.stack(likelihoods).mean()
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return weights.detach()

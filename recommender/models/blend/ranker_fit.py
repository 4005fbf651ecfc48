"""Fits the `Ranker` by a listwise softmax loss (ListNet) over each validation user's candidates.

A user's loss has two terms: one over all candidates, and one over those that are new to them. One
ranker therefore serves both values of `exclude_seen`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from recommender.models.blend.ranker import FOLDS, Ranker

_HIDDEN = 24
_USERS_A_STEP = 96
_EPOCHS = 24
_LEAST_STEPS = 60
_RATE = 0.02
# Pulls to the priors, against the loss summed over the users. With few users they prevail.
_LINEAR_L2 = 2.0
_HIDDEN_L2 = 2.0
_AMPLE_USERS = 250  # with fewer, the pulls are stronger still: there are dozens of signals
_MASKED = -1e4


@dataclass(frozen=True)
class CandidateTable:
    """The candidates of those validation users for whom any of them was right, a row each."""

    rows: Bags
    """For each user, the numbers of their rows."""
    signals: np.ndarray
    """float32 [rows, S]"""
    is_wanted: np.ndarray
    is_seen: np.ndarray
    """bool [rows] each."""
    folds: np.ndarray
    """[users]"""


def fit_ranker(table: CandidateTable, priors: np.ndarray, most_steps: int) -> Ranker:
    """All folds are fitted side by side, on the same batches. It follows from the table alone."""
    mean = table.signals.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviation = np.maximum(table.signals.std(axis=0), 1e-6)
    standardised = torch.from_numpy((table.signals - mean) / deviation)
    prior = torch.from_numpy(priors * deviation)

    generator = torch.Generator().manual_seed(0)
    linear = prior.repeat(FOLDS, 1)
    hidden = torch.randn(FOLDS * _HIDDEN, len(prior), generator=generator) / len(prior) ** 0.5
    hidden_bias = torch.zeros(FOLDS * _HIDDEN)
    output = torch.zeros(FOLDS, _HIDDEN)
    parameters = [each.requires_grad_() for each in (linear, hidden, hidden_bias, output)]
    optimizer = torch.optim.Adam(parameters, _RATE)

    users = len(table.rows)
    steps = min(most_steps, max(_LEAST_STEPS, _EPOCHS * users // _USERS_A_STEP))
    scarcity = max(1.0, _AMPLE_USERS / users) ** 2
    random = np.random.default_rng(0)
    for step in range(steps):
        batch = random.choice(users, min(users, _USERS_A_STEP), replace=False)
        rows = table.rows.take(batch)
        signals = standardised.index_select(0, torch.from_numpy(rows.ids))
        activations = torch.addmm(hidden_bias, signals, hidden.T).relu_()
        scores = activations @ torch.block_diag(*output).T + signals @ linear.T  # [rows, folds]
        losses = _losses(scores, rows, table.is_wanted[rows.ids], table.is_seen[rows.ids])
        learns = torch.from_numpy(table.folds[batch, None] != np.arange(FOLDS))
        penalty = _LINEAR_L2 * (linear - prior).square().sum()
        penalty = penalty + _HIDDEN_L2 * (hidden.square().sum() + output.square().sum())
        optimizer.zero_grad()
        ((losses * learns).sum() / len(batch) + scarcity * penalty / users).backward()
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
        optimizer.step()

    # The standardisation is folded into the weights.
    layer = hidden.detach().numpy().reshape(FOLDS, _HIDDEN, -1) / deviation
    return Ranker(
        least=table.signals.min(axis=0),
        most=table.signals.max(axis=0),
        linear=linear.detach().numpy() / deviation,
        hidden=layer,
        hidden_bias=hidden_bias.detach().numpy().reshape(FOLDS, _HIDDEN) - layer @ mean,
        output=output.detach().numpy(),
    )


def _losses(scores: Tensor, rows: Bags, is_wanted: np.ndarray, is_seen: np.ndarray) -> Tensor:
    """[users, folds]. The lists are padded to [users, longest]."""
    lengths = rows.lengths
    exists = np.arange(lengths.max()) < lengths[:, None]
    row_of_cell = np.zeros(exists.shape, np.int64)
    row_of_cell[exists] = np.arange(len(rows.ids))
    padded = scores.index_select(0, torch.from_numpy(row_of_cell.ravel()))
    padded = padded.view(*exists.shape, FOLDS).transpose(1, 2)

    losses = scores.new_zeros(len(rows), FOLDS)
    for counts in (exists, exists & ~is_seen[row_of_cell]):
        targets = (is_wanted[row_of_cell] & counts).astype(np.float32)
        # A hit adds less to NDCG the more a user wants, about as the root of their number.
        targets /= np.sqrt(np.maximum(targets.sum(axis=1, keepdims=True), 1))
        mask = torch.from_numpy(np.where(counts, 0, _MASKED).astype(np.float32))
        log_chances = (padded + mask[:, None]).log_softmax(2)
        losses = losses - (log_chances * torch.from_numpy(targets)[:, None]).sum(2)
    return losses

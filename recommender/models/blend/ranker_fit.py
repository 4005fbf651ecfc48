"""Fits the `Ranker` by a listwise softmax loss (ListNet) over each validation user's candidates.

A user's loss has two terms: one over all candidates, and one over those that are new to them. One
ranker therefore serves both values of `exclude_seen`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embeddings.bags import Bags
from embeddings.tensorfile import chunks
from recommender.models.blend.ranker import FOLDS, Ranker
from recommender.models.neural import onednn

_HIDDEN = 24
_USERS_A_STEP = 96
_EPOCHS = 24
_LEAST_STEPS = 60
_RATE = 0.02
# L2 penalties towards the priors. The loss is summed over users, so with few users the penalties
# dominate.
_LINEAR_L2 = 2.0
_HIDDEN_L2 = 12.0
# With fewer users, the penalties grow by (250 / users)^2, because there are dozens of signals to
# fit.
_AMPLE_USERS = 250
_MASKED = -1e4
_SAMPLED_ROWS = 30_000
_DRAWS = 20
_LEAST_CHANCE = 0.04
_SHOWN_L2 = 30.0
_TRUST_L2 = 2.0
_LEAST_SHOWN_DEVIATION = 0.3


@dataclass(frozen=True)
class CandidateTable:
    """One row per candidate, for the validation users who have a relevant candidate."""

    rows: Bags
    """The indexes of each user's rows."""
    signals: np.ndarray
    """float16 [rows, S]"""
    is_wanted: np.ndarray
    is_seen: np.ndarray
    """bool [rows] each."""
    folds: np.ndarray
    """[users]"""
    offsets: np.ndarray | None = None
    """float16 [rows], which are added to the scores while fitting. See `surprise.py`."""
    weights: np.ndarray | None = None
    """float32 [rows]: how many candidates each row stands for, if they have been sampled."""

    def scores(self, ranker: Ranker) -> np.ndarray:
        """Return out-of-fold scores, [rows.ids]: each from the fit that left its user out."""
        folds, signals = self.folds[self.rows.owners], torch.from_numpy(self.signals)
        scores = [
            ranker.scores(signals[self.rows.ids[span]].float().numpy(), folds[span])
            for span in chunks(len(folds), signals.shape[1])
        ]
        return np.concatenate(scores)

    def sampled(self, ranker: Ranker) -> "CandidateTable":
        """Return the table with all relevant candidates and about a fifth of the others.

        Most candidates have almost no share of the softmax. Each is kept with a probability that
        grows with its share under a preliminary `ranker`, and is weighted by the inverse of that
        probability (importance sampling).
        """
        rows, scores = self.rows, self.scores(ranker)
        odds = np.exp(
            scores - np.maximum.reduceat(scores, rows.lengths.cumsum() - rows.lengths)[rows.owners]
        )
        chances = np.full(len(odds), _LEAST_CHANCE, np.float32)
        for each in (odds, odds * ~self.is_seen[rows.ids]):
            chances += _DRAWS * each / (rows.sums(each) + 1e-30)[rows.owners]
        weights = np.ones(len(self.signals), np.float32)
        weights[rows.ids] = 1 / np.where(self.is_wanted[rows.ids], 1, chances.clip(max=1))
        is_kept = np.random.default_rng(0).random(len(odds)) * weights[rows.ids] < 1
        return replace(self, rows=rows.where(is_kept), weights=weights)

    def take(self, columns: np.ndarray, is_kept: np.ndarray) -> "CandidateTable":
        """Return a copy with the signals `columns`, bool [S], and rows `is_kept`, bool [rows]."""
        rows = self.rows.where(is_kept[self.rows.ids])
        offsets, weights = (
            None if each is None else each[rows.ids] for each in (self.offsets, self.weights)
        )
        return CandidateTable(
            rows.with_ids(np.arange(len(rows.ids))),
            self.signals[rows.ids].compress(columns, 1),
            self.is_wanted[rows.ids],
            self.is_seen[rows.ids],
            self.folds,
            offsets,
            weights,
        )


@dataclass(frozen=True)
class ShownLists:
    """Lists that were shown, and from which the user chose."""

    lists: CandidateTable
    places: np.ndarray
    """[rows]: each item's place in its list, from 0 or from 1."""


def fit_ranker(table: CandidateTable, priors: np.ndarray, most_steps: int) -> Ranker:
    """Fit the ranker of every fold at once, on the same batches. The result is deterministic."""
    all_signals = torch.from_numpy(table.signals)
    weights = np.ones(len(all_signals), np.float32) if table.weights is None else table.weights
    offsets = np.log(weights) + (0 if table.offsets is None else table.offsets)
    some = table.rows.ids[:: 1 + len(table.rows.ids) // _SAMPLED_ROWS]
    sample, shares = (
        all_signals[some].double().numpy(),
        weights[some] / weights[some].sum(dtype=float),
    )
    mean = (shares @ sample).astype(np.float32)
    deviation = np.maximum((shares @ (sample - mean) ** 2) ** 0.5, 1e-2).astype(np.float32)
    centre, scale = torch.from_numpy(mean), torch.from_numpy(1 / deviation)
    prior = torch.from_numpy(priors * deviation)

    generator = torch.Generator().manual_seed(0)
    linear = prior.repeat(FOLDS, 1)
    hidden = torch.randn(FOLDS * _HIDDEN, len(prior), generator=generator) / len(prior) ** 0.5
    hidden_bias = torch.zeros(FOLDS * _HIDDEN)
    output = torch.zeros(FOLDS, _HIDDEN)
    parameters = [each.requires_grad_() for each in (linear, hidden, hidden_bias, output)]
    optimizer = torch.optim.Adam(parameters, _RATE, fused=True)

    users = len(table.rows)
    steps = min(most_steps, max(_LEAST_STEPS, _EPOCHS * users // _USERS_A_STEP))
    scarcity = max(1.0, _AMPLE_USERS / users) ** 2
    random = np.random.default_rng(0)
    for step in range(steps):
        batch = random.choice(users, min(users, _USERS_A_STEP), replace=False)
        rows = table.rows.take(batch)
        signals = onednn.padded(all_signals.index_select(0, torch.from_numpy(rows.ids)))
        signals = signals.float().sub_(centre).mul_(scale)
        activations = onednn.linear(signals, hidden, hidden_bias, relu=True)
        scores = activations @ torch.block_diag(*output).T + signals @ linear.T  # [rows, folds]
        scores = scores[: len(rows.ids)] + torch.from_numpy(offsets[rows.ids, None])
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
        least=all_signals.amin(0).float().numpy(),
        most=all_signals.amax(0).float().numpy(),
        linear=linear.detach().numpy() / deviation,
        hidden=layer,
        hidden_bias=hidden_bias.detach().numpy().reshape(FOLDS, _HIDDEN) - layer @ mean,
        output=output.detach().numpy(),
    )


def fit_to_shown_lists(ranker: Ranker, shown: ShownLists, priors: np.ndarray) -> Ranker:
    """Return the ranker, corrected by what users chose within the lists that they were shown.

    Among all candidates, an item is chosen largely because the site has shown it. So a ranker
    learns to copy the site, and mistakes an ignored item for a good one. Within one list there is
    no such exposure bias. The new score is trust x the old score + a linear term, which is
    regularised towards `priors`. A position bias is fitted too, but is not used in serving.
    """
    lists = shown.lists
    rows = lists.signals.astype(np.float32)
    deviation = np.maximum(rows.std(axis=0), _LEAST_SHOWN_DEVIATION)
    signals = torch.from_numpy((rows - rows.mean(axis=0)) / deviation)
    places = torch.from_numpy(np.log1p(shown.places, dtype=np.float32)[:, None])
    base = torch.from_numpy(np.stack([ranker.scores(rows, fold) for fold in range(FOLDS)], axis=1))
    base = base.gather(1, torch.from_numpy(lists.folds[lists.rows.owners, None]))
    learns = torch.from_numpy(lists.folds[:, None] != np.arange(FOLDS))
    prior = torch.from_numpy(priors * deviation)
    parameters = [torch.zeros(FOLDS, len(prior)), torch.zeros(FOLDS), torch.zeros(FOLDS)]
    changes, log_trust, by_place = (each.requires_grad_() for each in parameters)
    optimizer = torch.optim.LBFGS(parameters, max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        scores = base * log_trust.exp() + signals @ (prior + changes).T + places * by_place
        losses = _losses(scores, lists.rows, lists.is_wanted, lists.is_seen) * learns
        total = (
            losses.sum() + _SHOWN_L2 * changes.square().sum() + _TRUST_L2 * log_trust.square().sum()
        )
        (total / len(learns)).backward()
        return total.detach() / len(learns)

    optimizer.step(loss)
    trust = log_trust.detach().exp().numpy()[:, None]
    added = (prior + changes).detach().numpy() / deviation
    return replace(ranker, linear=trust * ranker.linear + added, output=trust * ranker.output)


def _losses(scores: Tensor, rows: Bags, is_wanted: np.ndarray, is_seen: np.ndarray) -> Tensor:
    """Return [users, folds]: the loss among all of a user's rows, plus that among the new ones."""
    counts = np.stack([np.ones(len(is_seen), bool), ~is_seen], axis=1)
    targets = (counts & is_wanted[:, None]).astype(np.float32)
    # A hit's share of NDCG falls roughly as 1 / sqrt(the user's number of relevant items).
    wanted = np.stack([rows.sums(each) for each in targets.T], axis=1)
    targets /= np.sqrt(np.maximum(wanted, 1)).repeat(rows.lengths, axis=0)
    losses: Tensor = _ListLoss.apply(scores, rows, counts, targets)
    return losses


class _ListLoss(torch.autograd.Function):
    """The cross-entropy of each list's softmax, without padding the lists to one length."""

    @staticmethod
    def forward(
        context: Any, scores: Tensor, rows: Bags, counts: np.ndarray, targets: np.ndarray
    ) -> Tensor:
        """Return the loss, [lists, folds], summed over the softmaxes.

        `scores` is [rows, folds]. `counts` marks the rows that take part in each softmax, and
        `targets` has their weights. Both are [rows, softmaxes].
        """
        lengths = rows.lengths
        starts = (lengths.cumsum() - lengths)[lengths > 0]

        def of_list(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
            return np.asarray(
                reduce.reduceat(values, starts, axis=-1).repeat(lengths[lengths > 0], -1)
            )

        by_fold = np.ascontiguousarray(scores.detach().numpy().T)
        logits = np.where(counts.T[:, None], by_fold, _MASKED)  # [softmaxes, folds, rows]
        logits -= of_list(np.maximum, logits)
        odds = np.exp(logits.clip(-50))
        totals, weights = of_list(np.add, odds), np.ascontiguousarray(targets.T[:, None])
        context.gradient = (odds / totals * of_list(np.add, weights) - weights).sum(axis=0).T
        context.lengths = lengths
        terms = (weights * (np.log(totals) - logits)).sum(axis=0)
        return torch.from_numpy(np.stack([rows.sums(each) for each in terms], axis=1))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        by_row = gradients[0].numpy().repeat(context.lengths, axis=0)
        return torch.from_numpy(context.gradient * by_row), None, None, None

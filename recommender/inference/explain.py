"""The `explain` call: feature attributions by integrated gradients (arXiv 1703.01365)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recommender.inference.predict import Predictor
from recommender.inference.requests import Row
from recommender.models.neural.serving import NetworkScorer

_STEPS = 128
NETWORK_PASSES = 3 * _STEPS  # for each row; a backward pass counts as two
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Explanation:
    """Each row's contributions sum to its score minus the baseline. For `binary`, all are logits.

    For a model with several labels, it explains the main one.
    """

    scores: list[float]
    baseline: float
    contributions: list[dict[str, float]]


def explain(predictor: Predictor, rows: Sequence[Row], context: Row | None = None) -> Explanation:
    """Return each feature's contribution to each row's score.

    The baseline is the score of a row with every value missing, which reads the fallback rows.
    """
    scorer = predictor.served.network_scorer
    inputs = scorer.network_input(*predictor.encode(scorer, rows or [{}], context))
    blank = scorer.network_input(*predictor.encode(scorer, [{}], None))
    baseline = float(scorer.run_network(blank.pooled, blank.numbers)[0])
    if not rows:
        return Explanation([], baseline, [])
    scores = scorer.run_network(inputs.pooled, inputs.numbers).tolist()

    start = torch.cat([blank.pooled, blank.numbers], 1)
    ends = torch.cat([inputs.pooled, inputs.numbers], 1)
    columns_by_name = scorer.input_columns()
    target = next(iter(predictor.schema.targets), None)
    contributions = []
    for first in range(0, len(ends), _ROWS_AT_ONCE):
        some_ends = ends[first : first + _ROWS_AT_ONCE]
        shares = _integrate(scorer, start, some_ends, inputs.pooled.shape[1])
        if target:
            shares *= target.scale
        if target and target.range:  # the score may have been clipped to that range
            shares = _adding_up(shares, np.array(scores[first : first + _ROWS_AT_ONCE]) - baseline)
        for row in shares:
            by_name = {name: float(row[columns].sum()) for name, columns in columns_by_name.items()}
            contributions.append(by_name)
    return Explanation(scores, baseline, contributions)


def _integrate(scorer: NetworkScorer, start: Tensor, ends: Tensor, pooled_width: int) -> np.ndarray:
    """Return attributions [rows, inputs], by the midpoint rule along the straight path.

    `start` is [1, inputs] and `ends` is [rows, inputs]: pooled vectors, then numbers.
    """

    def outputs(points: Tensor) -> Tensor:
        return scorer.outputs(points[:, :pooled_width], points[:, pooled_width:])

    along = (torch.arange(_STEPS, device=ends.device) + 0.5) / _STEPS
    with torch.enable_grad():
        points = (start + along[:, None, None] * (ends - start)).flatten(0, 1).requires_grad_()
        (slopes,) = torch.autograd.grad(outputs(points).sum(), points)
    shares = (slopes.view(_STEPS, *ends.shape).mean(0) * (ends - start)).double()
    # The midpoint rule leaves a small error at each ReLU's kink.
    totals = outputs(ends) - outputs(start)
    return np.nan_to_num(_adding_up(shares.cpu().numpy(), totals.cpu().numpy()))


def _adding_up(shares: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return `shares` adjusted to sum to `totals`, spreading each row's gap by absolute value."""
    sizes = np.abs(shares)
    gaps = totals - shares.sum(axis=1)
    sizes /= sizes.sum(axis=1, keepdims=True).clip(1e-30)
    return np.asarray(shares + gaps[:, None] * sizes)

"""Each feature's share of a score, by integrated gradients (arXiv 1703.01365)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recommender.features.schema import numbers_of
from recommender.inference.predict import Predictor
from recommender.inference.requests import Row

_STEPS = 128
NETWORK_PASSES = 3 * _STEPS  # for each row; a backward pass counts as two
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Explanation:
    """A row's contributions add up to its score less the baseline: for `binary`, in logits."""

    scores: list[float]
    baseline: float
    contributions: list[dict[str, float]]


def explain(predictor: Predictor, rows: Sequence[Row], context: Row | None = None) -> Explanation:
    """The baseline is the score of a row with every value missing, which reads fallback rows."""
    inputs = predictor.request_inputs(rows, context)
    nothing = predictor.request_inputs([{}], None)
    scores = predictor.scores(inputs).tolist()
    start = torch.cat([nothing.pooled, nothing.numbers], 1)
    ends = torch.cat([inputs.pooled, inputs.numbers], 1)
    columns = _columns(predictor, inputs.pooled.shape[1])
    contributions = []
    for part in ends.split(_ROWS_AT_ONCE) if len(ends) else ():
        shares = _integrate(predictor, start, part, inputs.pooled.shape[1])
        shares *= predictor.schema.label_deviation
        for row in shares:
            contributions.append({name: float(row[own].sum()) for name, own in columns.items()})
    return Explanation(scores, float(predictor.scores(nothing)[0]), contributions)


def _integrate(predictor: Predictor, start: Tensor, ends: Tensor, width: int) -> np.ndarray:
    """[rows, inputs], by the midpoint rule along the straight path."""

    def outputs(points: Tensor) -> Tensor:
        result: Tensor = predictor.bundle.network(points[:, :width], points[:, width:])
        return result

    along = (torch.arange(_STEPS, device=ends.device) + 0.5) / _STEPS
    with torch.enable_grad():
        points = (start + along[:, None, None] * (ends - start)).flatten(0, 1).requires_grad_()
        (slopes,) = torch.autograd.grad(outputs(points).sum(), points)
    shares = (slopes.view(_STEPS, *ends.shape).mean(0) * (ends - start)).double()
    # The rule leaves a small error at each ReLU's kink. It is shared out by size.
    error = outputs(ends) - outputs(start) - shares.sum(1)
    shares += error[:, None] * shares.abs() / shares.abs().sum(1, keepdim=True).clamp(min=1e-30)
    return np.nan_to_num(shares.cpu().numpy())


def _columns(predictor: Predictor, width: int) -> dict[str, list[int]]:
    """The network's inputs that belong to each feature."""
    schema = predictor.schema
    columns = {name: list(range(width))[span] for name, span in predictor.pooler.spans.items()}
    if schema.task == "retrieval":
        assert schema.item is not None
        columns[schema.item] = list(range(predictor.pooler.width, width))
    numbers = numbers_of(schema.row_features)
    for place, feature in enumerate(numbers):
        columns[feature.name] = [width + place, width + len(numbers) + place]
    return columns

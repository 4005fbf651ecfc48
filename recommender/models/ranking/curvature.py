"""The Gauss-Newton terms of the ranking losses."""

import torch

from recommender.data.rows import EncodedRows, LabelledRows
from recommender.log.histories import SplitPart
from recommender.models.neural.curvature import CurvatureSums
from recommender.models.ranking.serving import RankingScorer


def add_curvature(sums: CurvatureSums, scorer: RankingScorer, examples: LabelledRows) -> None:
    """Add each target's output gradient, times the square root of its loss's second derivative.

    A table row's effect as part of a history is left out. Export's trials on the validation rows do
    include it.
    """
    rows: EncodedRows = examples
    if scorer.history_length:
        assert examples.user is not None and examples.time is not None
        rows = scorer.data.log.up_to(SplitPart.PAST).with_events_before(
            examples, examples.user, examples.time, scorer.history_length, as_live=True
        )
    inputs = scorer.network_input(rows)
    outputs = scorer.mixed_outputs(inputs.pooled.requires_grad_(), inputs.numbers)
    for target, column in zip(scorer.data.schema.targets, outputs.T, strict=True):
        (gradients,) = torch.autograd.grad(column.sum(), inputs.pooled, retain_graph=True)
        if target.task == "binary":
            probability = column.detach().sigmoid()
            gradients = gradients * (probability * (1 - probability)).sqrt()[:, None]
        sums.add(scorer.pooler.slots, examples.bags, gradients[:, : scorer.pooler.width])

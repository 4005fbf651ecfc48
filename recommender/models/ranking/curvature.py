"""The Gauss-Newton terms of the ranking losses."""

import torch

from recommender.data.rows import EncodedRows
from recommender.models.neural.curvature import CurvatureSums
from recommender.models.neural.pooling import FeaturePooler
from recommender.models.neural.serving import ServedWeights
from recommender.store.version_data import VersionData


def add_curvature(
    sums: CurvatureSums, weights: ServedWeights, data: VersionData, examples: EncodedRows
) -> None:
    """The gradient of the output, times the root of the loss's second derivative."""
    pooler = FeaturePooler(weights.tables, data.schema.features)
    inputs = pooler(examples)
    outputs = weights.network(inputs.pooled.requires_grad_(), inputs.numbers)
    (gradients,) = torch.autograd.grad(outputs.sum(), inputs.pooled)
    if data.schema.task == "binary":
        probability = outputs.detach().sigmoid()
        gradients *= (probability * (1 - probability)).sqrt()[:, None]
    sums.add(pooler.slots, examples.bags, gradients)

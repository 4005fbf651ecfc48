"""The network that works out shared columns once, against the network itself."""

import numpy as np
import pytest
import torch

from recommender.models.ranking import networks
from recommender.models.ranking.family import RankingOptions
from recommender.models.ranking.model import RankingModel
from recommender.models.ranking.shape import NetworkShape
from recommender.models.ranking.shared_columns import SharedColumnsDcn


@pytest.mark.parametrize("full_rank_width", [512, 8])
@pytest.mark.parametrize(("targets", "layers"), [(1, [16, 8]), (3, [8])])
def test_it_gives_the_networks_outputs(monkeypatch, full_rank_width, targets, layers):
    monkeypatch.setattr(networks, "_FULL_RANK_WIDTH", full_rank_width)
    torch.manual_seed(0)
    options = RankingOptions(dim=8, layers=layers)
    shape = NetworkShape(options, targets, [8, 8, 16], 2, [0], slice(0, 0))
    network = RankingModel(networks.Dcn, shape).requires_grad_(False)
    shared = SharedColumnsDcn(network)
    pooled, numbers = torch.randn(100, 32), torch.randn(100, 4)
    assert shared(pooled, numbers) is None

    for columns in (slice(8, 32), slice(0, 24), slice(0, 32)):
        inputs = pooled.clone()
        inputs[:, columns] = pooled[0, columns]
        inputs[50, 9] += 1  # a column is shared only if every row agrees
        wanted = network(inputs, numbers)
        np.testing.assert_allclose(shared(inputs, numbers), wanted, atol=1e-4, rtol=1e-4)


def test_many_candidates_score_as_each_does_alone(trained):
    predictor = trained.load("clicks").predictor
    rows = [{"item": f"i{n}"} for n in range(100)]
    together = predictor.predict(rows, {"user": "u1"}).scores
    assert predictor.served.scorer._shared_columns._own_weights.cache_info().currsize
    alone = [predictor.predict([row], {"user": "u1"}).scores[0] for row in rows]
    assert together == pytest.approx(alone, abs=1e-5)

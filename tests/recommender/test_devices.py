"""Every network trains and answers every verb under CUDA's rules on devices, as it does on CPU."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

from embeddings.train.sharded import ShardedTables
from recommender.config.filters import Condition
from recommender.inference.explain import explain
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.ranking.family import RankingFamily
from service.registry.loaded import LoadedModel
from tests.support import shop
from tests.support.jobs import CPU, Home
from tests.support.pretend_cuda import CARD, DeviceError, pretend_cuda, tag, unwatched
from tests.support.ranks import on_ranks
from training.fit import trainer

pytestmark = pytest.mark.slow

# A ranking network that is added is tested here without another edit.
JOBS = {
    network: shop.but(shop.CLICKS, model={"type": network}) for network in RankingFamily.type_names
}
JOBS["two_tower"] = shop.but(shop.BUYS, model={"layers": [16]}, train={"hard_negatives": 20})
JOBS["auto"] = shop.but(shop.NEXT, train={"refit": False})
JOBS["labels and history"] = shop.but(shop.BOTH, time="at", train={"refit": False})
JOBS["regression"] = shop.STARS | {"weight": "wait"}
SHORT = {
    "name": "m",
    "features": {"city": {"dim": 12}},
    "train": {"epochs": 1, "batch_size": 1024, "clip_value": 1},
    "export": {"bits": 4, "keep": 0.9},
}


@pytest.fixture(scope="module", params=JOBS)
def stored(request, tmp_path_factory, data):
    home, job = (
        Home(tmp_path_factory.mktemp("devices"), data),
        shop.but(JOBS[request.param], **SHORT),
    )
    return home, job, home.train(job)


def every_verb(model, reranker):
    predictor, recommender = model.predictor, model.recommender
    rows = [{"item": f"i{n}", "wait": n} for n in range(300)]
    rows += [{"tags": {"vector": [0.1] * 16}}, {"tags": "g1|g2", "user": "u2"}]
    context = {"user": "u1", "tags": ["g1"] * 100}
    wishes = ItemQuery(5, ["i1"], filter=[Condition(column="price", at_least=9)], fields=["title"])
    answers = [
        predictor.predict(rows),
        predictor.predict(rows, context),
        predictor.predict([]),
        explain(predictor, rows[-3:], context),
        look_up(predictor.served, "tags", [["g1", "new"], []], [[1, 2], []]),
        look_up(predictor.served, "city", [["c1"]]),
        recommender.recommend(UserQuery("u1", ["i2"]), wishes),
        recommender.recommend(UserQuery(), wishes),
        recommender.recommend(UserQuery("u1"), wishes, reranker.predictor),
        recommender.similar("i1", wishes),
        *recommender.recommend_batch([(UserQuery(user), ItemQuery(3)) for user in ("u1", "u2")]),
    ]
    return tree_flatten([asdict(answer) for answer in answers])


def test_every_verb_gives_the_cpus_answers(stored, trained):
    folders = stored[0].registry.folder("m"), trained.registry.folder("stars")
    expected, shape = every_verb(*map(LoadedModel, folders))
    with pretend_cuda():
        models = [LoadedModel(folder, "cuda").warmed() for folder in folders]
        assert all(
            weights.is_cuda for weights in models[0].served.scorer.weights.network.parameters()
        )
        on_card, own_shape = every_verb(*models)
    assert own_shape == shape
    for value, wanted in zip(on_card, expected, strict=True):
        if isinstance(wanted, float | np.ndarray):
            np.testing.assert_allclose(value, wanted, rtol=1e-3, atol=1e-4)
        else:
            assert value == wanted


class TablesOnTheCard(ShardedTables):
    """TorchRec itself runs on the CPU. Its vectors, their gradients and its shards cross over."""

    def __init__(self, plans, slots, optimizer, epsilon, device, scratch):
        with unwatched():
            super().__init__(plans, slots, optimizer, epsilon, CPU, scratch)
        for shard in self.shards:
            for part in shard.parts:
                tag(part, CARD)

    def lookup(self, staged):
        with unwatched():
            pooled = super().lookup(staged)

        def hand_back(gradient):
            gradient = gradient.cpu()
            with unwatched():
                pooled.backward(gradient)

        crossed = pooled.detach().to(CARD).requires_grad_(pooled.requires_grad)
        if pooled.requires_grad:
            crossed.register_hook(hand_back)
        return crossed


def test_training_validation_and_checkpoints_give_the_cpus_curve(stored, monkeypatch):
    home, job, on_cpu = stored
    monkeypatch.setattr(trainer, "ShardedTables", TablesOnTheCard)

    def fit_and_load_again(run):
        with pretend_cuda():
            trainer.Trainer(run, CARD).fit()
            return trainer.Trainer(run, CARD).state.curve

    (curve,) = on_ranks(1, fit_and_load_again, home.prepare(job))
    assert [dict(point) for point in curve] == [
        pytest.approx(dict(point), abs=1e-3) for point in on_cpu.training.curve
    ]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.from_numpy(np.ones(3, np.float32))]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: (x * 2)[1:].numpy(),
    ],
)
def test_the_pretence_catches_what_cuda_would(fault):
    with pretend_cuda():
        x = torch.ones(3, device="cuda")
        assert (x[torch.tensor([0])] * torch.tensor(2)).cpu().numpy() == [2]  # which CUDA allows
        with pytest.raises(DeviceError):
            fault(x)

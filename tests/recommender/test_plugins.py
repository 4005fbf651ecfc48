"""Networks, sources and feature types from another package, and the contracts that they keep."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import shardrec
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.inference.explain import explain
from recommender.models.neural.peak_memory import peak_floats
from recommender.models.ranking.networks import NETWORKS
from recommender.models.registry import family_of
from recommender.models.sequence.network import Transformer
from shardrec.testing import contract
from tests.support import shop
from tests.support.live import Live
from tests.support.plugins import Followers, Gru, Pairs, Postcode, installed
from tests.support.site import site_of

PAIRS = shop.but(shop.CLICKS, model={"type": "pairs", "hidden": 8}, features={"city": {"dim": 8}})
ROWS = [{"user": f"u{user}", "item": f"i{item}"} for user in range(8) for item in range(12)]
LIKED = np.array([shop.group(row["user"]) == shop.group(row["item"]) for row in ROWS])


@pytest.fixture
def toys(tmp_path, monkeypatch):
    with installed(tmp_path / "site", monkeypatch):
        yield


class OurTransformer(Transformer):
    class Options(shardrec.Options):
        blocks: int = 2
        heads: int = 2


@pytest.mark.parametrize(
    "plugin", [*NETWORKS.values(), OurTransformer, Pairs, Gru, Followers, Postcode]
)
def test_our_networks_and_the_toys_keep_their_contracts(plugin):
    checks = contract(plugin, values=["AB1 2CD", "X9"])
    assert checks
    for check in checks:
        check()


class Centred(Pairs):
    def forward(self, embeddings, numbers):
        return super().forward(embeddings - embeddings.mean(0), numbers)


class Unstored(Pairs):
    def __init__(self, shape):
        super().__init__(shape)
        self.scale = torch.rand(1)

    def forward(self, embeddings, numbers):
        return super().forward(embeddings * self.scale, numbers)


class Detached(Pairs):
    def forward(self, embeddings, numbers):
        return super().forward(embeddings.detach(), numbers)


class TooWide(Pairs):
    def forward(self, embeddings, numbers):
        return self.linear.bias.sum() * embeddings.flatten(1)


class LooksAhead(Gru):
    def forward(self, tokens):
        return super().forward(tokens.flip(1)).flip(1)


class Remembers(Followers):
    def fit(self, data):
        self.options = self.options.model_copy(update={"steps": 2})
        return super().fit(data)

    def score(self, arrays, history):
        items, scores = super().score(arrays, history)
        return items, scores * self.options.steps


class Numbers(shardrec.Feature):
    def ids(self, value):
        self.seen = [*getattr(self, "seen", []), value]
        return [len(self.seen)]


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Centred, "depends on the other rows"),
        (Unstored, "neither a parameter nor a buffer"),
        (Detached, "no gradient reaches"),
        (TooWide, r"is \[32, 64\], not \[32, 1\]"),
        (LooksAhead, "depends on later tokens"),
        (Remembers, "that `fit` did not return"),
        (Numbers, "depends on the values before it"),
    ],
)
def test_a_contract_names_what_a_class_does_wrong(plugin, message):
    with pytest.raises(AssertionError, match=message):
        for check in contract(plugin, values=["a", "b"]):
            check()


class Lazy(Pairs):
    def __init__(self, shape):
        super().__init__(shape)
        self.head = nn.LazyLinear(1)


class Raises(Pairs):
    def forward(self, embeddings, numbers):
        return {}["oops"]


class Listed(Followers):
    def fit(self, data):
        return {"counts": [1]}


class Hashes(shardrec.Feature):
    def ids(self, value):
        return [hash(value) % 100]


class Short(shardrec.Feature):
    def ids(self, value):
        return value[5]


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Unstored, "model.type: the network 'pairs' cannot be used: some state is neither"),
        (Lazy, "a lazy layer"),
        (Raises, r"KeyError: 'oops' \(test_plugins.py, line \d+\)"),
        (LooksAhead, "'gru' cannot be used: a state depends on later tokens"),
        (Listed, "model.sources: 'followers' has failed: `fit` must return dense NumPy arrays"),
        (Hashes, "features.unused: the type 'postcode' cannot be used: it calls `hash`"),
        (Short, "line 2, column 'unused': 'x' makes the plug-in 'postcode' fail: IndexError"),
    ],
)
def test_a_job_refuses_a_faulty_plugin_by_name(home, toys, monkeypatch, plugin, message):
    jobs = {
        Pairs: PAIRS,
        Gru: shop.but(shop.NEXT, model={"type": "gru"}),
        Followers: shop.but(shop.NEXT, model={"sources": "followers"}, train={"epochs": 1}),
        shardrec.Feature: shop.but(shop.CLICKS, features={"unused": "postcode"}),
    }
    monkeypatch.setattr("recommender.plugins.load_class", lambda *_: plugin)
    with pytest.raises(InputError, match=message):
        home.train(jobs[plugin.__base__])


def test_a_network_that_reads_its_values_is_measured_too():
    class Reads(nn.Linear):
        def forward(self, input):
            return super().forward(input[input.sum(1) >= 0])

    assert peak_floats(lambda: Reads(8, 100), [(50, 8)]) >= 50 * 100


def test_a_ranking_network_gets_all_that_ours_have(home, toys):
    result = home.train(shop.but(PAIRS, time="at", export={"bits": 4}))
    assert [each.model_dump() for each in result.plugins] == [
        {"group": "shardrec.models", "name": "pairs", "package": "toys", "version": "1.2"}
    ]
    assert result.metrics["network"]["test"]["auc"] > 0.85
    assert {table.bits for table in result.tables} == {4}

    predictor = home.load("clicks").predictor
    scores = np.array(predictor.predict(ROWS).scores)
    assert (scores[LIKED, None] > scores[~LIKED]).mean() > 0.9
    assert predictor.predict(ROWS[:1]).scores == pytest.approx(scores[:1], abs=1e-5)
    explanation = explain(predictor, ROWS[:1])
    logits = [np.log(p / (1 - p)) for p in (*explanation.scores, explanation.baseline)]
    assert sum(explanation.contributions[0].values()) == pytest.approx(
        -np.diff(logits)[0], abs=1e-3
    )

    warm = shop.but(PAIRS, time="at", train={"warm_start": "live", "epochs": 1})
    assert home.train(warm).metrics["network"]["test"]["auc"] > 0.85
    with pytest.raises(InputError, match="model.hidden: differs from version"):
        home.train(shop.but(warm, model={"hidden": 4}))


def test_a_sequence_network_learns_what_comes_next(home, toys):
    home.train(shop.but(shop.NEXT, model={"type": "gru"}, train={"epochs": 6}))
    live = Live(home, "next")
    firsts = [live.recommend(history=[f"i{n}"], k=3).ids for n in range(40)]
    assert np.mean([shop.follower(f"i{n}") in ids for n, ids in enumerate(firsts)]) > 0.7


def test_a_source_joins_the_blend_and_copes_with_new_items(home, toys):
    sources = [{"type": "followers", "steps": 1}]
    job = shop.but(shop.NEXT, model={"sources": sources}, train={"epochs": 1}, catalogue="all")
    result = home.train(job)
    assert [each.name for each in result.plugins] == ["followers"]
    assert "followers" in [source.name for source in result.sources]
    assert result.metrics["followers"]["valid"]["ndcg@10"] > 0.7

    live = Live(home, "next")
    live.had("newcomer", "i8", "brand-new")
    assert live.recommend("newcomer", k=3).ids[0] == "i12"
    assert len(live.recommend(history=["brand-new"], k=3).ids) == 3


def test_a_feature_type_joins_the_job_file(here, toys):
    numbers = np.arange(3000)
    codes = [f"{'AB'[n % 2]}{'XY'[n // 2 % 2]}{n}" for n in numbers]
    pd.DataFrame({"code": codes, "y": numbers % 4 == 3}).to_csv(here.data / "log.csv", index=False)
    job = {
        "name": "m",
        "task": "binary",
        "label": "y",
        "data": {"train": "log.csv", "allow": "leak"},
    }
    result = here.train(job | {"features": {"code": {"type": "postcode", "length": "2"}}})
    assert result.features == {"code": "postcode"} and result.tables[0].rows == 5

    predictor = here.load("m").predictor
    prediction = predictor.predict([{"code": "BY1234"}, {"code": "BX1234"}, {}])
    assert prediction.scores[0] > 0.8 > 0.2 > prediction.scores[1]
    assert prediction.unknown == [[], [], ["code"]]
    with pytest.raises(InputError, match=r"rows\[0\].code: 7 is no postcode"):
        predictor.predict([{"code": 7}])


def test_a_task_can_be_sent_a_plugins_family_and_feature(toys):
    family = family_of(parse_job(shop.but(PAIRS, features={"city": {"type": "postcode"}})))
    assert pickle.loads(pickle.dumps(family)) == family


@pytest.mark.parametrize(
    ("job", "model", "message"),
    [
        (PAIRS, {"type": "pair"}, "Did you mean 'pairs'"),
        (PAIRS, {"type": "tests.support.plugins:Pairs"}, "model.type: should be"),
        (PAIRS, {"type": "source:followers"}, "model.type: should be"),
        (PAIRS, {"hiden": 3}, "Did you mean 'hidden'"),
        (PAIRS, {"hidden": "wide"}, "model.hidden: should be"),
        (shop.CLICKS, {"type": "broken"}, "'broken' .* cannot be imported"),
        (shop.CLICKS, {"type": "no_network"}, "must be a subclass of shardrec.RankingNetwork or"),
        (shop.CLICKS, {"type": "gru"}, "the binary task needs"),
        (shop.CLICKS, {"type": "dcn", "hidden": 8}, "unknown key 'hidden'"),  # ours stands
        (shop.BUYS, {"sources": "followers"}, "and `model.type: auto`"),
        (shop.NEXT, {"sources": "folowers"}, r"sources\[0\].*Did you mean 'followers'"),
        (shop.NEXT, {"sources": "popular"}, "has a source called 'popular' already"),
        (shop.NEXT, {"sources": [{"type": "followers", "step": 2}]}, "Did you mean 'steps'"),
    ],
)
def test_a_mistake_about_a_plugin_is_named(toys, job, model, message):
    with pytest.raises(InputError, match=message):
        family_of(parse_job(shop.but(job, model=model)))


def test_a_server_that_lacks_a_plugin_names_it_and_keeps_the_old_version(
    copied, tmp_path, monkeypatch
):
    with installed(tmp_path / "site", monkeypatch):
        version = copied.train(shop.but(PAIRS, train={"epochs": 1}, promote="never")).version
    with site_of(copied) as site:
        before = site.ask("clicks", "predict", rows=ROWS[:1])
        refusal = site.http.put("/v1/models/clicks/live", json={"version": version})
        assert "model type 'pairs'" in refusal.text and "toys 1.2" in refusal.text

        copied.registry.promote("clicks", version)  # as a machine that has the plug-in would
        assert site.ask("clicks", "predict", rows=ROWS[:1]) == before
        assert 'shardrec_model_refused{model="clicks"} 1' in site.http.get("/metrics").text

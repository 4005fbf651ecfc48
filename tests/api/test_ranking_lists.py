"""A ranking model answers `predict` and `recommend` alike, with or without live events."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import shop
from tests.support.jobs import Home, with_models_of
from tests.support.site import site_of

JOB = shop.BOTH | {
    "name": "shop",
    "data": {"train": "genres.csv"},
    "features": {"genre": "id"},
    "train": {"epochs": 2},
}
ANONYMOUS = {"name": "plain", "task": "binary", "label": "click", "data": JOB["data"]}
LOG = shop.log().assign(genre=lambda rows: "g" + rows.item.map(shop.group).astype(str))


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    (folder / "data").mkdir()
    LOG.to_csv(folder / "data/genres.csv", index=False)
    home = Home(folder / "home", folder / "data")
    home.train(JOB)
    home.train(ANONYMOUS | {"features": {"genre": "id"}, "train": {"epochs": 1}})
    with site_of(home) as site:
        yield site


def test_predict_knows_the_item_features_that_were_learnt_from_the_log(ranking):
    items = ranking.ask("shop", "recommend", user="u1", k=20)["items"]
    rows = [{"item": item["id"]} for item in items]
    reply = ranking.ask("shop", "predict", rows=rows, context={"user": "u1"})
    assert reply["scores"] == pytest.approx([item["score"] for item in items], abs=1e-5)
    assert not any(reply["unknown"])


def test_an_item_that_was_shown_and_not_clicked_may_be_listed_again(ranking):
    clicks = LOG[LOG.user == "u1"].groupby("item").click.max()
    listed = set(ranking.listed("recommend", user="u1"))
    assert set(clicks.index) & listed == set(clicks.index[clicks == 0])


def test_an_objective_orders_a_fallback_list_too(ranking, trained, tmp_path):
    def orders(site, model, **more):
        replies = [
            site.ask(model, "recommend", user="nobody", objective={"stars": sign}, **more)
            for sign in (1, -1)
        ]
        assert all(reply["fallback"] for reply in replies)
        return [{item["id"] for item in reply["items"]} for reply in replies]

    highest, lowest = orders(ranking, "shop")
    assert not highest & lowest
    with site_of(with_models_of(tmp_path, trained, ranking.home)) as site:
        highest, lowest = orders(site, "buys", rerank="shop")
        assert not highest & lowest


def test_evaluating_on_the_training_file_is_flagged(ranking):
    ranking.write("renamed.csv", LOG)
    ranking.write("later.csv", shop.log(2000, seed=1).assign(genre="g1"))

    def is_flagged(path):
        job = ranking.finished(ranking.ask("plain", "evaluate", 202, path=path))
        return "training rows" in " ".join(job["evaluation"]["notes"])

    assert is_flagged("renamed.csv") and not is_flagged("later.csv")


def test_a_model_without_a_user_cannot_be_split(ranking):
    refusal = ranking.call("PUT", "models/plain/traffic", {"shares": {"1": 1.0}}, 422)
    assert "has no `user`" in refusal["detail"]


def bursts(visits=5000):
    """In a visit of eight impressions a user clicks on most items, or on next to none."""
    random = np.random.default_rng(2)
    user = random.integers(400, size=visits).repeat(8)
    start = np.sort(random.uniform(0, 30 * 86400, visits)).repeat(8)
    item = random.integers(80, size=len(user))
    logits = random.choice([-3, 2], visits).repeat(8) + random.normal(0, 1.3, 80)[item]
    at = (1.7e9 + start + np.tile(np.arange(8) * 20, visits)).astype(int)
    click = (random.random(len(user)) < 1 / (1 + np.exp(-logits))).astype(int)
    return pd.DataFrame({"user": user, "item": item, "at": at, "click": click}).sort_values("at")


@pytest.mark.slow
def test_a_history_does_no_harm_without_events_and_helps_with_them(empty_site):
    site = empty_site
    log = bursts()
    later = log[34_000:]
    site.write("log.csv", log[:34_000])
    job = ANONYMOUS | {"user": "user", "item": "item", "time": "at", "data": {"train": "log.csv"}}
    site.train(job | {"model": {"history": 0}})
    report = site.train(job | {"name": "shop"})["metrics"]

    def served(model):
        scores = site.ask(model, "predict", rows=later.to_dict("records"))["scores"]
        return roc_auc_score(later.click, scores)

    without_events = served("shop")
    assert without_events > served("plain") - 0.015  # two runs of one job differ by so much
    assert without_events == pytest.approx(report["without_events"]["valid"]["auc"], abs=0.04)
    site.send(*later.rename(columns={"at": "time", "click": "type"}).to_dict("records"))
    assert served("shop") == pytest.approx(report["served"]["valid"]["auc"], abs=0.04)
    assert served("shop") > without_events + 0.15

"""Several targets on shared tables."""

import numpy as np
import pandas as pd
import pytest

from recommender.config.job import MAX_LABELS
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.registry import family_of
from recommender.tasks import HERE
from service.cli import batch, show
from service.cli.batch_model import BatchModel
from tests.support import shop
from tests.support.jobs import Home, losses, with_workers
from tests.support.ranks import on_ranks

LABELS = {
    "click": {"task": "binary", "column": "click"},
    "stars": {"task": "regression", "column": "stars", "max_drop": 0.05},
    "return": {"task": "binary", "column": "fate", "in": ["returned"]},
}
JOB = shop.BOTH | {"labels": LABELS, "data": {"train": "log.csv", "split": {"valid": 0.45}}}
JOB["features"] = {"wait": "number"}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A third of the rows lack stars, and a fifth a fate. Every item below i64 is returned."""
    folder = tmp_path_factory.mktemp("labels")
    log = shop.log(rows=16_000, users=100)
    log["fate"] = np.where(log.item.str[1:].astype(int) < 64, "returned", "kept")
    log.loc[::3, "stars"] = None
    log.loc[::5, "fate"] = None
    log["click"] = log.click.astype("Int64")
    log.loc[::30, "click"] = None
    log.to_csv(folder / "log.csv", index=False)
    home = Home(folder / "home", folder)
    return home, home.train(shop.but(JOB, train={"epochs": 10}))


def test_each_label_is_learnt_from_the_rows_that_have_it(three, capsys):
    home, result = three
    click, stars, returned = (each.metrics["served"]["valid"] for each in result.labels.values())
    assert click["auc"] > 0.9 and stars["rmse"] < 4 and returned["auc"] > 0.99
    assert returned["calibration"] == pytest.approx(1, abs=0.02)  # a blank is not a no
    assert result.task == "binary" and result.metrics == result.labels["click"].metrics
    assert [(each.reason, each.rows) for each in result.checks.dropped] == [
        ("every label is blank", 534)
    ]
    assert [(leak.feature, leak.label) for leak in result.checks.leaks] == [("item", "return")]
    assert result.labels["return"].importance[0].feature == "item"
    assert not result.labels["stars"].reliability and result.labels["return"].reliability
    assert [table.name for table in result.tables] == ["user", "item"]
    show.version(result, as_json=False)
    assert "The label 'stars':" in capsys.readouterr().out

    of_one_taste = [f"u{n}" for n in range(1, 100, shop.GROUPS)]
    predicted = home.load("both").predictor.predict(
        [{"user": user, "item": item} for user in of_one_taste for item in ("i5", "i90")]
    )
    assert predicted.scores == predicted.outputs["click"] and list(predicted.outputs) == list(
        LABELS
    )
    by_item = {name: np.reshape(each, (-1, 2)).mean(0) for name, each in predicted.outputs.items()}
    assert by_item["stars"] == pytest.approx([120, 100], abs=7)
    assert by_item["return"] == pytest.approx([1, 0], abs=0.1)


def test_compression_is_held_to_each_label_s_budget(three):
    home, result = three
    assert result.compression.max_drops == {"click": 0.0005, "stars": 0.05, "return": 0.0005}
    generous = home.export("both", 1, promote=False, max_drop=0.5).compression
    assert generous.max_drops == result.compression.max_drops | {"click": 0.5}
    refused = [trial for trial in generous.trials if not trial.accepted]
    assert any(trial.drop < 0.5 and trial.drops["stars"] > 0.05 for trial in refused)
    assert all(trial.drops["stars"] <= 0.05 for trial in generous.trials if trial.accepted)


def test_an_objective_is_a_weighted_sum_in_recommend_and_rerank(three, trained):
    model = three[0].load("both", 1)
    objective = {"click": 1, "stars": 0.01, "return": -2}
    user = UserQuery("u1", exclude_seen=False, objective=objective)
    lists = [
        model.recommender.recommend(user, ItemQuery(8)),
        trained.load("buys").recommender.recommend(user, ItemQuery(8), model.predictor),
    ]
    in_bulk = model.recommender.for_users(["u1"], ItemQuery(8), user)
    assert in_bulk.ids_by_user == [lists[0].ids] and in_bulk.scores.tolist() == lists[0].scores
    for listed in lists:
        outputs = model.predictor.predict(
            [{"item": id} for id in listed.ids], {"user": "u1"}
        ).outputs
        sums = sum(weight * np.array(outputs[name]) for name, weight in objective.items())
        assert listed.scores == pytest.approx(sums, abs=1e-4)
        assert all(int(id[1:]) >= 64 and shop.group(id) == 1 for id in listed.ids)

    for recommender, weights, message in [
        (model.recommender, {"clik": 1}, "Did you mean 'click'"),
        (model.recommender, {"click": 0}, "needs a weight that is not 0"),
        (trained.load("clicks").recommender, {"click": 1}, "whose job has `labels`"),
    ]:
        with pytest.raises(InputError, match=message):
            recommender.recommend(UserQuery("u1", objective=weights), ItemQuery())


def test_files_get_a_column_and_evaluations_a_metric_for_each_label(three, monkeypatch):
    home, _ = three
    rows = pd.read_csv(home.data / "log.csv", nrows=300).assign(**{"score.stars": "mine"})
    rows.to_csv(home.data / "rows.csv", index=False)
    monkeypatch.chdir(home.data)
    batch.predict(
        HERE, BatchModel(home.load("both", 1).folder), "rows.csv", "scores.csv", False, False
    )
    scored = pd.read_csv("scores.csv")
    assert list(scored)[-5:] == [
        "input_score.stars",
        "score",
        *(f"score.{name}" for name in LABELS),
    ]
    metrics = home.evaluate("both", "rows.csv", [1]).contenders[0].metrics
    errors = (scored["score.stars"] - scored.stars).dropna()
    assert metrics["stars.rmse"] == pytest.approx((errors**2).mean() ** 0.5, rel=1e-4)


def test_a_warm_start_needs_the_same_labels(three):
    home, _ = three
    warm = shop.but(JOB, train={"warm_start": 1, "epochs": 1}, promote="if_better")
    assert home.train(warm).labels["stars"].metrics["fp32"]["valid"]["rmse"] < 4
    with pytest.raises(InputError, match="labels: differs from version 1"):
        home.train(warm | {"labels": {"click": LABELS["click"]}})


def test_versions_with_different_main_labels_are_not_compared_and_a_narrow_table_is_named(three):
    labels = dict(reversed(LABELS.items()))
    job = shop.but(JOB | {"labels": labels}, model={"dim": 4}, train={"epochs": 1})
    result = three[0].train(job | {"promote": "if_better"})
    assert not result.promoted and "has another main label" in result.held[0]
    assert "The table 'item' has no linear weights" in str(result.notes)


def test_a_label_that_no_row_has_or_that_cannot_be_read_is_refused(here):
    (here.data / "log.csv").write_text("user,item,wait,click,stars\nu,i,1,1,\nv,i,2,0,\n")
    job = JOB | {"labels": shop.BOTH["labels"], "data": {"train": "log.csv", "split": {"valid": 0}}}
    with pytest.raises(InputError, match="labels.stars: is blank in every training row"):
        here.train(job)
    (here.data / "log.csv").write_text("user,item,wait,click,stars\nu,i,1,1,4\nv,i,2,,many\n")
    with pytest.raises(InputError, match="line 3.*'many'"):
        here.train(job)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "binary"}, "task: `labels` takes its place"),
        ({"label": "click"}, "label: `labels` takes its place"),
        ({"labels": {}}, "task: is required"),
        ({"labels": {"a": {"column": "click"}}}, "labels.a.task: is required"),
        ({"labels": {"a": LABELS["stars"] | {"at_least": 3}}}, "only a column's name"),
        ({"labels": {"a": LABELS["stars"]}, "export": {"max_drop": 1}}, "gives that too"),
        ({"labels": dict.fromkeys("abcdefghijklmnopq", LABELS["click"])}, "at most 16"),
        ({"features": {"stars": "number"}}, "would give the answer away"),
    ],
)
def test_a_mistake_in_labels_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        parse_job(JOB | changes)


def test_many_labels_get_wider_rows():
    labels = {f"n{number}": LABELS["click"] for number in range(MAX_LABELS)}
    family = family_of(parse_job(JOB | {"labels": labels}))
    assert [(slot.dim, family.fixed_columns(slot)) for slot in family.slots] == [(32, 16)] * 2


@pytest.mark.slow
def test_two_workers_give_the_losses_of_one_with_labels_and_histories(home):
    job = shop.but(shop.BOTH, time="at", tables={"sharding": "row_wise"}, train={"refit": False})
    run = home.prepare(job, workers=2)
    shared, _ = on_ranks(2, losses, run)
    (alone,) = on_ranks(1, losses, with_workers(run, 1))
    assert shared == pytest.approx(alone, rel=1e-4)

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn import metrics as reference

from embeddings.bags import Bags
from embeddings.keys import id_key
from recommender.config.loader import parse_job
from recommender.errors import InputError, ShardrecError
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.neural.objective import ValidationScores
from recommender.models.two_tower.objective import sampled_softmax
from recommender.store import layout
from recommender.store.vocabulary import Vocabulary
from tests.support import shop
from tests.support.jobs import CPU, fit, losses, with_workers
from tests.support.ranks import on_ranks
from training.evaluate.metrics import evaluate_rankings, evaluate_scores
from training.fit.checkpoint_files import latest_state
from training.fit.trainer import Interruptions, Trainer

JOB = shop.but(
    shop.CLICKS,
    train={"epochs": 2, "batch_size": 512, "warmup_steps": 30},
    tables={"sharding": "row_wise"},
)


def stop_at(run, step):
    trainer = Trainer(run, CPU)
    trainer._interruptions = lambda: Interruptions(stop=trainer.state.total_steps == step)
    trainer.fit()


@pytest.mark.slow
def test_saved_on_two_workers_and_resumed_on_one_and_on_three(home):
    # With no ReLU, which rounding could switch on for one count of workers and off for another.
    job = shop.but(JOB, model={"layers": []})
    home.train(job)
    on_ranks(2, stop_at, run := home.prepare(job, 2), 20)
    assert (
        latest_state(run.folder).epoch,
        latest_state(run.folder).step,
        latest_state(run.folder).finished,
    ) == (1, 4, False)
    for workers in (1, 3):
        folder = home.new_folder()
        shutil.copytree(run.folder.path, folder.path)
        result = home.finish(replace(with_workers(run, workers), folder=folder))
        assert (result.training.workers, result.training.restarts) == (workers, 1)
        for name, tensor in home.weights("clicks").items():
            np.testing.assert_allclose(
                tensor, home.weights("clicks", 1)[name], atol=1e-5, rtol=1e-4
            )


def test_checkpoints_come_by_time_and_old_ones_go(home, monkeypatch):
    from training.fit import checkpoints

    saved, save = [], checkpoints.save
    monkeypatch.setattr(
        checkpoints,
        "save",
        lambda run, state, *rest: (saved.append(state.step), save(run, state, *rest)),
    )
    on_ranks(
        1, fit, run := home.prepare(shop.but(JOB, train={"checkpoint_seconds": 1e-6, "epochs": 1}))
    )
    assert saved == [*range(1, 18), 0]
    assert [path.name for path in run.folder.checkpoints.iterdir()] == [
        latest_state(run.folder).best
    ]


def test_early_stopping_keeps_the_best_epoch(home):
    result = home.train(shop.but(shop.CLICKS, train={"epochs": 50}))
    by_epoch = [point.metric for point in result.training.curve if point.metric]
    assert result.training.best_epoch == np.argmax(by_epoch) + 1 < len(by_epoch) < 50
    assert result.metrics["network"]["valid"]["auc"] == pytest.approx(max(by_epoch), abs=1e-6)


def validation_scores(run):
    (trainer := Trainer(run, CPU)).fit()
    return trainer.objective.validate(trainer.tables.read)


@pytest.mark.slow
def test_the_bundle_at_32_bits_gives_the_trainers_scores(home):
    run = home.prepare(shop.but(JOB, train={"epochs": 1}, export={"bits": 32, "keep": 1}), 2)
    trained = ValidationScores.concat(on_ranks(2, validation_scores, run))
    chosen = home.finish(run).calibration
    mixed = trained.outputs + chosen.linear_share * (trained.linear_outputs - trained.outputs)
    ours = expit(chosen.slope * mixed[:, 0] + chosen.shift)
    rows = pd.read_parquet(home.registry.folder("clicks") / layout.held_out("valid"))
    served = home.load("clicks").predictor.predict(rows.to_dict("records")).scores
    np.testing.assert_allclose(np.sort(ours), np.sort(served), atol=1e-5)


def test_a_loss_of_nan_fails_and_says_so(home):
    with pytest.raises(ShardrecError, match="The loss became (nan|inf)"):
        home.train(shop.but(JOB, train={"lr": 1e30, "dense_lr": 1e30}))
    assert home.registry.names() == []


def test_labels_of_one_class_give_a_null_metric_with_the_reason(here):
    log = shop.log(500)
    log.to_csv(here.data / "log.csv", index=False)
    log.query("click == 1").to_csv(here.data / "valid.csv", index=False)
    result = here.train(JOB | {"data": {"train": "log.csv", "valid": "valid.csv"}, "features": {}})
    assert result.metrics["served"]["valid"]["auc"] is None
    assert "The valid AUC is null: every label is 1." in result.notes


def test_weights_shape_the_loss(here):
    rows = pd.DataFrame({"x": 1, "y": [0, 1] * 2000, "w": [1, 3] * 2000, "n": range(4000)})
    rows.to_csv(here.data / "log.csv", index=False)
    job = {
        "name": "m",
        "task": "binary",
        "label": "y",
        "features": {"x": "number"},
        "train": {"epochs": 8},
    }
    for weight, chance in (("w", 0.75), ({"column": "w", "transform": "log1p"}, 2 / 3)):
        here.train(job | {"data": {"train": "log.csv", "split": {"valid": 0}}, "weight": weight})
        assert here.load("m").predictor.predict([{"x": 1}]).scores == [
            pytest.approx(chance, abs=0.03)
        ]


@pytest.mark.slow
def test_weighted_lists_and_shared_tables_train_as_they_serve(here):
    log = shop.log(3000).assign(past=lambda log: log.item.shift() + "|" + log.item, share="0.5|2")
    log[1:].to_csv(here.data / "log.csv", index=False)
    features = {"past": {"type": "ids", "table": "item", "weights": "share", "pooling": "sum"}}
    result = here.train(JOB | {"data": {"train": "log.csv"}, "features": features}, workers=2)
    assert [table.name for table in result.tables] == ["user", "item"]
    best = max(point.metric or 0 for point in result.training.curve)
    assert result.metrics["network"]["valid"]["auc"] == pytest.approx(best, abs=1e-4)


def test_only_the_hardest_negatives_get_gradient():
    logits = torch.tensor([[0.0, 9.0, 3.0, 2.0, 1.0, 8.0]], requires_grad=True)
    chance = torch.tensor([0, 0, 0, 0, 0, torch.inf])  # the last was not drawn
    known, target = (torch.tensor([0, 0]), torch.tensor([0, 1])), (torch.tensor([0]),) * 2
    for hardest, signs in ((2, [-1, 0, 1, 1, 0, 0]), (None, [-1, 0, 1, 1, 1, 0])):
        (gradient,) = torch.autograd.grad(
            sampled_softmax(logits, chance, known, target, hardest), logits
        )
        assert gradient.sign().tolist() == [signs]


@pytest.mark.parametrize("job", [shop.CLICKS, shop.BUYS], ids=["binary", "retrieval"])
def test_dropout_is_the_jobs_whatever_its_prepared_data_says(home, job):
    run = home.prepare(job)
    without = replace(run, spec=parse_job(shop.but(job, model={"dropout": 0})))
    assert on_ranks(1, losses, run) != on_ranks(1, losses, without)
    assert on_ranks(1, losses, without) == on_ranks(1, losses, home.prepare(without.spec.stored()))


def test_hard_negatives_reach_the_job(home):
    results = [
        home.train(shop.but(shop.BUYS, train={"epochs": 1, "hard_negatives": n})) for n in (None, 3)
    ]
    assert results[1].training.curve[0].loss < results[0].training.curve[0].loss - 1


def test_no_held_out_row_reaches_a_history_that_is_scored_against_it(here):
    """In a log of pure chance, a leak is the only way to beat chance."""
    shop.log().to_csv(here.data / "log.csv", index=False)
    data = {"train": "log.csv", "split": {"valid": 0.1, "test": 0.1}}
    metrics = here.train(shop.BUYS | {"data": data, "features": {}}).metrics
    for part in ("valid", "test"):
        assert (
            metrics["served"][part]["ndcg@10"] < 1.3 * metrics["popularity"][part]["ndcg@10"] < 0.12
        )


def test_retrieval_beats_popularity_and_reports_what_the_trainer_saw(trained):
    result = trained.registry.version("buys", 1)
    assert (
        result.metrics["served"]["test"]["ndcg@10"]
        > 3 * result.metrics["popularity"]["test"]["ndcg@10"]
    )
    best = max(point.metric or 0 for point in result.training.curve)
    assert result.metrics["fp32"]["valid"]["ndcg@10"] == pytest.approx(best, abs=1e-4)


def test_metrics_equal_those_of_scikit_learn():
    random = np.random.default_rng(0)
    labels, scores = random.integers(2, size=500), random.uniform(0.1, 0.9, 500).round(1)
    assert evaluate_scores("binary", scores, labels).metrics == pytest.approx(
        {
            "auc": reference.roc_auc_score(labels, scores),
            "logloss": reference.log_loss(labels, scores),
            "calibration": scores.mean() / labels.mean(),
        }
    )
    assert evaluate_scores("regression", scores, labels).metrics == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(labels, scores),
            "mae": reference.mean_absolute_error(labels, scores),
        }
    )
    wanted, ranks = random.random((40, 50)) < 0.25, random.random((40, 50))
    verdict = evaluate_rankings(
        np.argsort(-ranks)[:, :10], Bags.of([np.flatnonzero(row) for row in wanted]), 50
    )
    assert verdict.main == pytest.approx(reference.ndcg_score(wanted, ranks, k=10))


def test_the_standard_error_of_a_drop_matches_the_bootstrap():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=2000)
    good = 1 / (1 + np.exp(-labels - random.normal(size=2000)))
    worse = (good + random.normal(0, 0.05, 2000)).clip(0.01, 0.99)

    def drop(rows):
        return evaluate_scores("binary", worse[rows], labels[rows]).against(
            evaluate_scores("binary", good[rows], labels[rows])
        )

    spread = np.std([drop(random.integers(2000, size=2000)).gain for _ in range(300)])
    assert drop(slice(None)).standard_error == pytest.approx(spread, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("job", [shop.CLICKS, shop.BUYS], ids=["binary", "retrieval"])
def test_a_warm_start_keeps_what_was_known_and_adds_what_is_new(copied, tmp_path, job):
    home, name = replace(copied, data=shutil.copytree(copied.data, tmp_path / "data")), job["name"]
    today = shop.log(2000, seed=1, users=20).replace(
        {"user": {"u0": "newcomer"}, "item": {"i0": "novel"}}
    )
    today.assign(wait=500).to_csv(home.data / "log.csv", index=False)
    pd.read_csv(home.data / "items.csv")[:20].to_csv(home.data / "items.csv", index=False)
    home.export(name, bits=32, keep=1)
    old, old_weights = home.load(name), home.weights(name)
    result = home.train(
        shop.but(
            job,
            train={"warm_start": "live", "epochs": 1},
            export={"bits": 32, "keep": 1},
            catalogue="all",
            promote="always",
        ),
        2,
    )
    new = home.load(name)
    assert result.parent == old.version and new.schema.features == old.schema.features

    def stored(model, weights, id):
        vocabulary = Vocabulary(home.component(name, model.version) / layout.VOCABULARY)
        row = vocabulary.keys("user").tolist().index(id_key(id))
        return [
            vocabulary.counts("user")[row],
            *(t[row] for n, t in weights.items() if n.endswith("/user")),
        ]

    np.testing.assert_equal(
        stored(new, home.weights(name), "u200"), stored(old, old_weights, "u200")
    )
    assert stored(new, home.weights(name), "u1")[0] > stored(old, old_weights, "u1")[0]
    assert look_up(new.served, "user", [["newcomer"]]).found == [[True]]
    unseen = [
        set(m.recommender.recommend(UserQuery("u200"), ItemQuery(1000, fields=["title"])).ids)
        for m in (old, new)
    ]
    assert unseen[1] == unseen[0] | {"novel"}
    assert (
        new.predictor.predict([{"item": "i100"}]).unknown
        == old.predictor.predict([{"item": "i100"}]).unknown
    )


@pytest.mark.parametrize(
    "change",
    [{"model": {"dim": 32}}, {"train": {"optimizer": "sgd"}}, {"features": {"title": "id"}}],
)
def test_a_warm_start_that_cannot_carry_over_is_refused(copied, change):
    with pytest.raises(InputError, match="differs from version 1"):
        copied.prepare(shop.but(shop.but(shop.CLICKS, **change), train={"warm_start": "live"}))

"""The linear part beside a ranking network, calibration, and importance."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

from recommender.config.filters import Condition
from recommender.features.schema import Calibration, Target
from recommender.inference.explain import explain
from recommender.models.neural.objective import ValidationScores
from recommender.models.ranking.linear_fit import Prior, Regression, choose_penalties
from recommender.models.ranking.linear_layout import RAMPS, quantile_ramps
from service.cli import show
from tests.support import shop
from tests.support.jobs import Home
from training.evaluate.calibration import calibrations
from training.evaluate.reliability import miscalibration, reliability_curve

CLICK = Target(None, "binary", Condition(column="click"))
ADDITIVE = {
    "name": "m",
    "task": "binary",
    "data": {part: f"{part}.csv" for part in ("train", "valid", "test")},
    "label": "click",
    "features": {"ad": "id", "noise": "id", "age": "number"},
    "export": {"bits": 32},
}


def additive_log(rows, seed, shift=0.0):
    """The logit is an effect of the ad, plus a bump over the middle ages."""
    random = np.random.default_rng(seed)
    ad = random.integers(40, size=rows)
    age = random.uniform(10, 90, rows).round()
    logits = np.random.default_rng(0).normal(size=40)[ad] + 2 * (abs(age - 45) < 12) - 1 + shift
    return pd.DataFrame(
        {
            "ad": ad,
            "noise": random.integers(900, size=rows),
            "age": age,
            "click": (random.random(rows) < expit(logits)).astype(int),
            "truth": logits,
        }
    )


@pytest.fixture(scope="module")
def little(tmp_path_factory):
    folder = tmp_path_factory.mktemp("little")
    for seed, (part, rows) in enumerate({"train": 2000, "valid": 600, "test": 4000}.items(), 1):
        additive_log(rows, seed).to_csv(folder / f"{part}.csv", index=False)
    home = Home(folder / "home", folder)
    return home, home.train(shop.but(ADDITIVE, train={"epochs": 4}))


@pytest.mark.parametrize("is_binary", [True, False])
def test_the_solver_finds_what_scikit_learn_does(is_binary):
    random = np.random.default_rng(0)
    inputs = (random.random((500, 12)) < 0.3).astype(np.float32)
    labels = (random.random(500) < expit(inputs @ random.normal(size=12))).astype(float)
    weights = random.uniform(0, 2, 500)
    theirs = LogisticRegression(C=1 / 3, tol=1e-8) if is_binary else Ridge(3)
    theirs.fit(inputs, labels, weights)

    with_bias = sparse.csr_array(np.c_[inputs, np.ones(500, np.float32)])
    prior = Prior.around_zero(np.array([3.0]), np.zeros(13, int))
    ours = Regression(with_bias, labels, weights, is_binary).solve(prior, np.zeros(13))
    assert ours == pytest.approx(np.append(theirs.coef_, theirs.intercept_), abs=0.02)


def test_a_feature_that_tells_nothing_gets_the_larger_penalty():
    log = additive_log(3000, 1)
    inputs = np.c_[np.eye(40)[log.ad], np.eye(100)[log.noise % 100], np.ones(3000)]
    rows = Regression(
        sparse.csr_array(inputs, dtype=np.float32), log.click.values, np.ones(3000), True
    )
    (ad, noise, _), _ = choose_penalties(rows, None, np.repeat([0, 1, 2], [40, 100, 1]))
    assert noise > 5 * ad


def test_a_number_that_is_nearly_always_zero_has_ramps_for_its_other_values():
    starts, _ = quantile_ramps(np.append(np.zeros(10_000), np.arange(1.0, 301)))
    assert ((starts > 0) & (starts < 300)).sum() >= RAMPS // 2
    for values in ([], [1.0], [0.0, 1.0]):
        starts, widths = quantile_ramps(np.array(values))
        assert (starts > 100).all() and (widths > 0).all()


def test_on_little_data_it_is_ahead_of_tuned_logistic_regression(little):
    home, result = little
    train, test = (pd.read_csv(home.data / f"{part}.csv") for part in ("train", "test"))

    def inputs(log):
        return np.c_[np.eye(40)[log.ad], np.eye(900)[log.noise], np.log1p(log.age)]

    fitted = [LogisticRegression(C=c).fit(inputs(train), train.click) for c in (0.03, 0.3, 3)]
    theirs = max(roc_auc_score(test.click, each.decision_function(inputs(test))) for each in fitted)
    ours = result.main_value("served", "test")
    assert ours > theirs + 0.02 and ours > roc_auc_score(test.click, test.truth) - 0.03
    assert list(result.metrics) == ["fp32", "served", "network", "linear", "mean"]
    assert result.main_value("mean", "test") == 0.5
    assert result.standard_errors["linear"]["test"] > 0


def test_a_network_that_learns_nothing_leaves_the_linear_model(little):
    home, _ = little
    result = home.train(
        shop.but(ADDITIVE, name="still", train={"epochs": 1, "lr": 0, "dense_lr": 0})
    )
    assert result.main_value("network", "test") < 0.65
    assert result.main_value("served", "test") > result.main_value("linear", "test") - 0.002


def test_where_only_pairs_tell_the_network_has_the_whole_say(trained):
    result = trained.registry.version("clicks", 1)
    assert result.calibration.linear_share < 0.2
    assert result.main_value("linear", "test") < 0.6 < 0.9 < result.main_value("served", "test")


def test_a_warm_start_adds_to_what_the_linear_part_knows(little):
    home, result = little
    additive_log(60, 9).query("ad < 5").to_csv(home.data / "day.csv", index=False)
    job = shop.but(ADDITIVE, data={"train": "day.csv"}, train={"warm_start": 1}, promote="never")
    warm = home.train(job)
    before = result.main_value("linear", "test")
    assert warm.main_value("linear", "test") == pytest.approx(before, abs=0.005)
    assert warm.main_value("linear", "test") != before


def test_warm_starts_on_the_same_rows_do_not_wear_the_penalty_away(little):
    home, result = little
    job = shop.but(ADDITIVE, name="nightly", train={"epochs": 1, "warm_start": "auto"})
    *_, last = [home.train(job) for _ in range(5)]
    first = result.metrics["linear"]["valid"]["logloss"]
    assert last.parent == 4 and last.metrics["linear"]["valid"]["logloss"] < first + 1e-3


def test_shares_of_a_mixed_and_calibrated_score_add_up(little):
    home, result = little
    assert 0 < result.calibration.linear_share < 1
    explained = explain(home.load("m").predictor, [{"ad": 3, "noise": 5, "age": 44}])
    logits = np.log([p / (1 - p) for p in (explained.scores[0], explained.baseline)])
    assert sum(explained.contributions[0].values()) == pytest.approx(
        logits[0] - logits[1], abs=1e-3
    )


def test_importance_finds_the_features_that_matter(little, capsys):
    _, result = little
    *important, noise = result.importance
    assert {each.feature for each in important} == {"ad", "age"}
    assert all(each.drop > 4 * each.standard_error for each in important)
    assert noise.feature == "noise" and abs(noise.drop) < 3 * noise.standard_error + 0.002
    show.version(result, as_json=False)
    summary = capsys.readouterr().out
    assert "AUC LOST WHEN IT IS SHUFFLED" in summary and f"{important[0].drop:.4f}" in summary


def test_probabilities_follow_the_validation_rows_and_a_note_says_where_they_are_off(little):
    home, _ = little
    for part in ("valid", "test"):
        additive_log(3000, len(part), shift=-1).to_csv(home.data / f"{part}-later.csv", index=False)
    job = shop.but(ADDITIVE, name="drift", train={"epochs": 2})

    drifted = home.train(shop.but(job, data={"valid": "valid-later.csv", "test": "test-later.csv"}))
    assert drifted.metrics["network"]["test"]["calibration"] > 1.25
    assert drifted.metrics["served"]["test"]["calibration"] == pytest.approx(1, abs=0.07)
    curve = drifted.reliability["test"]
    assert len(curve) == 10 and sum(each.rows for each in curve) == 3000
    assert all(abs(each.predicted - each.observed) < 0.1 for each in curve)
    assert home.export("drift", bits=8).calibration == drifted.calibration

    surprised = home.train(shop.but(job, data={"test": "test-later.csv"}))
    ratio = surprised.metrics["served"]["test"]["calibration"]
    assert f"miscalibrated: they average {ratio:.2f} of the observed rate" in str(surprised.notes)

    weighted = home.train(shop.but(job, data={"valid": "valid-later.csv"}, weight="noise"))
    assert (weighted.calibration.slope, weighted.calibration.shift) == (1, 0)
    assert "not calibrated, because that would undo the job's `weight`" in str(weighted.notes)


def scaled(logits, labels):
    scores = ValidationScores(
        logits[:, None], None, labels[:, None].astype(np.float32), np.arange(len(labels))
    )
    return calibrations([CLICK], scores, is_weighted=False)[0]


def test_platt_scaling_mends_a_wrong_slope_and_needs_enough_rows():
    random = np.random.default_rng(0)
    logits = random.normal(-1, 1.5, 40_000)
    labels = random.random(40_000) < expit(logits)
    mended = scaled(2 * logits + 1, labels)
    assert (mended.slope, mended.shift) == pytest.approx((0.5, -0.5), abs=0.03)
    assert scaled(2 * logits[:150] + 1, labels[:150]) == Calibration()
    assert scaled(-logits, labels) == Calibration()  # the order is never reversed
    assert np.isfinite(scaled(np.where(labels, 30.0, -30.0), labels).slope)


def test_a_curve_of_the_wrong_shape_is_named_though_its_mean_is_right():
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, 20_000)
    labels = random.random(20_000) < expit(logits)
    assert miscalibration(reliability_curve(expit(logits), labels)) is None
    assert "where they average" in miscalibration(reliability_curve(expit(3 * logits), labels))
    assert len(reliability_curve(np.full(500, 0.5), labels[:500])) == 1

"""Trials and the choice among them, in this process. `tests/e2e/test_tuning.py` adds Ray Tune."""

import numpy as np
import pytest

from embeddings.tables import Hardware
from recommender.config.loader import parse_job
from recommender.errors import InputError
from recommender.models.registry import family_of
from tests.support import shop
from training.job_folder import JobFolder
from training.pipeline import TrainingJob
from training.read.paths import DataRoot
from training.tune.run import check_tunable, outcome, prepare_study
from training.tune.search import Search, choose
from training.tune.space import given_settings, varied, with_settings
from training.tune.study import Study, TrialRecord
from training.tune.trial import TrialRunner

pytestmark = pytest.mark.slow

ALONE = Hardware(1, "cpu", 8 << 30)


def study_of(job, folder, data):
    study = Study(folder)
    spec = prepare_study(TrainingJob(parse_job(job), JobFolder(folder), DataRoot(data)))
    return study, spec, TrialRunner(study, spec, ALONE)


@pytest.mark.parametrize(
    "job",
    [
        shop.but(shop.BOTH, time="at", model={"type": "dlrm", "dim": 4, "linear": False}),
        shop.but(shop.STARS, time="at", model={"dim": 8, "history": 3}),
        shop.but(shop.BUYS, model={"dim": 8}, train={"batch_size": 200}),
        shop.but(shop.SEQUENCE, model={"blocks": 1}),
    ],
    ids=lambda job: job["name"],
)
def test_a_trial_on_the_shared_data_does_as_its_own_job_would(job, home, tmp_path):
    job = shop.but(job, train={"epochs": 2, "refit": False}, export={"bits": 32, "keep": 1})
    study, spec, run = study_of(job, tmp_path, home.data)
    study.write(TrialRecord(number=1, origin="job", settings=given_settings(spec)))
    first_epoch = next(run(1))  # and there it is cut off
    qualities = list(run(1))
    record = study.record(1)
    assert record.state == "finished" and qualities == record.qualities
    assert len(qualities) == 2 and qualities[0] == first_epoch
    result = home.train(job)
    validated = "without_events" if "without_events" in result.metrics else "fp32"
    assert record.metric == pytest.approx(result.main_value(validated, "valid"), abs=1e-4)
    assert not study.trial_folder(1).checkpoints.exists()


def test_test_files_are_never_opened_and_a_trial_that_diverges_is_only_noted(data, tmp_path):
    job = shop.but(shop.CLICKS, data={"test": "not-there.csv", "split": {"valid": 0.2}})
    job = shop.but(job, train={"lr": 1e30, "dense_lr": 1e30, "warm_start": "auto"})
    study, spec, run = study_of(job, tmp_path, data)
    study.write(TrialRecord(number=1, origin="defaults", settings={"train.epochs": 1}))
    search = Search(study, spec, show=lambda trial: None)
    for number in (1, 2):
        assert not search.begin(number)
        list(run(number))
    assert "The loss became" in study.record(2).error

    tuned = outcome(study, parse_job(job))
    assert tuned.best.number == 1 and tuned.over_job is None
    assert tuned.job.data.test == ["not-there.csv"] and tuned.job.train.warm_start is None
    assert search.begin(3) and 3 <= len(study.record(3).settings) <= 4


@pytest.mark.parametrize("job", [shop.CLICKS, shop.BUYS, shop.NEXT], ids=lambda job: job["name"])
def test_any_run_of_variations_is_a_valid_job(job):
    spec = parse_job(job)
    random = np.random.default_rng(0)
    settings = {}
    for _ in range(150):
        varied_spec = parse_job(with_settings(spec, settings).stored())
        family = family_of(varied_spec)
        now = family.hyperparameters(varied_spec, 10_000, {"item": 100})
        settings = varied(spec, settings, now, random)
    guarded = parse_job(shop.but(shop.CLICKS, time="at", model={"history": 0}))
    assert with_settings(guarded, {}).model == guarded.model
    assert len(settings) >= 7 and varied_spec.data == spec.data


def test_a_lead_within_the_noise_does_not_displace_the_defaults(tmp_path):
    study = Study(tmp_path)
    defaults = TrialRecord(
        number=1, origin="defaults", settings={}, state="finished", qualities=[0.8]
    )
    study.write(defaults)
    study.write_influence(1, np.zeros(100))
    for lead, chosen in ((0.019, 1), (0.021, 2)):
        changes = {"number": 2, "origin": "search", "qualities": [0.8 + lead]}
        study.write(defaults.model_copy(update=changes))
        study.write_influence(2, np.full(100, 0.001))
        assert choose(study).number == chosen


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            shop.BUYS | {"model": {"type": "linear"}, "features": {}, "train": {}},
            "no network to tune",
        ),
        (shop.but(shop.CLICKS, data={"split": {"valid": 0}}), "needs validation rows"),
    ],
)
def test_a_job_that_cannot_be_tuned_says_why(job, message):
    with pytest.raises(InputError, match=message):
        check_tunable(parse_job(job))

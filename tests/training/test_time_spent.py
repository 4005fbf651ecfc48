"""How long a job trains: the network's trial, `train.max_minutes`, and its threads."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from embeddings.bags import Bags
from recommender.config.job import Train
from recommender.inference.lookup import look_up
from recommender.inference.query import ItemQuery, UserQuery
from recommender.models.neural.objective import ValidationRankings
from tests.support import shop
from tests.support.jobs import CPU, RanksExecutor, arrays
from tests.support.processes import wait_for
from training.executors.threads import FreeCores, ThreadTasks
from training.fit import trial
from training.fit.checkpoint_files import CheckpointState, latest_state
from training.fit.schedule import with_default_epochs
from training.fit.trainer import Interruptions, Trainer

JOB = {"name": "m", "task": "retrieval", "user": "user", "item": "item", "order": "at"}
JOB |= {"data": {"train": "log.csv"}, "model": {"dim": 8, "max_length": 4, "blocks": 1}}


@pytest.fixture
def on_trial(monkeypatch):
    """A small log gets a trial, which the network does not pass by its own growth."""
    monkeypatch.setattr("training.fit.trial._LEAST_ROWS", 0)
    monkeypatch.setattr("training.fit.trial._GROWTHS_AND_LEADS", ())


def test_a_network_that_adds_nothing_stops_after_its_trial_and_still_scores(here, on_trial):
    shop.walks(8, users=800).to_csv(here.data / "log.csv", index=False)
    result = here.train(JOB)
    assert (result.training.epochs, result.training.restarts) == (2, 0)
    assert [source.used for source in result.sources if source.name == "sequence"] == [False]
    assert any("short trial" in note for note in result.notes)
    assert result.main_value("served", "valid") > 0.8

    model = here.load("m")
    assert model.recommender.recommend(UserQuery(history=["i1", "i5"]), ItemQuery(1)).ids == ["i9"]
    assert {shop.group(id) for id in model.recommender.similar("i5", ItemQuery(4)).ids} == {1}
    vectors, by_linear = (
        each.item_vectors(np.arange(5))
        for each in (model.served, model.served.components["linear"].retriever)
    )
    assert (vectors == by_linear).all()
    assert np.isfinite(model.predictor.predict([{"user": "u1", "item": "i5"}]).scores[0])
    assert len(look_up(model.served, "item", [["i5"]]).vectors[0]) == 8


@pytest.mark.slow
def test_a_network_that_improves_the_blend_is_trained_on_after_its_trial(here, on_trial):
    """The next item follows from the occasion's hour, a number that only the network reads."""
    random = np.random.default_rng(0)
    user, at = np.divmod(np.arange(1000 * 8), 8)
    hour = random.random(len(user))
    item = 20 * (hour * 8).astype(int) + random.integers(20, size=len(user))
    log = pd.DataFrame({"user": user, "item": item, "at": at, "hour": hour})
    log.to_csv(here.data / "log.csv", index=False)
    result = here.train(JOB | {"features": {"hour": "number"}})
    assert result.training.epochs > 3 and result.training.restarts == 0
    assert [source.used for source in result.sources if source.name == "sequence"] == [True]
    assert not any("short trial" in note for note in result.notes)


@pytest.mark.slow
def test_two_workers_end_a_trial_together(here):
    """Items are drawn by their popularity alone."""
    user, at = np.divmod(np.arange(4000 * 30), 30)
    item = np.random.default_rng(0).zipf(1.2, len(user)) % 2000
    pd.DataFrame({"user": user, "item": item, "at": at}).to_csv(here.data / "log.csv", index=False)
    result = here.train(JOB, workers=2)
    assert (result.training.workers, result.training.restarts) == (2, 0)
    assert any("short trial" in note for note in result.notes)


@pytest.mark.parametrize(
    ("halfway", "popular", "now", "goes_on"),
    [
        (10, 10, 13, True),
        (10, 12, 13, False),
        (30, 10, 33, True),
        (30, 20, 33, False),
        (33, 1, 33, False),
    ],
)
def test_a_network_passes_by_growing_fast_or_by_growing_far_ahead(halfway, popular, now, goes_on):
    def lists(hits):
        return np.where(np.arange(100)[:, None] < hits, np.arange(10), 1 + np.arange(10))

    state, wanted = CheckpointState(), Bags.of([[0]] * 100)
    for state.total_steps, hits in ((75, halfway), (150, now)):
        trial.judge(state, 150, [ValidationRankings(lists(hits), wanted, 11, lists(popular))])
    assert state.ended_by == (None if goes_on else "trial")


def test_a_job_that_is_stopped_on_the_last_step_of_its_trial_is_still_judged(
    here, on_trial, monkeypatch
):
    shop.walks(8, users=800).to_csv(here.data / "log.csv", index=False)
    trainer = Trainer(run := here.prepare(JOB), CPU)

    def stop_at_the_end():
        is_last = trainer.state.total_steps + 1 == 2 * trainer.worker.steps_an_epoch
        return Interruptions(stop=is_last)

    monkeypatch.setattr(trainer, "_interruptions", stop_at_the_end)
    trainer.fit()
    assert not latest_state(run.folder).finished
    result = here.finish(run)
    assert (result.training.epochs, result.training.restarts) == (2, 1)


def test_given_epochs_are_all_trained(here, on_trial):
    shop.walks(8).to_csv(here.data / "log.csv", index=False)
    assert here.train(JOB | {"train": {"epochs": 4, "refit": False}}).training.epochs == 4


@pytest.mark.parametrize("job", [shop.CLICKS, shop.NEXT], ids=["ranking", "blend"])
def test_a_job_that_is_out_of_time_still_makes_a_version(home, job):
    result = home.train(shop.but(job, train={"epochs": 1000, "max_minutes": 1e-9}))
    assert result.training.epochs == 1 and result.promoted
    assert any("train.max_minutes" in note for note in result.notes)
    assert home.load(job["name"]).recommender.recommend(UserQuery("u1"), ItemQuery(3)).ids


def test_a_hundred_times_the_rows_take_ten_times_the_steps():
    epochs = [with_default_epochs(Train(), rows).epochs for rows in (1000, 2e6, 2e8, 1e12)]
    assert epochs == [20, 20, 2, 1]
    assert with_default_epochs(Train(epochs=20), 2e8).epochs == 20


def test_tasks_in_threads_make_the_blend_that_one_thread_does(home, blended, monkeypatch):
    def in_threads(executor, folder, hardware):
        one_thread(executor, folder, hardware)
        executor._cores = FreeCores(2)

    one_thread = RanksExecutor.__init__
    monkeypatch.setattr(RanksExecutor, "__init__", in_threads)
    monkeypatch.setattr(FreeCores, "count", lambda _: 2)
    monkeypatch.setattr(FreeCores, "use", lambda *_: None)
    home.train(shop.NEXT)
    for name in ("linear/weights", "blend/blend"):
        path = f"components/{name}.safetensors"
        ours, theirs = (arrays(each.registry.folder("next") / path) for each in (home, blended))
        assert ours.keys() == theirs.keys()
        for key, tensor in ours.items():
            np.testing.assert_allclose(tensor, theirs[key], rtol=1e-3, atol=1e-4, err_msg=key)


def test_a_task_s_error_reaches_the_job(monkeypatch):
    monkeypatch.setattr(FreeCores, "count", lambda _: 2)
    monkeypatch.setattr(FreeCores, "use", lambda *_: None)
    tasks = ThreadTasks(FreeCores(2))
    assert tasks.map("test", lambda n: 12 // n, [1, 2, 3, 4, 6]) == [12, 6, 4, 3, 2]
    with pytest.raises(ZeroDivisionError):
        tasks.map("test", lambda n: 12 // n, [1, 0, 3])


def test_the_thread_count_is_set_again_after_something_else_has_changed_it():
    cores = FreeCores(1)
    cores.use()
    torch.set_num_threads(2)
    cores.use()
    assert torch.get_num_threads() == 1


def test_cores_that_other_processes_keep_busy_are_not_counted():
    cores = FreeCores(os.cpu_count())
    command = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        wait_for(lambda: cores.count() == 1)
    finally:
        for process in others:
            process.kill()
            process.wait()

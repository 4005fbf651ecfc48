"""Runs trials under Ray Tune, whose ASHA scheduler stops those that fall behind.

Tune's own record of a run is a pickle, and is not used. After an interruption every trial is handed
out again: one that has ended only repeats its results, from which the scheduler is rebuilt.
"""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from training.executors.on_ray.embedded import begin_work

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints a banner even when told to be quiet
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would wait for an epoch, and then end as if finished
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial may fail before its first epoch
}
_GRACE_EPOCHS = 2
_RESTARTS = 2


class TrialSource(Protocol):
    """Trials have numbers from 1. Its methods are called in this process."""

    def begin(self, number: int) -> bool:
        """Returns whether the trial may be stopped early."""

    def note_epoch(self, number: int) -> None: ...

    def end(self, number: int, has_crashed: bool) -> None: ...


class _SourceSearcher(Searcher):
    """Tune's view of a `TrialSource`."""

    def __init__(self, source: TrialSource) -> None:
        super().__init__(metric="quality", mode="max")
        self._source = source
        self._numbers: dict[str, int] = {}

    def suggest(self, trial_id: str) -> dict[str, Any]:
        number = self._numbers[trial_id] = len(self._numbers) + 1
        return {"number": number, "may_stop": self._source.begin(number)}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._source.note_epoch(self._numbers[trial_id])

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        self._source.end(self._numbers[trial_id], error)

    def save(self, checkpoint_path: str) -> None:
        """The source keeps its own record."""


class _Scheduler(ASHAScheduler):
    """The trials that may not be stopped still set the bar for the others."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision: str = super().on_trial_result(tune_controller, trial, result)
        return decision if trial.config["may_stop"] else self.CONTINUE


def run_trials(
    source: TrialSource,
    run: Callable[[int], Iterator[float]],
    count: int,
    at_once: int,
    device: str,
    storage: Path,
) -> None:
    """`run` is called in a worker with a trial's number, and yields its quality by epoch."""

    def trainable(config: dict[str, Any]) -> None:
        begin_work()
        for epoch, quality in enumerate(run(config["number"]), 1):
            tune.report({"epoch": epoch, "quality": quality})

    os.environ.update(_TUNE_SETTINGS)
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    scheduler = _Scheduler(
        "epoch", "quality", "max", max_t=2**20, grace_period=_GRACE_EPOCHS, reduction_factor=2
    )
    tuner = tune.Tuner(
        tune.with_resources(trainable, {"cpu": 1, "gpu": int(device == "cuda")}),
        tune_config=tune.TuneConfig(
            search_alg=ConcurrencyLimiter(_SourceSearcher(source), at_once),
            scheduler=scheduler,
            num_samples=count,
            reuse_actors=True,  # importing torch takes longer than many a trial
        ),
        run_config=tune.RunConfig(
            storage_path=str(storage), failure_config=tune.FailureConfig(_RESTARTS), verbose=0
        ),
    )
    tuner.fit()

"""Runs trials under Ray Tune, whose ASHA scheduler stops those that fall behind.

Tune's own saved state is a pickle, and is not used. After an interruption, every trial is submitted
again. One that has already ended only reports its stored results, which rebuilds the scheduler's
state.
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
    """Supplies trials, numbered from 1, and is told their progress. It runs in this process."""

    def begin(self, number: int) -> bool:
        """Prepare a trial, and return whether it may be stopped early."""

    def note_epoch(self, number: int) -> None: ...

    def end(self, number: int, has_crashed: bool) -> None: ...


class _SourceSearcher(Searcher):
    """Adapts a `TrialSource` to Tune's `Searcher` interface."""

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
        """Do nothing: the source stores its own state."""


class _Scheduler(ASHAScheduler):
    """ASHA, with some trials exempt from early stopping. Their results still count for the rest."""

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
    """Run `count` trials, `at_once` at a time.

    `run` is called in a worker with a trial's number, and yields its quality after each epoch.
    """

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

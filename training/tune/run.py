"""Prepares a job's data once, runs its trials on Ray Tune, and reports the best."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import family_of
from training.executors.choose import executor_for
from training.executors.on_ray.executor import RayExecutor
from training.machine import Machine, hardware_for
from training.pipeline import TrainingJob, prepare_once
from training.stages.fit_network import plan_run
from training.tune.search import Gain, Search, choose, gain
from training.tune.space import with_settings
from training.tune.study import Study, TrialRecord
from training.tune.trial import TrialRunner

_MOST_AT_ONCE = 4  # with more at once, few trials could build on an earlier trial's result


@dataclass(frozen=True)
class Tuned:
    """The result of a tuning run."""

    job: JobSpec
    best: TrialRecord
    over_job: Gain | None
    over_defaults: Gain | None
    """The best trial's gains over the job's own settings and the defaults. None if those failed."""
    trials: list[TrialRecord]


def check_tunable(spec: JobSpec) -> None:
    if not isinstance(family_of(spec), NeuralFamily):
        raise InputError("has no network to tune. It tunes itself during training.", "model.type")
    if not (spec.data.valid or spec.data.split.valid):
        raise InputError("`tune` needs validation rows.", "data.split.valid")


def tune(job: TrainingJob, trials: int, show: Callable[[TrialRecord], None]) -> Tuned:
    """Run the trials, and return the best settings.

    `job.folder` is the study's folder. Work that an interrupted run left there is reused.
    """
    study = Study(job.folder.path)
    spec = prepare_study(job)
    at_once, hardware = _hardware(with_settings(spec, {}), study, trials)
    with RayExecutor(study.folder, embedded=True) as executor:
        executor.connect()
        from training.executors.on_ray.trials import run_trials

        runner = TrialRunner(study, spec, hardware)
        search = Search(study, spec, show)
        run_trials(search, runner, trials, at_once, hardware.device, study.folder.ray_storage)
    return outcome(study, job.spec)


def outcome(study: Study, spec: JobSpec) -> Tuned:
    records = study.records()
    best = choose(study)
    references = {each.origin: each for each in records if each.origin != "search"}
    references.setdefault("job", references["defaults"])
    gains = {
        origin: gain(study, best, record)
        for origin, record in references.items()
        if record.state == "finished"
    }
    tuned = with_settings(spec.started_cold(), best.settings)
    return Tuned(tuned, best, gains.get("job"), gains.get("defaults"), records)


def _for_trials(spec: JobSpec) -> JobSpec:
    """Return the job for trials: no warm start, one worker, no refit and no test files."""
    stored = spec.started_cold().stored()
    stored["data"].pop("test", None)
    stored["train"] = stored.get("train", {}) | {"workers": 1, "refit": False}
    return JobSpec.model_validate(stored)


def prepare_study(job: TrainingJob) -> JobSpec:
    """Prepare the data, and return the job that the trials vary."""
    spec = _for_trials(job.spec)
    job = replace(job, spec=with_settings(spec, {}))
    executor = executor_for(job.spec, job.folder, in_cluster=False)
    with executor:
        prepared = prepare_once(job, executor)
    if not prepared.summary.rows.valid:
        raise InputError("leaves no validation rows, which `tune` needs.", "data.split")
    return spec


def _hardware(spec: JobSpec, study: Study, trials: int) -> tuple[int, Hardware]:
    """Return how many trials can run at once, each on one CPU or GPU, and each one's hardware."""
    machine = Machine.here()
    alone = hardware_for(spec, [machine])
    room = machine.gpus if alone.device == "cuda" else machine.cpus
    for at_once in range(min(room, trials, _MOST_AT_ONCE), 1, -1):
        train = spec.train.model_copy(update={"workers": at_once})
        shared = hardware_for(spec.model_copy(update={"train": train}), [machine])
        hardware = replace(alone, memory_bytes=shared.memory_bytes)
        try:
            plan_run(spec, study.folder, "ray", hardware)
        except InputError:  # this many copies of the tables do not fit
            continue
        return at_once, hardware
    return 1, alone

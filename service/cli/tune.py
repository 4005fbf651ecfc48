"""`shardrec tune`."""

import json
import shutil
import signal
import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path

import yaml
from xxhash import xxh3_64_hexdigest

from recommender.config.job import JobSpec
from recommender.config.loader import read_job
from recommender.errors import InputError, ShardrecError, counted
from recommender.models.registry import components_of, family_of
from recommender.store.formats import FORMAT_VERSION
from recommender.store.result import MAIN_METRIC
from service.home import Home
from service.jobs.live_data import LiveExchange
from service.registry.versions import Registry
from training.job_folder import JobFolder
from training.pipeline import TrainingJob
from training.read.paths import DataRoot
from training.tune.run import Tuned, check_tunable, tune
from training.tune.search import Gain
from training.tune.study import TrialRecord

_KEPT_SECONDS = 7 * 86400  # as long as a stopped job keeps its checkpoints
_ORIGINS = {"defaults": "the defaults", "job": "the job as it is"}


def tune_job(path: Path, trials: int, as_json: bool) -> None:
    """Tune a job. Print progress to standard error, and the best job file to standard output."""
    spec = read_job(path)
    check_tunable(spec)
    root = DataRoot(path.resolve().parent)
    folder = _study_folder(spec, root)
    lock = folder.take_lock()
    if lock is None:
        raise InputError("This job is being tuned by another process.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` in a script ignores SIGINT
    with lock, redirect_stdout(sys.stderr):
        try:
            tuned = _tune(spec, root, folder, trials)
        except KeyboardInterrupt:
            raise ShardrecError(
                "Tuning was interrupted. The same command goes on from where it stopped."
            ) from None
        except InputError:
            shutil.rmtree(folder.path)
            raise
        shutil.rmtree(folder.path)
    print(_as_json(tuned) if as_json else _as_job_file(tuned, spec), flush=True)


def _study_folder(spec: JobSpec, root: DataRoot) -> JobFolder:
    """Return the folder for this job's trials, and delete other folders unused for a week.

    The same job with the same data root gets the same folder, so interrupted tuning can resume.
    """
    studies = Home.at().path / "tuning"
    for path in studies.glob("*"):
        if time.time() - path.stat().st_mtime > _KEPT_SECONDS and not JobFolder(path).is_locked():
            shutil.rmtree(path, ignore_errors=True)
    identity = json.dumps([FORMAT_VERSION, str(root.folder), spec.stored()])
    folder = JobFolder(studies / f"{spec.name}-{xxh3_64_hexdigest(identity.encode())}")
    folder.path.mkdir(parents=True, exist_ok=True)
    return folder


def _tune(spec: JobSpec, root: DataRoot, folder: JobFolder, trials: int) -> Tuned:
    if folder.prepared.is_complete():
        print(f"Going on with the data and the trials in {folder.path}. Delete it to start afresh.")
    else:
        print("Preparing the data.")
        LiveExchange(Home.at()).take_snapshot(spec.name, folder.live, spec.data.events)
    earlier_versions = Registry(Home.at()).refresh().live_then_newest(spec.name)
    job = TrainingJob(spec, folder, root, None, earlier_versions)
    return tune(job, trials, partial(_show_trial, trials, spec))


def _show_trial(trials: int, spec: JobSpec, trial: TrialRecord) -> None:
    title = f"Trial {trial.number} of {trials}"
    epochs = counted(len(trial.qualities), "epoch")
    figure = "" if trial.metric is None else f"{MAIN_METRIC[spec.main_task]} {trial.metric:.4f} "
    if trial.qualities and len(spec.labels) > 1:
        figure += f"({trial.qualities[-1]:.4f} over all labels) "
    if trial.state == "running":
        if sys.stderr.isatty():
            print(f"\r\x1b[K{title}: {figure}after {epochs}", end="", flush=True)
        return
    changes = ", ".join(f"{key}: {value}" for key, value in trial.settings.items())
    line = f"{title} ({_ORIGINS.get(trial.origin, changes)}): "
    if trial.error:
        line += f"failed. {trial.error}"
    else:
        line += f"{figure}after {epochs}{', stopped early' if trial.state == 'stopped' else ''}"
    print(f"\r\x1b[K{line}" if sys.stderr.isatty() else line, flush=True)


def _as_json(tuned: Tuned) -> str:
    gains = {"gain": tuned.over_job, "gain_over_defaults": tuned.over_defaults}
    report = {
        "job": tuned.job.stored(),
        "metric": MAIN_METRIC[tuned.job.main_task],
        "best": tuned.best.number,
        **{name: asdict(gain) if gain else None for name, gain in gains.items()},
        "trials": [trial.model_dump() for trial in tuned.trials],
    }
    return json.dumps(report, indent=2)


def _as_job_file(tuned: Tuned, given: JobSpec) -> str:
    best = tuned.best
    figure = (
        ""
        if best.metric is None
        else f": validation {MAIN_METRIC[given.main_task]} {best.metric:.4f}"
    )
    comments = [f"Trial {best.number} of {len(tuned.trials)}{figure}."]
    if best.origin != "search":
        comments.append(f"It is {_ORIGINS[best.origin]}. No trial was significantly better.")
    comments.append(_gain_text("the job as it was", tuned.over_job))
    if best.origin != "defaults" and any(trial.origin == "job" for trial in tuned.trials):
        comments.append(_gain_text("the defaults", tuned.over_defaults))
    if best.origin == "search":
        comments.append("It was chosen on these same rows, so expect a smaller gain on new data.")
    if len(given.labels) > 1:
        comments.append(
            "A gain is the mean over labels. RMSEs are in standard deviations of their label."
        )
    if len(components_of(given, family_of(given))) > 1:
        comments.append("These figures cover only the network, which is one source in the blend.")
    if given.train.warm_start:
        comments.append("These settings are for a cold start, so `warm_start` is left out.")

    job = tuned.job.stored()
    for name, options in job.get("features", {}).items():
        if list(options) == ["type"]:
            job["features"][name] = options["type"]
    text = yaml.safe_dump(job, sort_keys=False, allow_unicode=True, width=100)
    return "".join(f"# {line}\n" for line in comments) + text.rstrip("\n")


def _gain_text(reference: str, gain: Gain | None) -> str:
    if gain is None:
        return f"The trial of {reference} failed, so there is no gain to give."
    error = f"{gain.standard_error:.4f}"
    return f"Gain over {reference}: {gain.value:+.4f}, with a standard error of {error}."

"""Trains a network on the workers, from its last checkpoint if it has one."""

from pathlib import Path

from embeddings.tables import Hardware
from embeddings.train.placement import DoesNotFitError, place
from recommender.config.job import JobSpec
from recommender.errors import InputError
from training.executors.executor import Executor
from training.fit.checkpoint_files import latest_state, open_checkpoint
from training.fit.run import TrainingRun
from training.job_folder import JobFolder
from training.memory import MemoryEstimator


class StoppedError(Exception):
    """The job was asked to stop, and has left a checkpoint."""


def plan_run(
    spec: JobSpec,
    folder: JobFolder,
    executor_name: str,
    hardware: Hardware,
    parent: Path | None = None,
    is_past_trial: bool = False,
) -> TrainingRun:
    """Return the training run. Raise InputError if it would not fit in the workers' memory."""
    prepared = folder.prepared
    room = MemoryEstimator(spec, prepared, hardware).room_for_tables()
    try:
        place(prepared.tables(spec), spec.train.optimizer, room)
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    return TrainingRun(spec, folder, hardware, executor_name, parent, is_past_trial)


def fit_network(run: TrainingRun, executor: Executor) -> None:
    if run.hardware.note:
        print(run.hardware.note)
    latest = run.folder.latest_checkpoint()
    if latest:
        # Fail before the workers start if it is damaged.
        open_checkpoint(latest, run.folder.prepared.table_shapes)
    if not _has_finished(run):
        run.folder.enter_stage("launching")
        executor.fit(run)
        # Fetch the saved tables, of which rank 0 has only placeholders.
        run.folder.workspace.restore()
    if not _has_finished(run):
        raise StoppedError


def _has_finished(run: TrainingRun) -> bool:
    state = latest_state(run.folder)
    return state.finished and not (run.is_past_trial and state.ended_by == "trial")

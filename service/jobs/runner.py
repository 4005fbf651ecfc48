"""The entry point of a job's process: `python -m service.jobs.runner FOLDER [LOCK]`.

A local launcher passes the job's lock as the file descriptor LOCK. Without LOCK, the process was
started by a Ray cluster.
"""

import io
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

from recommender.errors import InputError, ShardrecError, UnavailableError
from recommender.files import is_disk_full, write_atomically
from recommender.store.evaluation import LaterEvaluation
from service.allocator import keep_freed_memory
from service.jobs.formats import JobOutcome
from service.jobs.places import home_of, job_folder
from service.jobs.work import JobWork
from training.executors.choose import executor_for
from training.failures import main_line
from training.job_folder import JobFolder
from training.job_log import log_line, start_job_log
from training.stages.fit_network import StoppedError
from training.workspace import CopiedWorkspace

_CHECKPOINT_PATIENCE_SECONDS = 120
_EXIT_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.2
_LOCK_TRIES = 40
_LAST_WORDS = {"succeeded": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}


def main(folder: JobFolder, inherited_lock: int | None) -> None:
    if inherited_lock is not None:
        os.set_inheritable(inherited_lock, False)
    else:
        lock = _wait_for_lock(folder)  # held until the process ends
        if lock is None or folder.has_started():
            return
        _log_to(folder.log_file)
        os.chdir(folder.path)  # Ray puts this folder on its workers' path
    folder.mark_started(os.getpid())
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="replace")
    start_job_log()

    in_cluster = inherited_lock is None
    home = home_of(folder.path)
    try:
        with ExitStack() as stack:
            if home.bucket:
                copy = CopiedWorkspace(folder.path, folder.storage, home.cache, in_cluster)
                stack.enter_context(copy)
            work = JobWork(folder, partial(executor_for, folder=folder, in_cluster=in_cluster))
            _interrupt_when_asked(folder, work.past_stopping)
            outcome = _outcome_of(work, folder)
    except UnavailableError as error:
        outcome = JobOutcome(state="failed", error=str(error), may_pass=True)
    write_atomically(folder.outcome_file, outcome.model_dump_json())
    log_line(f"The job {_LAST_WORDS[outcome.state]}. {outcome.error or ''}".strip())
    os._exit(0)  # unloading torch and Ray takes seconds, in which the job would look unfinished


def _wait_for_lock(folder: JobFolder) -> IO[str] | None:
    """Take the job's lock, or return None. Retry, because the queue holds it briefly to test it."""
    for _ in range(_LOCK_TRIES):
        lock = folder.take_lock()
        if lock:
            return lock
        time.sleep(0.05)
    return None


def _log_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _outcome_of(work: JobWork, folder: JobFolder) -> JobOutcome:
    try:
        made = work.run()
        if isinstance(made, LaterEvaluation):
            return JobOutcome(state="succeeded", evaluation=made)
        return JobOutcome(state="succeeded", result=made)
    except (StoppedError, KeyboardInterrupt):
        return JobOutcome(state="cancelled")
    except Exception as error:
        # If the object store is unavailable, this call raises UnavailableError. The outage is
        # then reported as the cause of the failure.
        if folder.is_asked_to_stop():
            return JobOutcome(state="cancelled")
        if isinstance(error, UnavailableError):
            raise
        reason = folder.why_ray_was_lost() or _describe(error)
        if isinstance(error, InputError):
            return JobOutcome(state="failed", error=reason, bad_input=True, field=error.field)
        traceback.print_exception(error)
        return JobOutcome(state="failed", error=reason)


def _describe(error: Exception) -> str:
    if isinstance(error, ShardrecError):
        return str(error)
    if is_disk_full(error):
        return "The disk is full. Make room, then resume the job."
    if isinstance(error, MemoryError):
        return "The job ran out of memory."
    detail = main_line(str(error))
    return f"The job stopped on {type(error).__name__}: {detail} Its log has the details."


def _interrupt_when_asked(folder: JobFolder, past_stopping: threading.Event) -> None:
    """Start a thread that interrupts the job when it is cancelled.

    The training loop stops by itself after saving a checkpoint, so it first gets
    `_CHECKPOINT_PATIENCE_SECONDS` to do that. Any other stage is interrupted at once.
    """

    def interrupt(*_: object) -> None:
        if not past_stopping.is_set():
            raise KeyboardInterrupt

    def watch() -> None:
        while not folder.has_heard_stop():
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _CHECKPOINT_PATIENCE_SECONDS
        while _is_taking_steps(folder) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if not past_stopping.is_set():
            os.kill(os.getpid(), signal.SIGUSR1)  # Ray handles SIGINT and SIGTERM itself
            if not past_stopping.wait(_EXIT_PATIENCE_SECONDS):
                os._exit(1)

    signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=watch, daemon=True).start()


def _is_taking_steps(folder: JobFolder) -> bool:
    with suppress(UnavailableError):
        progress = folder.progress()
        return progress.stage == "training" and progress.steps > 0
    return False


if __name__ == "__main__":
    _, folder_name, *lock_arguments = sys.argv
    path = Path(folder_name)
    main(job_folder(home_of(path), path.name), int(lock_arguments[0]) if lock_arguments else None)

"""Waits for a job, with a progress bar."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from recommender.errors import InputError, ShardrecError
from service.cli import show
from service.cli.backend import Backend, UnreachableError
from service.jobs.queue import Job

_POLL_SECONDS = 0.2
_OUTAGE_SECONDS = 60
_UNFINISHED = ("queued", "running")


def follow(backend: Backend, job: Job, as_json: bool) -> None:
    """Show the job's progress and then its result. Raise if it did not succeed."""
    job = show_progress(backend, job)
    if as_json or job.result or job.evaluation:
        show.job(job, as_json)
    require_success(backend, job)


def show_progress(backend: Backend, job: Job) -> Job:
    """Show progress until the job ends, and return the finished job.

    A terminal gets a progress bar. Any other output gets one line per stage.
    """
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Job {job.id} for {job.name}")
    if job.note:
        console.print(job.note)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task("")
    printed: set[str] = set()

    def redraw(job: Job) -> None:
        for line in _milestones(job, has_bar=console.is_terminal):
            if line not in printed:
                console.print(line)
                printed.add(line)
        progress = job.progress
        share = progress.step / max(progress.steps, 1) if progress.stage == "training" else 0
        text = show.progress_text(progress)
        bar.update(task, description=text, completed=100 * share, refresh=True)

    with bar:
        return wait(backend, job.id, redraw)


def wait(backend: Backend, id: str, report: Callable[[Job], None]) -> Job:
    """Call `report` after each poll, and return the finished job. Ctrl-C cancels the job."""
    is_stopping = False
    with _interrupts() as interrupts:
        for job in _states(backend, id):
            if interrupts and not is_stopping and job.state in _UNFINISHED:
                print(
                    "Stopping after a checkpoint. Press Ctrl-C again to exit without waiting.",
                    file=sys.stderr,
                )
                backend.cancel(job.id)
                is_stopping = True
            report(job)
    return job


def _milestones(job: Job, has_bar: bool) -> list[str]:
    """Return a line per completed epoch, preceded by the stage unless a progress bar shows it."""
    progress = job.progress
    epochs = progress.epoch_lines()
    if has_bar or progress.stage == "done":
        return epochs
    return [progress.stage, *epochs]


def require_success(backend: Backend, job: Job) -> None:
    resume = f"Resume it with: shardrec jobs resume {job.id}{backend.flag}"
    if job.state == "cancelled":
        raise ShardrecError(f"The job was cancelled. {resume}")
    if job.state == "failed":
        if job.bad_input:
            raise InputError(str(job.error))
        raise ShardrecError(
            f"{job.error}\nIts log: shardrec jobs logs {job.id}{backend.flag}\n{resume}"
        )


def wait_for_stop(backend: Backend, id: str) -> Job:
    backend.cancel(id)
    *_, job = _states(backend, id)
    return job


def _states(backend: Backend, id: str) -> Iterator[Job]:
    """Poll the job and yield it until it ends.

    A job survives a restart of its server, so an outage of up to `_OUTAGE_SECONDS` is tolerated.
    """
    last_heard = time.monotonic()
    while True:
        try:
            job = backend.poll(id)
        except UnreachableError:
            if time.monotonic() - last_heard > _OUTAGE_SECONDS:
                raise
        else:
            last_heard = time.monotonic()
            yield job
            if job.state not in _UNFINISHED:
                return
        time.sleep(_POLL_SECONDS)


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Record the first Ctrl-C or SIGTERM in the yielded list, and exit on the second.

    The first signal raises nothing, so that it cannot interrupt a change to the queue.
    """
    noted: list[int] = []

    def note(number: int, _: object) -> None:
        if noted:
            sys.exit(1)
        noted.append(number)

    is_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

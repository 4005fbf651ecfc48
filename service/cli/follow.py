"""Waits for a job, with a progress bar."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from recommender.errors import InputError, ShardrecError
from service.cli import show
from service.cli.backend import Backend, UnreachableError
from service.jobs.queue import Job

_POLL_SECONDS, _OUTAGE_SECONDS = 0.2, 60


def follow(backend: Backend, job: Job, as_json: bool) -> None:
    console, said = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), set()
    console.print(f"Job {job.id} for {job.name}")
    if job.note:
        console.print(job.note)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    with bar, _interrupts() as interrupts:
        task = bar.add_task("")
        for job in _states(backend, job.id):  # noqa: B020
            if interrupts and "stop" not in said and job.state in ("queued", "running"):
                console.print("Stopping after a checkpoint. Press Ctrl-C again not to wait.")
                backend.cancel(job.id)
                said.add("stop")
            progress = job.progress
            lines = [] if console.is_terminal or progress.stage == "done" else [progress.stage]
            lines += [show.epoch_line(point) for point in progress.curve if point.epoch % 1 == 0]
            for line in (line for line in lines if line not in said):
                console.print(line)
                said.add(line)
            share = progress.step / progress.steps if progress.stage == "training" else 0
            bar.update(
                task, description=show.progress_text(progress), completed=100 * share, refresh=True
            )
    if as_json or job.result:
        show.job(job, as_json)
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
    """Until the job ends. A job outlives its server, so this waits out a restart."""
    heard = time.monotonic()
    while True:
        try:
            job, heard = backend.poll(id), time.monotonic()
        except UnreachableError:
            if time.monotonic() - heard > _OUTAGE_SECONDS:
                raise
        else:
            yield job
            if job.state not in ("queued", "running"):
                return
        time.sleep(_POLL_SECONDS)


@contextmanager
def _interrupts() -> Iterator[list[int]]:
    """Notes the first Ctrl-C, so that it cannot cut into the queue's work. The second exits."""
    noted: list[int] = []

    def note(number: int, _: object) -> None:
        if noted:
            sys.exit(1)
        noted.append(number)

    earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield noted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

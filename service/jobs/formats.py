"""The files through which the queue and a job's process speak."""

import fcntl
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel

from recommender.config.job import Promote
from recommender.store.result import Result

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ORDER, OUTCOME, LOG, STARTED = "order.json", "outcome.json", "log", "started"


class JobRequest(BaseModel):
    """What a job is to do."""

    kind: Literal["train", "export"]
    name: str
    spec: dict[str, Any]
    """A job file, or for an export its `export` section."""
    promote: Promote
    version: int | None = None
    """The version to export."""
    root: str = ""
    confined: bool = True
    workers: int | None = None
    """Given at a resume."""
    note: str | None = None
    """Set at a resume that finds no checkpoint."""


class JobOutcome(BaseModel):
    state: JobState
    error: str | None = None
    bad_input: bool = False
    result: Result | None = None


def take_lock(folder: Path) -> IO[str] | None:
    """A job's process holds this for as long as it lives. None when it is held."""
    file = (folder / "lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(folder: Path) -> bool:
    if file := take_lock(folder):
        file.close()
    return file is None

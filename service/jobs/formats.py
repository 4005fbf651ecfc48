"""What the queue and a job's process tell each other. Both are stored: rename no field."""

from typing import Any, Literal

from pydantic import BaseModel

from recommender.config.job import Promote
from recommender.store.result import Result

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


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
    """How a job ended."""

    state: JobState
    error: str | None = None
    bad_input: bool = False
    result: Result | None = None

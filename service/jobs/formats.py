"""What the queue and a job's process tell each other. Both are stored: rename no field."""

from typing import Any, Literal

from pydantic import BaseModel

from recommender.config.job import Promote
from recommender.store.evaluation import LaterEvaluation
from recommender.store.result import Result

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Trouble = Literal["refused", "failed", "held"]  # of a scheduled job
MAX_EVALUATED = 12  # versions in one job


class JobRequest(BaseModel):
    """What a job is to do."""

    kind: Literal["train", "export", "evaluate"]
    name: str
    spec: dict[str, Any]
    """A job file; for an export its `export` section; for an evaluation `path` and `versions`."""
    promote: Promote
    version: int | None = None
    """The version to export."""
    root: str = ""
    confined: bool = True
    allowed_urls: tuple[str, ...] = ()
    workers: int | None = None
    """Given at a resume."""
    note: str | None = None
    """Set at a resume that finds no checkpoint."""
    earlier_seconds: float = 0
    """How long the attempts before this one ran."""


class JobOutcome(BaseModel):
    """How a job ended."""

    state: JobState
    error: str | None = None
    bad_input: bool = False
    field: str | None = None
    result: Result | None = None
    evaluation: LaterEvaluation | None = None
    may_pass: bool = False
    """Whether it failed for want of a machine, the database or the store, and not by itself."""
    started: str | None = None
    """When its last attempt did. The queue sets this."""

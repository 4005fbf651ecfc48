"""A job's request and outcome, exchanged with its process. Both are stored: rename no field."""

from typing import Any, Literal

from pydantic import BaseModel

from recommender.config.job import Promote
from recommender.store.evaluation import LaterEvaluation
from recommender.store.result import Result

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Trouble = Literal["refused", "failed", "held"]  # why a scheduled run made no version live
MAX_EVALUATED = 12  # versions per evaluation job


class JobRequest(BaseModel):
    """What a job is to do."""

    kind: Literal["train", "export", "evaluate"]
    name: str
    spec: dict[str, Any]
    """The job file, or an export's `export` section, or an evaluation's `path` and `versions`."""
    promote: Promote
    version: int | None = None
    """The version to export."""
    root: str = ""
    confined: bool = True
    allowed_urls: tuple[str, ...] = ()
    workers: int | None = None
    """The number of workers given when the job was resumed. It overrides `train.workers`."""
    note: str | None = None
    """A note for the user, set when a resumed job has no checkpoint."""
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
    """Whether the failure is transient: a machine, the database or the object store was lost."""
    started: str | None = None
    """When the last attempt started. The queue sets this."""

"""What the workers are told. Importing this needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from training.job_folder import JobFolder


@dataclass(frozen=True)
class TrainingRun:
    """A job whose data has been prepared, and the hardware that it is to train on."""

    spec: JobSpec
    folder: JobFolder
    hardware: Hardware
    executor_name: str
    parent: Path | None = None
    """The version of a warm start."""
    is_past_trial: bool = False
    """Whether a run that its trial has ended is to go on."""

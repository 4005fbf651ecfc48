"""The description of a training run that workers receive. This module does not import torch."""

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
    """The folder of the version that a warm start begins from."""
    is_past_trial: bool = False
    """Whether to continue training a network that stopped after its trial."""

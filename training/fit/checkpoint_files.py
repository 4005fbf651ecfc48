"""The checkpoint format, and functions that read it. This module does not import torch.

A checkpoint is a folder with one file of table shards per worker, the network's weights, Adam's
state, and the position in the schedule and in the data.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from embeddings.tensorfile import TensorFile
from embeddings.train.weights import IncompleteWeightsError, StoredWeights
from recommender.errors import ShardrecError
from recommender.features.schema import Calibration
from recommender.store.result import CurvePoint
from training.job_folder import JobFolder

STATE = "state.json"
NETWORK = "network.safetensors"
DENSE_STATE = "dense-state.safetensors"


def tables_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"tables-{rank}.safetensors"


class CheckpointState(BaseModel):
    """The content of `state.json`. Nothing here depends on the worker count."""

    format_version: int = 1
    epoch: int = 0
    """The number of finished epochs."""
    step: int = 0
    """The number of finished steps in the current epoch."""
    total_steps: int = 0
    cuts: int = 0
    """The number of times that the learning rates have been cut on a plateau."""
    best_quality: float | None = None
    best_epoch: int = 0
    best: str | None = None
    """The name of the best epoch's checkpoint."""
    calibrations: list[Calibration] = []
    """Each target's calibration, as fitted on the validation rows in the best epoch."""
    finished: bool = False
    ended_by: Literal["trial", "time"] | None = None
    """What ended the run early, if anything: its trial (see `trial.py`) or `train.max_minutes`."""
    last_look: int = 0
    """The `total_steps` at which the trial last ran validation."""
    halfway_quality: float | None = None
    """The validation metric in the middle of the trial."""
    resumed_after_trial: bool = False
    refit_until: int | None = None
    """The `total_steps` at which a refit ends, if that is before the end of its epoch."""
    refit_rate: float | None = None
    """The factor by which both learning rates are multiplied. It is set only during a refit."""
    curve: list[CurvePoint] = []
    seconds: float = 0.0
    rows: float = 0.0
    elapsed: float = 0.0
    """The seconds that count towards `train.max_minutes`: steps, validation and checkpoints."""


def latest_state(folder: JobFolder) -> CheckpointState:
    latest = folder.latest_checkpoint()
    return read_state(latest) if latest else CheckpointState()


def best_checkpoint(folder: JobFolder) -> Path:
    """Return the path of a finished run's best checkpoint."""
    return folder.checkpoints / str(latest_state(folder).best)


def read_state(checkpoint: Path) -> CheckpointState:
    try:
        return CheckpointState.model_validate_json((checkpoint / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise _damaged(checkpoint, f"{STATE} is missing or unreadable") from None


def open_checkpoint(checkpoint: Path, shapes: Mapping[str, tuple[int, int]]) -> StoredWeights:
    """Check that a checkpoint is complete, and return its tables.

    Raise ShardrecError if it is damaged. Every worker checks all files, so they all agree.
    """
    for name in (NETWORK, DENSE_STATE):
        try:
            TensorFile(checkpoint / name)
        except (FileNotFoundError, ValueError):
            raise _damaged(checkpoint, f"{name} is missing or unreadable") from None
    try:
        return StoredWeights(checkpoint.glob("tables-*"), shapes)
    except IncompleteWeightsError as error:
        raise _damaged(checkpoint, str(error)) from None


def _damaged(checkpoint: Path, reason: str) -> ShardrecError:
    return ShardrecError(
        f"The checkpoint {checkpoint} is damaged: {reason}. Restore it, or delete "
        f"{checkpoint.parent} to train afresh, and resume the job."
    )

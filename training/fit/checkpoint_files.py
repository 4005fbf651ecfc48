"""The stored form of a checkpoint, and reading one. Importing this needs no torch.

A checkpoint is a folder: a file of table pieces from each worker, the network, Adam's state, and
the place in the schedule and in the data.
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
    """Finished ones."""
    step: int = 0
    """Finished in the current epoch."""
    total_steps: int = 0
    cuts: int = 0
    """How often the rates have been cut for lack of gain."""
    best_quality: float | None = None
    best_epoch: int = 0
    best: str | None = None
    """The name of that epoch's checkpoint."""
    calibrations: list[Calibration] = []
    """For each target, what the validation rows chose in that epoch."""
    finished: bool = False
    ended_by: Literal["trial", "time"] | None = None
    """What has ended the run before its epochs or its gains ran out: see `trial.py`."""
    last_look: int = 0
    """The `total_steps` at which the trial last looked at the validation rows."""
    halfway_quality: float | None = None
    """The validation metric in the middle of the trial."""
    resumed_after_trial: bool = False
    refit_until: int | None = None
    """The `total_steps` at which a refit ends, if that is before the end of its epoch."""
    refit_rate: float | None = None
    """Set during a refit: what both learning rates are multiplied by."""
    curve: list[CurvePoint] = []
    seconds: float = 0.0
    rows: float = 0.0
    elapsed: float = 0.0
    """The seconds that count towards `train.max_minutes`: steps, validation and checkpoints."""


def latest_state(folder: JobFolder) -> CheckpointState:
    latest = folder.latest_checkpoint()
    return read_state(latest) if latest else CheckpointState()


def best_checkpoint(folder: JobFolder) -> Path:
    """Of a finished run."""
    return folder.checkpoints / str(latest_state(folder).best)


def read_state(checkpoint: Path) -> CheckpointState:
    try:
        return CheckpointState.model_validate_json((checkpoint / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise _damaged(checkpoint, f"{STATE} is missing or unreadable") from None


def open_checkpoint(checkpoint: Path, shapes: Mapping[str, tuple[int, int]]) -> StoredWeights:
    """Its tables, once it is known to be whole. Every worker comes to the same conclusion."""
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

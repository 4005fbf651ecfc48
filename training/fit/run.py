"""What the workers are told, and what they leave behind. Importing this needs no torch."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from embeddings.tables import Hardware
from embeddings.tensorfile import TensorFile
from embeddings.train.weights import IncompleteWeightsError, StoredWeights
from recommender.config.job import JobSpec
from recommender.errors import ShardrecError
from recommender.store.result import CurvePoint

STATE, NETWORK, DENSE_STATE = "state.json", "network.safetensors", "dense-state.safetensors"
STARTS = "starts.jsonl"


class CheckpointState(BaseModel):
    """All of a checkpoint that is not weights. Nothing here depends on the worker count."""

    format_version: int = 1
    epoch: int = 0
    """Finished ones."""
    step: int = 0
    """Finished in the current epoch."""
    total_steps: int = 0
    cuts: int = 0
    best_quality: float | None = None
    best_epoch: int = 0
    best: str | None = None
    """The name of that epoch's checkpoint."""
    finished: bool = False
    curve: list[CurvePoint] = []
    seconds: float = 0.0
    rows: float = 0.0


@dataclass(frozen=True)
class TrainingRun:
    spec: JobSpec
    folder: Path
    hardware: Hardware
    threads: int = 1
    parent: Path | None = None

    @property
    def prepared(self) -> Path:
        return self.folder / "prepared"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def failure(self) -> Path:
        """Holds the reason when starting again would not help."""
        return self.folder / "failure"

    @property
    def starts(self) -> Path:
        """One `WorkerStart` a line."""
        return self.folder / STARTS

    def latest(self) -> Path | None:
        return max(self.checkpoints.glob("step-*"), default=None)

    def state(self) -> CheckpointState:
        latest = self.latest()
        return read_state(latest) if latest else CheckpointState()

    def prune_checkpoints(self) -> None:
        keep = {latest.name, self.state().best} if (latest := self.latest()) else set()
        for path in self.checkpoints.glob("*"):
            if path.name not in keep:
                shutil.rmtree(path, ignore_errors=True)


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

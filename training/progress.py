"""A job's progress: a small file that the job replaces and anyone may read."""

import contextlib
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from recommender.files import write_atomically
from recommender.store.result import CurvePoint

_FILE = "progress.json"
STOP = "cancel"  # a file of this name in a job's folder asks the job to stop


class Progress(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    stage: str = "queued"
    """queued, starting, preparing, launching, training, exporting or done"""
    epoch: int = 0
    step: int = 0
    """Within the epoch."""
    steps: int = 0
    cache_hit_rate: float | None = None
    """Of the UVM cache, on CUDA."""
    curve: list[CurvePoint] = []

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (OSError, ValueError):
            return cls()

    def write(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # no reason to fail a job
            write_atomically(folder / _FILE, self.model_dump_json(), durable=False)


def enter_stage(folder: Path, stage: str) -> None:
    Progress.read(folder).model_copy(update={"stage": stage}).write(folder)

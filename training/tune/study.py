"""The folder of one tuning run. It holds everything needed to resume after an interruption.

    prepared/            the data, as in a job's folder
    trials/N/            a job's folder, whose `prepared` links to that data
      trial.json         its settings and results
      influence.safetensors   each validation user's effect on the metric, for paired tests

The folder is deleted when the run ends. It is not a stored format, so its layout may change.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from embeddings.tensorfile import TensorFile, save_tensors
from recommender.config.job import JobSpec
from recommender.files import write_atomically
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import components_of, reshaped
from recommender.store.formats import StoredSchema
from training.job_folder import JobFolder
from training.tune.space import Settings


class TrialRecord(BaseModel):
    """The settings and results of one trial."""

    number: int
    """The trial's number, starting at 1."""
    origin: Literal["defaults", "job", "search"]
    settings: Settings
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    """`stopped` means that the trial was ended early because it was behind the others."""
    qualities: list[float] = []
    """The best validation quality so far, after each epoch. Higher is better."""
    metric: float | None = None
    """The main metric in the best epoch."""
    error: str | None = None


@dataclass(frozen=True)
class Study:
    """The files of one tuning run. It is pickled and sent to the processes that run trials."""

    path: Path

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.path)

    def trial_folder(self, number: int) -> JobFolder:
        return JobFolder(self.path / "trials" / str(number))

    def records(self) -> list[TrialRecord]:
        numbers = [int(file.parent.name) for file in self.path.glob("trials/*/trial.json")]
        return [self.record(number) for number in sorted(numbers)]

    def record(self, number: int) -> TrialRecord:
        file = self.trial_folder(number).path / "trial.json"
        return TrialRecord.model_validate_json(file.read_bytes())

    def write(self, record: TrialRecord) -> None:
        folder = self.trial_folder(record.number)
        folder.path.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.path / "trial.json", record.model_dump_json())
        if record.state != "running":
            folder.drop_checkpoints()

    def influence(self, number: int) -> np.ndarray:
        return TensorFile(self._influence_file(number))["influence"]

    def write_influence(self, number: int, influence: np.ndarray) -> None:
        file = self._influence_file(number)
        partial = file.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        save_tensors(partial, {"influence": influence})
        partial.replace(file)

    def _influence_file(self, number: int) -> Path:
        return self.trial_folder(number).path / "influence.safetensors"

    def link_prepared(self, number: int, spec: JobSpec) -> None:
        """Link the shared prepared data into a trial's folder, with its model and batch size."""
        shared = self.folder.prepared
        own = self.trial_folder(number).prepared
        if own.is_complete():
            return
        own.link_files_of(shared)
        summary = shared.summary
        family = reshaped(spec, summary.data.load())
        assert isinstance(family, NeuralFamily)
        batch_size = family.hyperparameters(spec, summary.rows_ever, summary.table_rows).batch_size
        examples = round(batch_size * sum(summary.shards["train"]) / summary.rows.train)
        changes = {
            "data": StoredSchema.of(family.schema),
            # The blend is not tuned. Leaving it out also disables the early stop in `fit/trial.py`.
            "components": components_of(spec, family)[:1],
            "examples_a_batch": max(1, examples),
        }
        own.complete(summary.model_copy(update=changes))

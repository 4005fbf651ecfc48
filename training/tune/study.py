"""The folder of one tuning run. All that is needed to go on after an interruption lies here.

    prepared/            the data, as in a job's folder
    trials/N/            a job's folder, whose `prepared` links to that data
      trial.json         its settings, and how it has done
      influence.safetensors   of each validation row or user, for paired standard errors

The folder goes once the run has ended. It is no stored format: a new one starts afresh.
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
    """One trial."""

    number: int
    """From 1."""
    origin: Literal["defaults", "job", "search"]
    settings: Settings
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    """`stopped` is for one that was ended early, being behind the others."""
    qualities: list[float] = []
    """After each epoch, that of the best epoch so far. More is better."""
    metric: float | None = None
    """The main one, in the best epoch."""
    error: str | None = None


@dataclass(frozen=True)
class Study:
    """It travels to the processes that run the trials."""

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
        """The shared shards, under a summary that has this trial's model and batch size."""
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
            # Without the blend, which is not tuned, the network is not cut short by its trial.
            "components": components_of(spec, family)[:1],
            "examples_a_batch": max(1, examples),
        }
        own.complete(summary.model_copy(update=changes))

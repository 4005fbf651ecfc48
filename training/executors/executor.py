"""The interface between the pipeline and whatever runs its heavy stages."""

from collections.abc import Iterable
from typing import Protocol

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from training.fit.run import TrainingRun
from training.prepare.scan import LogFile, Scan
from training.prepare.stats import DatasetStats


class Executor(Protocol):
    """Used in a `with` block. It starts nothing until a stage needs it, so bad data fails fast."""

    name: str
    """As a version's result reports it."""

    def hardware(self, spec: JobSpec) -> Hardware:
        """What the job's workers will have. Refuses a job that asks for more than there is."""

    def scan(self, scan: Scan, files: list[LogFile]) -> Iterable[DatasetStats]:
        """Runs `scan` on the files, at once or in parts."""

    def fit(self, run: TrainingRun) -> None:
        """Runs a `Trainer` on each worker, until it has finished or has stopped when asked to."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> object: ...

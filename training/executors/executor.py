"""The interface between the pipeline and whatever runs its heavy stages."""

from contextlib import AbstractContextManager
from typing import Protocol

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.tasks import Tasks
from training.fit.run import TrainingRun


class Executor(Protocol):
    """Used in a `with` block. It starts nothing until a stage needs it, so bad data fails fast."""

    name: str
    """As a version's result reports it."""

    def hardware(self, spec: JobSpec) -> Hardware:
        """What the job's workers will have. Refuses a job that asks for more than there is."""

    def tasks(self, partitions: int, in_threads: bool = False) -> AbstractContextManager[Tasks]:
        """Return where the stages of a log with so many partitions run, for a `with` block.

        With `in_threads`, the tasks are small enough for several to share one process.
        """

    def fit(self, run: TrainingRun) -> None:
        """Runs a `Trainer` on each worker, until it has finished or has stopped when asked to."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> object: ...

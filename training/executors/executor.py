"""The interface between the pipeline and whatever runs its heavy stages."""

from contextlib import AbstractContextManager
from typing import Protocol

from embeddings.tables import Hardware
from recommender.config.job import JobSpec
from recommender.tasks import Tasks
from training.fit.run import TrainingRun


class Executor(Protocol):
    """Runs a job's tasks and training workers. Use it in a `with` block.

    It starts nothing until a stage needs it, so a job with bad data fails fast.
    """

    name: str
    """The executor's name in a version's result."""

    def hardware(self, spec: JobSpec) -> Hardware:
        """Return the workers' hardware. Raise InputError if the job asks for more than there is."""

    def tasks(self, partitions: int, in_threads: bool = False) -> AbstractContextManager[Tasks]:
        """Return a context manager with the `Tasks` for a log of this many partitions.

        `in_threads` says that the tasks are small enough for several to share one process.
        """

    def fit(self, run: TrainingRun) -> None:
        """Run a `Trainer` on each worker, until training finishes or stops on request."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> object: ...

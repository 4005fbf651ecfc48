"""A version as `predict` and `recommend` load it, here or on the nodes of a Ray cluster."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from recommender.features.schema import Schema
from recommender.tasks import HERE, Tasks
from service.home import home_folder
from service.live.log_copy import LogCopy, LogReader
from service.live.opening import open_log
from service.live.settings import has_log
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.executors.on_ray.executor import cluster_tasks


class BatchModel:
    """A version with the live data as it is now.

    A task is sent that live data, because a Ray node need not reach the database.
    """

    def __init__(
        self, folder: Path, schema: Schema | None = None, log: LogReader | None = None
    ) -> None:
        self.loaded = LoadedModel(folder, schema=schema)
        self._log = log
        if log:
            from service.live.follower import LogCursor  # SQLAlchemy

            self._head = log.heads().get(self.loaded.name, 0)
            LogCursor().advance(log, self.loaded, self._head)

    @staticmethod
    def find(name: str, version: int | None) -> "BatchModel":
        home = home_folder()
        folder = Registry(home).folder(name, version)
        return BatchModel(folder, log=open_log(home, writable=False) if has_log(home) else None)

    def with_schema(self, schema: Schema) -> "BatchModel":
        return (
            self
            if schema is self.loaded.schema
            else BatchModel(self.loaded.folder, schema, self._log)
        )

    def __reduce__(self) -> tuple[object, ...]:
        model = self.loaded
        after = model.manifest.live.events_until
        log = LogCopy.of(self._log, model.name, after, self._head) if self._log else None
        return _reopened, (pickle.dumps((model.folder, model.schema, log)),)


@lru_cache(maxsize=2)  # a model and its reranker, for all tasks that a process runs
def _reopened(arguments: bytes) -> BatchModel:
    return BatchModel(*pickle.loads(arguments))


@contextmanager
def tasks_on(cluster: bool) -> Iterator[Tasks]:
    if not cluster:
        yield HERE
        return
    with cluster_tasks() as tasks:
        yield tasks

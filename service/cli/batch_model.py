"""Loads a version for `predict` and `recommend`, locally or on the nodes of a Ray cluster."""

import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from recommender.features.schema import Schema
from recommender.storage.cache import Hold
from recommender.tasks import HERE, Tasks
from service.home import Home
from service.jobs.places import batch_folder
from service.live.log_copy import LogCopy, LogReader
from service.live.opening import open_log
from service.live.settings import has_log
from service.registry.loaded import LoadedModel
from service.registry.versions import Registry
from training.executors.on_ray.executor import cluster_tasks
from training.workspace import SHARED, CopiedWorkspace


class BatchModel:
    """A loaded version with the current live data applied.

    Pickling it for a task includes that live data, because a Ray node may have no access to the
    database.
    """

    def __init__(
        self,
        folder: Path,
        schema: Schema | None = None,
        log: LogReader | None = None,
        hold: Hold | None = None,
    ) -> None:
        self.loaded = LoadedModel(folder, schema=schema, hold=hold)
        self._log = log
        if log:
            from service.live.follower import LogCursor  # imported late: it loads SQLAlchemy

            self._head = log.heads().get(self.loaded.name, 0)
            LogCursor().advance(log, self.loaded, self._head)

    @staticmethod
    def find(name: str, version: int | None) -> "BatchModel":
        home = Home.at()
        registry = Registry(home).refresh()
        folder = registry.folder(name, version)
        hold = registry.fetch(folder)
        log = open_log(home, writable=False) if has_log(home) else None
        return BatchModel(folder, log=log, hold=hold)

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
        return _reopened, (model.folder, pickle.dumps((model.schema, log)))


@lru_cache(maxsize=2)  # a model and its reranker, for all tasks that a process runs
def _reopened(folder: Path, arguments: bytes) -> BatchModel:
    return BatchModel(folder, *pickle.loads(arguments))


@contextmanager
def tasks_on(cluster: bool) -> Iterator[Tasks]:
    if not cluster:
        yield HERE
        return
    home = Home.at()
    with ExitStack() as stack:
        workspace = SHARED
        if home.bucket:  # the nodes are sent the version and any local file through the bucket
            folder = batch_folder(home)
            copy = CopiedWorkspace(folder.path, folder.storage, home.cache, attaches=True)
            workspace = stack.enter_context(copy)
            stack.callback(folder.storage.clear)
            for path in (folder.path, copy.cached):
                stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield stack.enter_context(cluster_tasks(workspace))

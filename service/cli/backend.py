"""The backends that commands act on: the local home or a server. Both return the REST objects."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

import shardrec_client
from recommender.config.job import Export, JobSpec, Promote
from recommender.errors import InputError, NotFoundError, ShardrecError
from recommender.store.result import Result
from service.home import Home
from service.jobs.queue import Job, JobQueue
from service.live.scenario_columns import require_scenario_columns
from service.registry.versions import ModelInfo, ModelSummary, Registry
from training.read.paths import DataRoot

Reply = TypeVar("Reply")
Parsed = TypeVar("Parsed", bound=BaseModel)


class UnreachableError(ShardrecError):
    """The server did not answer."""


class LocalBackend:
    """Acts on the job queue and the registry in this machine's home folder, with no server."""

    flag = ""
    """The suffix that a suggested command needs in order to reach this backend."""

    def __init__(self) -> None:
        self._home = Home.at()

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self._home).refresh()

    @cached_property
    def _queue(self) -> JobQueue:
        queue = JobQueue(self._home)
        queue.settle()
        queue.tidy()
        return queue

    def submit(self, spec: JobSpec, folder: Path) -> Job:
        return self._queue.submit(spec, DataRoot(folder))

    def export(self, name: str, settings: Export, version: int | None, promote: Promote) -> Job:
        return self._queue.export(name, settings, version, promote)

    def evaluate(self, name: str, path: str, versions: list[int] | None) -> Job:
        return self._queue.evaluate(name, path, versions, DataRoot(Path.cwd()))

    def poll(self, id: str) -> Job:
        """Return the job, first starting it if it is queued and has room, as no server will."""
        self._queue.advance(only=id)
        return self._queue.get(id)

    def job(self, id: str) -> Job:
        return self._queue.get(id)

    def jobs(self) -> list[Job]:
        return self._queue.newest(1000)

    def logs(self, id: str) -> str:
        return self._queue.logs(id)

    def cancel(self, id: str) -> Job:
        return self._queue.cancel(id)

    def resume(self, id: str, workers: int | None) -> Job:
        return self._queue.resume(id, workers)

    def models(self) -> list[ModelInfo]:
        return self._registry.models()

    def summaries(self) -> list[ModelSummary]:
        return self._registry.summaries()

    def model(self, name: str) -> ModelInfo:
        return self._registry.model(name)

    def version(self, name: str, version: int) -> Result:
        return self._registry.version(name, version)

    def download_version(self, name: str, version: int, archive: Path) -> None:
        from service.transfer.archives import packed

        with archive.open("wb") as file:
            file.writelines(packed(self._registry, name, version))

    def promote(self, name: str, version: int) -> ModelInfo:
        require_scenario_columns(self._registry, name, version)
        self._registry.promote(name, version)
        return self.model(name)

    def rollback(self, name: str) -> ModelInfo:
        require_scenario_columns(self._registry, name, self._registry.previous(name)[-1])
        self._registry.rollback(name)
        return self.model(name)

    def delete(self, name: str, version: int) -> ModelInfo:
        self._queue.delete_version(name, version)
        if name in self._registry.names():
            return self.model(name)
        return ModelInfo(name=name, live=None, versions=[])


class RemoteBackend:
    """Acts on a server, through the client. It has the methods of `LocalBackend`."""

    def __init__(self, url: str, key_variable: str = "SHARDREC_ADMIN_KEY") -> None:
        self.flag = f" --server {url}"
        self._key_variable = key_variable
        admin_key = os.environ.get(key_variable, "").strip()
        try:
            self._client = shardrec_client.Client(url, admin_key, timeout=300)
        except ValueError as error:
            raise InputError(str(error)) from None

    def submit(self, spec: JobSpec, folder: Path) -> Job:
        return self._read(Job, lambda: self._client.submit(spec.stored()))

    def export(self, name: str, settings: Export, version: int | None, promote: Promote) -> Job:
        given = settings.model_dump(exclude_unset=True)
        export = self._client.export
        return self._read(Job, lambda: export(name, version=version, promote=promote, **given))

    def evaluate(self, name: str, path: str, versions: list[int] | None) -> Job:
        return self._read(Job, lambda: self._client.evaluate(name, path, versions=versions))

    def job(self, id: str) -> Job:
        return self._read(Job, lambda: self._client.job(id))

    def poll(self, id: str) -> Job:
        return self.job(id)

    def jobs(self) -> list[Job]:
        return [Job.model_validate(job) for job in self._ask(self._client.jobs)["jobs"]]

    def logs(self, id: str) -> str:
        return self._ask(lambda: self._client.logs(id))

    def cancel(self, id: str) -> Job:
        return self._read(Job, lambda: self._client.cancel(id))

    def resume(self, id: str, workers: int | None) -> Job:
        return self._read(Job, lambda: self._client.resume(id, workers=workers))

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo.model_validate(model) for model in self._ask(self._client.models)["models"]
        ]

    def summaries(self) -> list[ModelSummary]:
        models = self._ask(self._client.model_summaries)["models"]
        return [ModelSummary.model_validate(model) for model in models]

    def model(self, name: str) -> ModelInfo:
        return self._read(ModelInfo, lambda: self._client.model(name))

    def version(self, name: str, version: int) -> Result:
        return self._read(Result, lambda: self._client.version(name, version))

    def download_version(self, name: str, version: int, archive: Path) -> None:
        self._ask(lambda: self._client.download_version(name, version, archive))

    def upload_version(self, name: str, archive: Path) -> Result:
        return self._read(Result, lambda: self._client.upload_version(name, archive))

    def promote(self, name: str, version: int) -> ModelInfo:
        return self._read(ModelInfo, lambda: self._client.promote(name, version))

    def rollback(self, name: str) -> ModelInfo:
        return self._read(ModelInfo, lambda: self._client.rollback(name))

    def delete(self, name: str, version: int) -> ModelInfo:
        self._ask(lambda: self._client.delete_version(name, version))
        if any(summary.name == name for summary in self.summaries()):
            return self.model(name)
        return ModelInfo(name=name, live=None, versions=[])

    def _ask(self, call: Callable[[], Reply]) -> Reply:
        """Run a client call, and convert the client's errors to ShardrecError subclasses."""
        try:
            return call()
        except shardrec_client.ProblemError as error:
            raise self._as_error(error.status, error.detail) from None
        except shardrec_client.UnreachableError as error:
            raise UnreachableError(str(error)) from None
        except ValueError as error:
            raise InputError(str(error)) from None

    def _read(self, kind: type[Parsed], call: Callable[[], object]) -> Parsed:
        return kind.model_validate(self._ask(call))

    def _as_error(self, status: int, detail: str) -> ShardrecError:
        """Return the error for a server's error reply. Its class decides the exit status."""
        if status == 404:
            return NotFoundError(detail)
        if status == 401:
            return InputError(f"{detail} The key is read from {self._key_variable}.")
        if status == 429 or status >= 500:
            return ShardrecError(detail)
        return InputError(detail)


Backend = LocalBackend | RemoteBackend


def backend_for(server: str | None) -> Backend:
    return RemoteBackend(server) if server else LocalBackend()

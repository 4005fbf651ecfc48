"""What the commands act on: this machine's home, or a server. Both give the REST objects."""

from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from recommender.config.job import Export, JobSpec, Promote
from recommender.errors import InputError, NotFoundError, ShardrecError
from recommender.store.result import Result
from service.api.config import api_keys
from service.home import home_folder
from service.jobs.queue import Job, JobQueue
from service.registry.versions import ModelInfo, ModelSummary, Registry
from training.read.paths import DataRoot


class UnreachableError(ShardrecError):
    """The server did not answer."""


class LocalBackend:
    """Acts on the job queue and the registry in this machine's home folder, with no server."""

    flag = ""
    """What a suggested command must end in to reach this backend."""

    def __init__(self) -> None:
        self._registry = Registry(home_folder())

    @cached_property
    def _queue(self) -> JobQueue:
        queue = JobQueue(home_folder())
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
        """With no server to do it, whoever waits for a job also starts it."""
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

    def promote(self, name: str, version: int) -> ModelInfo:
        self._registry.promote(name, version)
        return self.model(name)

    def rollback(self, name: str) -> ModelInfo:
        self._registry.rollback(name)
        return self.model(name)

    def delete(self, name: str, version: int) -> ModelInfo:
        self._registry.delete(name, version)
        if name in self._registry.names():
            return self.model(name)
        return ModelInfo(name=name, live=None, versions=[])


class RemoteBackend:
    """Acts on a server, through its REST API. It has the methods of `LocalBackend`."""

    def __init__(self, url: str) -> None:
        self._url = url if "://" in url else f"http://{url}"
        self.flag = f" --server {url}"
        admin_key, _ = api_keys()
        headers = {b"Authorization": f"Bearer {admin_key}".encode()} if admin_key else {}
        try:
            self._http = httpx.Client(base_url=self._url, headers=headers, timeout=300)
        except httpx.InvalidURL:
            raise InputError("is not a URL.", "--server") from None

    def _call(self, method: str, *path: object, body: object = None) -> Any:
        try:
            route = "/".join(quote(str(part), safe="") for part in path)
            reply = self._http.request(method, f"/v1/{route}", json=body)
        except httpx.HTTPError as error:
            raise UnreachableError(f"Cannot reach {self._url}: {error}.") from None
        kind = reply.headers.get("content-type", "")
        if reply.is_success:
            return reply.json() if kind == "application/json" else reply.text
        if kind != "application/problem+json":
            raise UnreachableError(
                f"{self._url} answered {reply.status_code}, and not as shardrec does."
            )
        raise _as_error(reply.status_code, reply.json()["detail"])

    def submit(self, spec: JobSpec, folder: Path) -> Job:
        return Job(**self._call("POST", "jobs", body=spec.stored()))

    def export(self, name: str, settings: Export, version: int | None, promote: Promote) -> Job:
        body = settings.model_dump(exclude_unset=True) | {"version": version, "promote": promote}
        return Job(**self._call("POST", "models", name, "export", body=body))

    def evaluate(self, name: str, path: str, versions: list[int] | None) -> Job:
        body = {"path": path, "versions": versions}
        return Job(**self._call("POST", "models", name, "evaluate", body=body))

    def job(self, id: str) -> Job:
        return Job(**self._call("GET", "jobs", id))

    def poll(self, id: str) -> Job:
        return self.job(id)

    def jobs(self) -> list[Job]:
        return [Job(**job) for job in self._call("GET", "jobs")["jobs"]]

    def logs(self, id: str) -> str:
        return str(self._call("GET", "jobs", id, "logs"))

    def cancel(self, id: str) -> Job:
        return Job(**self._call("POST", "jobs", id, "cancel"))

    def resume(self, id: str, workers: int | None) -> Job:
        return Job(**self._call("POST", "jobs", id, "resume", body={"workers": workers}))

    def models(self) -> list[ModelInfo]:
        return [ModelInfo(**model) for model in self._call("GET", "models")["models"]]

    def summaries(self) -> list[ModelSummary]:
        try:
            models = self._call("GET", "model-summaries")["models"]
        except NotFoundError:  # a server of the first release
            models = self._call("GET", "models")["models"]
            for model in models:
                model["versions"] = [result["version"] for result in model["versions"]]
        return [ModelSummary(**model) for model in models]

    def model(self, name: str) -> ModelInfo:
        return ModelInfo(**self._call("GET", "models", name))

    def version(self, name: str, version: int) -> Result:
        return Result(**self._call("GET", "models", name, "versions", version))

    def promote(self, name: str, version: int) -> ModelInfo:
        return ModelInfo(**self._call("PUT", "models", name, "live", body={"version": version}))

    def rollback(self, name: str) -> ModelInfo:
        return ModelInfo(**self._call("POST", "models", name, "rollback"))

    def delete(self, name: str, version: int) -> ModelInfo:
        self._call("DELETE", "models", name, "versions", version)
        if any(summary.name == name for summary in self.summaries()):
            return self.model(name)
        return ModelInfo(name=name, live=None, versions=[])


def _as_error(status: int, detail: str) -> ShardrecError:
    """The error for a server's refusal. Its class decides the command's exit status."""
    if status == 404:
        return NotFoundError(detail)
    if status == 401:
        return InputError(f"{detail} The key is read from SHARDREC_ADMIN_KEY.")
    if status == 429 or status >= 500:
        return ShardrecError(detail)
    return InputError(detail)


Backend = LocalBackend | RemoteBackend


def backend_for(server: str | None) -> Backend:
    return RemoteBackend(server) if server else LocalBackend()

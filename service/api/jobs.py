"""The routes that run jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from recommender.config.job import JobSpec
from recommender.errors import ForbiddenError
from service.api import bodies
from service.api.grants import Granted
from service.api.models import Number
from service.api.own_data import require_own_data, sources_of
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.jobs.formats import JobState
from service.jobs.queue import Job, JobQueue
from training.read.paths import DataRoot


class Jobs(BaseModel):
    """A page of jobs, newest first, and the total number on all pages."""

    jobs: list[Job]
    total: int


def routes(queue: JobQueue, root: DataRoot) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["jobs"], responses=documented(409, 429, 507)
    )

    def require_own_job(id: str, grant: Granted) -> None:
        if grant.models is not None and not grant.has_model(queue.get(id).name):
            raise ForbiddenError("This job belongs to a model that the key has no access to.")

    own = [Depends(require_own_job)]

    @router.post("/jobs", status_code=202)
    def submit(
        spec: JobSpec, grant: Granted, idempotency_key: Annotated[str, Header(max_length=255)] = ""
    ) -> Job:
        """Queue a job file. Its paths are relative to the data root."""
        grant.require_model(spec.name, "name")
        require_own_data(grant, queue.registry, sources_of(spec), "data")
        return queue.submit(spec.check(), root, idempotency_key or None)

    @router.get("/jobs")
    def list_jobs(
        grant: Granted,
        limit: Annotated[int, Query(ge=1, le=100_000)] = 1000,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        state: JobState | None = None,
    ) -> Jobs:
        """List jobs, newest first."""
        jobs = queue.newest(limit, offset, state, grant.models)
        return Jobs(jobs=jobs, total=queue.count(state, grant.models))

    @router.get("/jobs/{id}", dependencies=own)
    def show_job(id: str) -> Job:
        return queue.get(id)

    @router.get("/jobs/{id}/logs", dependencies=own, response_class=PlainTextResponse)
    def show_logs(id: str) -> str:
        return queue.logs(id)

    @router.get("/jobs/{id}/job-file", dependencies=own)
    def show_job_file(id: str) -> dict[str, Any]:
        """Return the job file that a training job was submitted with."""
        return queue.job_file(id)

    @router.post("/jobs/{id}/cancel", dependencies=own)
    def cancel(id: str) -> Job:
        """Cancel a job. A running job saves a checkpoint first, then becomes `cancelled`."""
        return queue.cancel(id)

    @router.post("/jobs/{id}/resume", dependencies=own)
    def resume(id: str, body: bodies.Resume | None = None) -> Job:
        """Continue a failed or cancelled job from its last checkpoint."""
        return queue.resume(id, body.workers if body else None)

    @router.delete("/models/{name}/versions/{n}", status_code=204, tags=["models"])
    def delete_version(name: str, n: Number) -> None:
        """Delete a version. This is refused while it serves traffic or a job needs it."""
        queue.delete_version(name, n)

    @router.post("/models/{name}/export", status_code=202)
    def export(name: str, body: bodies.ExportAgain | None = None) -> Job:
        """Queue a job that compresses a stored version into a new one, without training."""
        body = body or bodies.ExportAgain()
        promote = body.promote
        if isinstance(promote, bool):
            promote = "always" if promote else "never"
        return queue.export(name, body, body.version, promote)

    @router.post("/models/{name}/evaluate", status_code=202)
    def evaluate(name: str, body: bodies.Evaluate, grant: Granted) -> Job:
        """Queue a job that evaluates versions and the baselines on newer data.

        The metrics appear in the job's `evaluation`.
        """
        require_own_data(grant, queue.registry, [body.path], "path")
        return queue.evaluate(name, body.path, body.versions, root)

    return router

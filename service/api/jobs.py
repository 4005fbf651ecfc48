"""The routes that take data and run jobs."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from recommender.config.job import JobSpec
from service.api import bodies
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.api.uploads import store_upload
from service.jobs.queue import Job, JobQueue
from training.draft.job import DraftRequest, draft_job
from training.read.paths import DataRoot

_BINARY_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}


class Jobs(BaseModel):
    """Jobs, the newest first."""

    jobs: list[Job]


def routes(queue: JobQueue, root: DataRoot) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["jobs"], responses=documented(409, 429, 507)
    )

    @router.put("/data/{path:path}", status_code=201, openapi_extra=_BINARY_BODY)
    async def upload(path: str, request: Request) -> bodies.Uploaded:
        """Stream a file into the data root. It appears whole, or not at all."""
        return bodies.Uploaded(path=path, bytes=await store_upload(root, path, request.stream()))

    drafting = asyncio.Lock()  # one sample at a time is in memory

    @router.post("/drafts")
    async def draft(body: bodies.DraftJob) -> bodies.Drafted:
        """Draft a job from a sample of the data, as `shardrec init` does. Nothing is stored."""
        request = DraftRequest(body.path, body.user, body.item, body.label, is_command=False)
        async with drafting:
            drafted = await asyncio.to_thread(draft_job, root, request)
        return bodies.Drafted(job=drafted.job, notes=drafted.notes)

    @router.post("/jobs", status_code=202)
    def submit(spec: JobSpec, idempotency_key: Annotated[str, Header(max_length=255)] = "") -> Job:
        """Queue a job file. Its paths are relative to the data root."""
        return queue.submit(spec.check(), root, idempotency_key or None)

    @router.get("/jobs")
    def list_jobs(limit: Annotated[int, Query(ge=1, le=100_000)] = 1000) -> Jobs:
        """The newest first."""
        return Jobs(jobs=queue.newest(limit))

    @router.get("/jobs/{id}")
    def show_job(id: str) -> Job:
        return queue.get(id)

    @router.get("/jobs/{id}/logs", response_class=PlainTextResponse)
    def show_logs(id: str) -> str:
        return queue.logs(id)

    @router.post("/jobs/{id}/cancel")
    def cancel(id: str) -> Job:
        """A running job saves a checkpoint first, and is `cancelled` soon after."""
        return queue.cancel(id)

    @router.post("/jobs/{id}/resume")
    def resume(id: str, body: bodies.Resume | None = None) -> Job:
        """Continue a failed or cancelled job from its last checkpoint."""
        return queue.resume(id, body.workers if body else None)

    @router.post("/models/{name}/export", status_code=202)
    def export(name: str, body: bodies.ExportAgain | None = None) -> Job:
        """Compress a stored version anew, without training."""
        body = body or bodies.ExportAgain()
        promote = body.promote
        if isinstance(promote, bool):
            promote = "always" if promote else "never"
        return queue.export(name, body, body.version, promote)

    @router.post("/models/{name}/evaluate", status_code=202)
    def evaluate(name: str, body: bodies.Evaluate) -> Job:
        """Measure versions and the baselines on later rows. See the job's `evaluation`."""
        return queue.evaluate(name, body.path, body.versions, root)

    return router

"""The routes that download and upload versions, to copy them between servers."""

import asyncio
import tempfile
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from recommender.store.result import Result
from service.api.data import BINARY_BODY
from service.api.models import Number
from service.api.problems import documented
from service.live.log import LiveLog
from service.registry.versions import Registry
from service.transfer.archives import add_version, packed

_TAR = "application/x-tar"


def routes(registry: Registry, log: LiveLog, scratch: Path) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}/versions", tags=["models"], responses=documented(409, 507)
    )

    @router.get(
        "/{n}/archive", response_class=StreamingResponse, responses={200: {"content": {_TAR: {}}}}
    )
    def download_version(name: str, n: Number) -> StreamingResponse:
        """Download all of a version's files as a tar archive. They include users' histories."""
        return StreamingResponse(packed(registry.refresh(), name, n), media_type=_TAR)

    @router.post("", status_code=201, openapi_extra=BINARY_BODY)
    async def upload_version(name: str, request: Request) -> Result:
        """Add an archive from another server as the model's next version. It is not made live."""
        with tempfile.TemporaryFile(dir=scratch) as file:
            async for block in request.stream():
                await asyncio.to_thread(file.write, block)
            file.seek(0)
            return await asyncio.to_thread(add_version, registry, log, name, file)

    return router

"""Puts the server together."""

import asyncio
import faulthandler
import gc
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST

from service.api import bodies, inference, metrics, models, problems
from service.api.config import VARIABLE, ServerConfig, keys
from service.api.middleware import RequestMiddleware
from service.api.processes import end_with_parent
from service.api.routes import InferenceRoute, Shortcut
from service.registry.host import ModelHost
from service.registry.versions import Registry
from training.read.paths import DataRoot

if TYPE_CHECKING:
    from service.jobs.queue import JobQueue

_DASHBOARD = Path(__file__).parents[1] / "dashboard"
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_PAGE_HEADERS = {"Content-Security-Policy": _POLICY}
_POLL_SECONDS, _TIDY_SECONDS = 0.25, 3600
_SWEEP_SECONDS = 86400  # it walks the data root; the first sweep is at start


def from_environment() -> FastAPI:
    faulthandler.enable()  # a crash in a kernel or a mapped file leaves its stack in the log
    end_with_parent()
    torch.set_num_threads(1)  # small requests gain nothing from more; `--workers` uses the cores
    sys.setswitchinterval(0.0005)  # how long a large request may keep the interpreter from others
    app = create(ServerConfig.model_validate_json(os.environ[VARIABLE]))
    gc.freeze()  # or each full collection would stall requests to walk all of torch
    gc.set_threshold(20_000)
    return app


def create(config: ServerConfig) -> FastAPI:
    host, queue, loaded = ModelHost(Registry(config.home), config.device), None, threading.Event()
    chores: list[tuple[Callable[[], object], float]] = []

    def follow() -> None:
        host.refresh()
        loaded.set()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threads = [threading.Thread(target=_repeat, args=(*c, stop), daemon=True) for c in chores]
        for thread in threads:
            thread.start()
        yield
        stop.set()
        for thread in threads:
            await asyncio.to_thread(thread.join, 10)

    app = FastAPIOffline(
        title="shardrec",
        version=version("shardrec"),
        redoc_url=None,
        lifespan=lifespan,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.turns = (asyncio.Lock(), asyncio.Lock())  # for InferenceRoute
    routers = [inference.routes(host), models.routes(host, writable=config.role == "all")]
    chores.append((follow, _POLL_SECONDS))
    if config.role == "all":
        from service.api import jobs  # a replica needs none of what this imports
        from service.api.uploads import remove_abandoned
        from service.jobs.queue import JobQueue

        queue = JobQueue(config.home, config.ray_address)
        routers.append(
            jobs.routes(queue, DataRoot(config.data_root, confined=True, private=config.home))
        )
        chores += [(queue.advance, _POLL_SECONDS), (queue.tidy, _TIDY_SECONDS)]
        chores.append((partial(remove_abandoned, config.data_root), _SWEEP_SECONDS))
        _add_dashboard(app)
    for router in [*routers, _probes(host, queue, loaded)]:
        app.router.routes.extend(router.routes)
    problems.install(app)
    app.add_middleware(Shortcut, [r for r in app.routes if isinstance(r, InferenceRoute)])
    app.add_middleware(RequestMiddleware)
    _document_keys(app)
    return app


def _repeat(chore: Callable[[], object], seconds: float, stop: threading.Event) -> None:
    pause = 0.0
    while not stop.wait(pause):
        try:
            chore()
            pause = seconds
        except Exception:
            logging.getLogger("shardrec").exception(
                "A background task failed, and will be retried."
            )
            pause = max(seconds, 5)


def _probes(host: ModelHost, queue: "JobQueue | None", loaded: threading.Event) -> APIRouter:
    router = APIRouter(tags=["operations"], responses=problems.documented())

    @router.get("/healthz")
    async def healthz() -> bodies.Health:
        """The process answers."""
        return bodies.Health(status="ok")

    @router.get("/readyz", response_model=bodies.Health)
    def readyz() -> bodies.Health | Response:
        """The live models are loaded, and the job database answers."""
        if not loaded.is_set():
            return problems.problem(503, "The live models are still loading.")
        if host.refused and not host.live:
            return problems.problem(503, "No live model could be loaded. The log says why.")
        if queue:
            queue.store.counts()
        return bodies.Health(status="ready")

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    def prometheus() -> Response:
        text = metrics.exposition(host, queue.store.counts if queue else None)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


class _DashboardFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_PAGE_HEADERS)
        return response


def _add_dashboard(app: FastAPI) -> None:
    app.mount("/dashboard", _DashboardFiles(directory=_DASHBOARD))

    @app.get("/", include_in_schema=False)
    def dashboard() -> FileResponse:
        return FileResponse(_DASHBOARD / "index.html", headers=_PAGE_HEADERS)


def _document_keys(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                if any(keys()) and path.startswith(("/v1", "/metrics")):
                    operation["security"] = [{"key": []}]
                for parameter in operation.get("parameters", []):
                    if parameter["name"] == "version":
                        parameter["schema"].pop("default", None)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

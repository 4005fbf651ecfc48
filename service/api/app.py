"""Builds the FastAPI application: its routes, middleware and background tasks."""

import asyncio
import faulthandler
import gc
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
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
from threadpoolctl import threadpool_limits

from recommender.errors import UnavailableError
from service.allocator import keep_freed_memory
from service.api import (
    bodies,
    events,
    inference,
    keys,
    lists,
    live,
    metrics,
    models,
    openapi,
    problems,
    scenarios,
    traffic,
)
from service.api.access import AccessPolicy
from service.api.config import CONFIG_VARIABLE, ServerConfig
from service.api.dispatch import Dispatcher
from service.api.middleware import RequestMiddleware
from service.api.processes import end_with_parent
from service.api.routes import InferenceRoute, Shortcut
from service.home import Home
from service.live.follower import Follower
from service.live.gateway import LiveGateway
from service.live.log import LiveLog
from service.live.opening import open_log
from service.live.retention import trim_events
from service.online.counter import ListCounter
from service.online.store import ListStore
from service.registry.host import ModelHost
from service.registry.versions import Registry

if TYPE_CHECKING:
    from service.jobs.queue import JobQueue
    from service.jobs.schedules import Scheduler

_DASHBOARD = Path(__file__).parents[1] / "dashboard"
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
# Browsers must revalidate each file, or after an upgrade they would mix old and new modules.
_PAGE_HEADERS = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
_POLL_SECONDS = 0.25
_FOLLOW_SECONDS = 0.1
_SCHEDULE_SECONDS = 1.0
_COUNT_SECONDS = 1.0
_OVERWRITE_SECONDS = 1.0
_TIDY_SECONDS = 3600
_SWEEP_SECONDS = 86400  # it walks the data root; the first sweep is at start


@dataclass(frozen=True)
class _Chore:
    """Work that a thread repeats for as long as the server runs."""

    run: Callable[[], object]
    pause_seconds: float
    runs_at_exit: bool = False


def from_environment() -> FastAPI:
    faulthandler.enable()  # a crash in a kernel or a mapped file leaves its stack in the log
    end_with_parent()
    keep_freed_memory()
    torch.set_num_threads(1)  # small requests gain nothing from more; `--workers` uses the cores
    threadpool_limits(1, "blas")  # NumPy's threads spin after a call, on other workers' cores
    sys.setswitchinterval(0.0005)  # the longest that a large request may hold the GIL
    app = create(ServerConfig.model_validate_json(os.environ[CONFIG_VARIABLE]))
    gc.freeze()  # otherwise full collections would scan torch's objects and stall requests
    gc.set_threshold(20_000)
    return app


def create(config: ServerConfig) -> FastAPI:
    home = Home.at(config.home)
    host = ModelHost(Registry(home), config.device)
    is_writable = config.role == "all"
    log = open_log(home, is_writable)
    follower = Follower(log, host.in_memory)
    host.prepare = follower.prepare
    list_store = ListStore(home, may_create=is_writable)
    counter = ListCounter(list_store)
    dispatcher = Dispatcher()
    loaded = threading.Event()

    def follow_live_versions() -> None:
        if not loaded.is_set():  # otherwise an empty cache would look like a home without models
            host.registry.refresh()
        host.refresh()
        # Never clear `loaded`: a database outage would then take every process out of service.
        if not host.is_waiting_for(UnavailableError):
            loaded.set()

    chores = [
        _Chore(follow_live_versions, _POLL_SECONDS),
        _Chore(lambda: follower.catch_up().result(), _FOLLOW_SECONDS),
        _Chore(counter.flush, _COUNT_SECONDS, runs_at_exit=True),
    ]
    app = FastAPIOffline(
        title="shardrec",
        version=version("shardrec"),
        redoc_url=None,
        lifespan=partial(_running, chores),
        redirect_slashes=False,
        docs_url=None,
    )
    # Add new route modules here, or in `_add_jobs` if inference replicas must not serve them.
    queue = scheduler = None
    if is_writable:
        queue, scheduler = _open_jobs(home, config)
    gateway = LiveGateway(
        log, host, follower, scheduler.job if scheduler else lambda name: None, queue
    )
    _add_routes(app, inference.routes(host, gateway, dispatcher))
    access = AccessPolicy(follower)
    maker = lists.ListMaker(host, gateway, dispatcher, counter, access.rate_limit)
    _add_routes(app, lists.routes(maker))
    _add_routes(app, scenarios.routes(follower.site, gateway, maker, is_writable))
    _add_routes(app, traffic.routes(host, list_store, counter, is_writable))
    _add_routes(app, live.routes(gateway, is_writable))
    _add_routes(app, models.routes(host, is_writable))
    if queue and scheduler:
        _add_routes(app, events.routes(gateway))
        _add_routes(app, keys.routes(follower.site))
        _add_jobs(app, config, log, queue, scheduler, chores)
        _add_dashboard(app)
        chores.append(_Chore(log.database.overwrite_remnants, _OVERWRITE_SECONDS))
        chores.append(_Chore(partial(trim_events, log, host.registry), _TIDY_SECONDS))
    _add_routes(app, _probes(home, host, follower, scheduler, loaded))
    app.state.large_body_lock = asyncio.Lock()  # these two are for InferenceRoute
    app.state.huge_body_lock = asyncio.Lock()
    problems.install(app)
    inference_routes = [route for route in app.routes if isinstance(route, InferenceRoute)]
    app.add_middleware(Shortcut, inference_routes)
    app.add_middleware(RequestMiddleware, access)
    openapi.install(app)
    return app


def _add_routes(app: FastAPI, router: APIRouter) -> None:
    """Add the router's route objects without copying them, so that `Shortcut` finds them."""
    if app.router.dependencies:
        raise TypeError("The application's dependencies reach no route. Use a middleware.")
    app.router.routes.extend(router.routes)


def _open_jobs(home: Home, config: ServerConfig) -> tuple["JobQueue", "Scheduler"]:
    """Return the job queue and the scheduler.

    The imports here and in `_add_jobs` are local because they load `training`, which an inference
    replica does not need.
    """
    from service.jobs.places import server_root
    from service.jobs.queue import JobQueue
    from service.jobs.schedules import Scheduler

    queue = JobQueue(home, config.ray_address, is_serving=True)
    return queue, Scheduler(queue, server_root(home, config.data_root, config.allowed_urls))


def _add_jobs(
    app: FastAPI,
    config: ServerConfig,
    log: LiveLog,
    queue: "JobQueue",
    scheduler: "Scheduler",
    chores: list[_Chore],
) -> None:
    from service.api import archives, data, jobs, schedules
    from service.api.uploads import remove_abandoned

    _add_routes(app, data.routes(scheduler.root, queue.registry))
    _add_routes(app, jobs.routes(queue, scheduler.root))
    _add_routes(app, archives.routes(queue.registry, log, config.home))
    _add_routes(app, schedules.routes(scheduler, queue.registry))
    chores.append(_Chore(scheduler.queue_due, _SCHEDULE_SECONDS))
    chores.append(_Chore(queue.advance, _POLL_SECONDS))
    chores.append(_Chore(queue.tidy, _TIDY_SECONDS))
    if not scheduler.root.bucket:
        chores.append(_Chore(partial(remove_abandoned, config.data_root), _SWEEP_SECONDS))


@asynccontextmanager
async def _running(chores: list[_Chore], app: FastAPI) -> AsyncIterator[None]:
    stop = threading.Event()
    threads = [
        threading.Thread(target=_repeat, args=(chore, stop), daemon=True) for chore in chores
    ]
    for thread in threads:
        thread.start()
    yield
    stop.set()
    for thread in threads:
        await asyncio.to_thread(thread.join, 10)


def _repeat(chore: _Chore, stop: threading.Event) -> None:
    pause = 0.0
    was_available = True
    while not stop.wait(pause):
        try:
            chore.run()
            pause = chore.pause_seconds
            was_available = True
        except UnavailableError as error:
            if was_available:
                fields = {"reason": str(error)}
                logging.getLogger("shardrec").warning(
                    "A background task is waiting for an unavailable service.",
                    extra={"fields": fields},
                )
            was_available = False
            pause = min(max(chore.pause_seconds, 1), 60)
        except Exception:
            logging.getLogger("shardrec").exception(
                "A background task failed, and will be retried."
            )
            pause = max(chore.pause_seconds, 5)
    if chore.runs_at_exit:
        chore.run()


def _probes(
    home: Home,
    host: ModelHost,
    follower: Follower,
    scheduler: "Scheduler | None",
    loaded: threading.Event,
) -> APIRouter:
    router = APIRouter(tags=["operations"], responses=problems.documented())

    @router.get("/healthz")
    async def healthz() -> bodies.Health:
        """Check that the process responds. Use this as a liveness probe."""
        return bodies.Health(status="ok")

    @router.get("/readyz", response_model=bodies.Health)
    def readyz() -> bodies.Health | Response:
        """Check that the live models and their live data are loaded.

        Use this as a readiness probe. With SQLite, the job database must respond too.
        """
        if not loaded.is_set():
            return problems.problem(503, "The live models or their live data are still loading.")
        if host.refused and not host.live:
            return problems.problem(503, "No live model could be loaded. The log says why.")
        # An outage of PostgreSQL must not take every server out of service.
        if scheduler and not home.database_url:
            scheduler.job_counts()
        return bodies.Health(status="ready")

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    def prometheus() -> Response:
        text = metrics.exposition(host, scheduler, follower)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


class _DashboardFiles(StaticFiles):
    """Sends the content security policy with every file."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_PAGE_HEADERS)
        return response


def _add_dashboard(app: FastAPI) -> None:
    app.mount("/dashboard", _DashboardFiles(directory=_DASHBOARD))

    @app.get("/", include_in_schema=False)
    def dashboard() -> FileResponse:
        return FileResponse(_DASHBOARD / "index.html", headers=_PAGE_HEADERS)

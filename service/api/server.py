"""Runs the server under uvicorn."""

import os
import socket
import tempfile
from contextlib import ExitStack, closing

import uvicorn

from embeddings.gpus import usable_gpus
from recommender.errors import InputError, ShardrecError
from service.api import logs
from service.api.config import CONFIG_VARIABLE, ServerConfig, has_keys, is_loopback
from service.api.processes import allow_many_files
from service.jobs.store import DATABASE, JobStore
from service.live.opening import open_log
from service.live.settings import database_url, max_overlay_events, require_url_if_marked

_DRAIN_SECONDS = 30


def serve(config: ServerConfig, host: str, port: int, workers: int) -> None:
    """On SIGTERM or Ctrl-C it takes no new connections, and answers the requests that it has."""
    if not (has_keys() or is_loopback(host)):
        message = f"{host} is open to other machines, so set SHARDREC_ADMIN_KEY first."
        raise InputError(message, "--host")
    _require_free_port(host, port)
    if config.device == "cuda":
        _require_gpu()
    if config.ray_address and not config.ray_address.startswith(("http://", "https://")):
        raise InputError(
            "must be the cluster's Jobs API, such as http://ray-head:8265.", "--ray-address"
        )
    if config.role == "all":
        config.data_root.mkdir(parents=True, exist_ok=True)
        config.home.mkdir(parents=True, exist_ok=True)
        # Opened before the workers start, so that an unusable database is one plain message.
        JobStore(config.home / DATABASE)
    _check_live_settings(config)
    allow_many_files()
    os.environ[CONFIG_VARIABLE] = config.model_dump_json()
    with ExitStack() as stack:
        if workers > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardrec-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        uvicorn.run(
            "service.api.app:from_environment",
            factory=True,
            app_dir=None,
            host=host,
            port=port,
            workers=workers,
            log_config=logs.CONFIG,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            http="service.api.connections:GuardedProtocol",
            ws="none",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_worker_healthcheck=60,
        )


def _check_live_settings(config: ServerConfig) -> None:
    """A database that is away is no reason not to start, unless live data must move into it."""
    from service.live.moving import move_from_sqlite

    max_overlay_events()
    is_writable = config.role == "all"
    with closing(open_log(config.home, is_writable).database) as database:
        if is_writable and database_url():
            move_from_sqlite(config.home, database)
        elif is_writable:
            require_url_if_marked(config.home)


def _require_free_port(host: str, port: int) -> None:
    try:
        family, *_ = socket.getaddrinfo(host, port)[0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise ShardrecError(f"Cannot listen on {host}:{port}: {reason}.") from None


def _require_gpu() -> None:
    gpus = usable_gpus()
    if not gpus.count:
        raise InputError(f"no GPU can be used: {gpus.problem or 'none was found'}.", "--device")

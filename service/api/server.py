"""Runs the server under uvicorn."""

import os
import socket
import tempfile
from contextlib import ExitStack

import uvicorn

from embeddings.gpus import usable_gpus
from recommender.errors import InputError, ShardrecError
from service.api import logs
from service.api.config import VARIABLE, ServerConfig, is_loopback, keys
from service.api.processes import allow_many_files
from service.jobs.store import DATABASE, JobStore

_DRAIN_SECONDS = 30


def serve(config: ServerConfig, host: str, port: int, workers: int) -> None:
    """On SIGTERM or Ctrl-C it takes no new connections, and answers the requests that it has."""
    if not (any(keys()) or is_loopback(host)):
        message = f"{host} is open to other machines, so set SHARDREC_ADMIN_KEY first."
        raise InputError(message, "--host")
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise ShardrecError(f"Cannot listen on {host}:{port}: {reason}.") from None
    if config.device == "cuda" and not (gpus := usable_gpus()).count:
        raise InputError(f"no GPU can be used: {gpus.problem or 'none was found'}.", "--device")
    if config.ray_address and not config.ray_address.startswith(("http://", "https://")):
        raise InputError(
            "must be the cluster's Jobs API, such as http://ray-head:8265.", "--ray-address"
        )
    if config.role == "all":
        config.data_root.mkdir(parents=True, exist_ok=True)
        config.home.mkdir(parents=True, exist_ok=True)
        JobStore(
            config.home / DATABASE
        )  # here, a database that cannot be used is one plain message
    allow_many_files()
    os.environ[VARIABLE] = config.model_dump_json()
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

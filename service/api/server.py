"""Runs the server under uvicorn."""

import os
import socket
import tempfile
from contextlib import ExitStack, closing, suppress

import uvicorn

from embeddings.gpus import usable_gpus
from recommender.errors import InputError, ShardrecError, UnavailableError
from recommender.storage import s3
from recommender.storage.cache import Hold
from service.api import logs
from service.api.config import CONFIG_VARIABLE, ServerConfig, has_keys, is_loopback
from service.api.processes import allow_many_files
from service.database.connections import Database
from service.database.moving import move_from_sqlite
from service.database.opening import open_jobs, require_folder_home
from service.database.tables import JOBS
from service.home import STORAGE_VARIABLE, Home
from service.live.opening import open_log
from service.live.settings import max_overlay_events

_DRAIN_SECONDS = 30
# A load balancer must be the one to close an idle connection, or it may send a request into one
# that is closing. Most keep it for 60 seconds, and Google's for 600.
KEEP_ALIVE_SECONDS = 620


def serve(config: ServerConfig, host: str, port: int, workers: int) -> None:
    """Run the server. On SIGTERM or Ctrl-C, stop accepting connections and finish open requests."""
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
    _check_home(config)
    _hold = Hold(config.home) if config.role == "all" else None  # see `Home.require_no_server`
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
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_worker_healthcheck=60,
        )


def _check_home(config: ServerConfig) -> None:
    """Open the home before the workers start, so that a wrong setting gives one clear error.

    The server still starts if PostgreSQL or the object store is unavailable, unless SQLite data
    must first be moved to PostgreSQL.
    """
    max_overlay_events()
    home = Home.at(config.home)
    with suppress(UnavailableError), closing(open_log(home, writable=False).database) as database:
        database.is_current()
        if home.bucket:
            s3.require_bucket(home.bucket, STORAGE_VARIABLE)
        elif home.database_url:
            with closing(Database(home, JOBS, "ro")) as jobs:
                require_folder_home(jobs)
    if config.role == "inference":
        return
    home.path.mkdir(parents=True, exist_ok=True)
    if not home.bucket:
        config.data_root.mkdir(parents=True, exist_ok=True)
    try:
        open_jobs(home).close()
    except UnavailableError:
        if not home.database_url or any(home.path.glob("*.sqlite")):
            raise
    if home.database_url and not home.bucket:
        with closing(open_log(home, writable=True).database) as database:
            move_from_sqlite(home, database)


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

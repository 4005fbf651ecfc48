"""The Ray that a job on one machine starts for itself. It keeps to loopback."""

import logging
import os
import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from recommender.errors import ShardrecError
from training.failures import main_line
from training.machine import Machine

RAY_SCRATCH = "ray-scratch"  # in a job's folder: a link to the embedded Ray's own folder
_RAY_LOST = "ray-lost"  # there too: names a process of that Ray which ended under the job
_STARTS = 3
_LISTEN_PORT = "dashboard_agent_listen_port"
_AGENT_PORTS = (_LISTEN_PORT, "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")
# Ray's own limits, of 20 to 60 seconds, are too short for a busy machine.
_PATIENCE = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_py_gcs_connect_timeout_s": "120",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}


def offline_environment(home: Path) -> dict[str, str]:
    """Ray's head asks three cloud metadata addresses at start, unless HOME has this file."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}


def embedded_environment(home: Path) -> dict[str, str]:
    """Ray reads some of these as it is imported."""
    return offline_environment(home) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # a lost head never comes back here
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class EmbeddedRay:
    """Runs inside a `with` block. Enter it before Ray is imported."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_stopping = False

    def __enter__(self) -> None:
        # Ray's sockets need a short path, which a job's folder may not have.
        short = len(tempfile.gettempdir()) < 20
        scratch = Path(tempfile.mkdtemp(prefix="shardrec-", dir=None if short else "/tmp"))
        remove_ray_scratch(self._folder)
        (self._folder / RAY_SCRATCH).symlink_to(scratch)
        os.environ.setdefault("SHARDREC_REAL_HOME", os.path.expanduser("~"))
        os.environ.update(_PATIENCE | dict(os.environ) | embedded_environment(scratch / "home"))
        try:
            self._start(scratch)
        except BaseException:
            self.__exit__()
            raise
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if (name := child.name()) in ("gcs_server", "raylet"):
                    threading.Thread(
                        target=self._watch, args=(child.pid, name), daemon=True
                    ).start()

    def __exit__(self, *_: object) -> None:
        import ray

        self._is_stopping = True
        try:
            ray.shutdown()
        finally:
            remove_ray_scratch(self._folder)

    def _start(self, scratch: Path) -> None:
        """Some of Ray's time limits cannot be raised, so a start that fails is made again."""
        import ray

        machine = Machine.here()
        others = set(psutil.Process().children(recursive=True))
        for attempt in range(1, _STARTS + 1):
            try:
                with _agent_ports_chosen():
                    ray.init(
                        address="local",
                        num_cpus=machine.cpus,
                        num_gpus=machine.gpus,
                        include_dashboard=False,
                        object_store_memory=256 << 20,
                        logging_level=logging.WARNING,
                        _temp_dir=str(scratch),
                    )
                return
            except Exception as error:  # a time-out is a plain Exception
                print(f"Ray did not start ({attempt} of {_STARTS}): {main_line(str(error))}")
                ray.shutdown()
                # Ray does not know the processes of a node that never came up.
                for process in set(psutil.Process().children(recursive=True)) - others:
                    with suppress(psutil.Error):
                        process.kill()
        raise ShardrecError(
            f"Ray did not start in {_STARTS} tries, perhaps because the machine is too busy. "
            "The job's log has its reasons, and the job can be resumed."
        )

    def _watch(self, pid: int, name: str) -> None:
        """Ray ends this process soon after, from C++. The note is all that tells why."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if not self._is_stopping:
            (self._folder / _RAY_LOST).write_text(name)


@contextmanager
def _agent_ports_chosen() -> Iterator[None]:
    """The raylet gives its agents a fixed 15 seconds to pick their ports, and then aborts.

    It does not wait for ports that it is told beforehand. `ray.init` has no arguments for them,
    so they are put into the parameters that it makes, and one into the raylet's command, from
    which Ray leaves it out.
    """
    from ray._private import parameter, services

    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _AGENT_PORTS
        ]
        ports = dict(zip(_AGENT_PORTS, (own.getsockname()[1] for own in sockets), strict=True))
    make_parameters, start_process = parameter.RayParams, services.start_ray_process

    def start_with_port(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            command = [*command, f"--{_LISTEN_PORT}={ports[_LISTEN_PORT]}"]
        return start_process(command, process_type, **options)

    parameter.RayParams = lambda **given: make_parameters(**given | ports)
    services.start_ray_process = start_with_port
    try:
        yield
    finally:
        parameter.RayParams, services.start_ray_process = make_parameters, start_process


def why_ray_was_lost(folder: Path) -> str | None:
    """A sentence, if a process of the job's embedded Ray has ended under it."""
    try:
        name = (folder / _RAY_LOST).read_text()
    except FileNotFoundError:
        return None
    return f"Ray's {name} process was killed, or crashed. The job can be resumed."


def forget_lost_ray(folder: Path) -> None:
    (folder / _RAY_LOST).unlink(missing_ok=True)


def remove_ray_scratch(folder: Path) -> None:
    link = folder / RAY_SCRATCH
    if link.is_symlink():
        if link.readlink().name.startswith("shardrec-"):
            shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()

"""Lifts Ray's start-up time limits, which a node on a busy machine would exceed."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LISTEN_PORT = "dashboard_agent_listen_port"
_AGENT_PORTS = (_LISTEN_PORT, "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")
# Ray's autoscaler and dashboard ask for these by number, to serve their metrics.
_FIXED_PORTS = (44217, 44227)
_START_LOGS = ("logs/*agent.*", "logs/raylet.err", "logs/gcs_server.err")
_LOG_LINES = 30
_TIME_LIMITS = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_py_gcs_connect_timeout_s": "120",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}


@contextmanager
def patient_start() -> Iterator[None]:
    """Patch Ray so that a node started in this block does not time out.

    This imports Ray, so set Ray's environment variables first.

    The raylet gives its agents a fixed 15 seconds to pick their ports, and then aborts. It does not
    wait for ports that it is given in advance. `ray.init` has no arguments for them, so they are
    injected into Ray's `RayParams`. One is also added to the raylet's command line, where Ray omits
    it.
    """
    for variable, limit in _TIME_LIMITS.items():
        os.environ.setdefault(variable, limit)
    from ray._private import parameter, services

    ports = dict(zip(_AGENT_PORTS, reserve_ports(len(_AGENT_PORTS)), strict=True))
    make_parameters = parameter.RayParams
    start_process = services.start_ray_process

    def parameters_with_ports(**given: Any) -> Any:
        ports.update({name: given[name] for name in ports if given.get(name)})
        return make_parameters(**(given | ports))

    def start_with_port(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            command = [*command, f"--{_LISTEN_PORT}={ports[_LISTEN_PORT]}"]
        return start_process(command, process_type, **options)

    parameter.RayParams = parameters_with_ports
    services.start_ray_process = start_with_port
    try:
        yield
    finally:
        parameter.RayParams = make_parameters
        services.start_ray_process = start_process


def agent_logs(scratch: Path) -> str:
    """Return the last lines of the logs that say why a node did not start.

    Ray's own error only names these files, and they are deleted with its temporary folder or its
    container.
    """
    sessions = sorted(scratch.glob("session_2*"))  # named by the time of their start
    paths = [path for name in _START_LOGS for each in sessions[-1:] for path in each.glob(name)]
    tails = {
        path.name: path.read_text(errors="replace").splitlines()[-_LOG_LINES:] for path in paths
    }
    return "".join(f"{name}: {line}\n" for name, lines in tails.items() for line in lines)


def reserve_ports(count: int) -> list[int]:
    """Return ports that the kernel will not assign to anyone else while this process lives.

    An agent binds its port seconds after the node has started, and takes the raylet down if the
    port is taken. So each port stays bound, without listening. Linux then skips it when it picks a
    free port, but lets a server with SO_REUSEADDR, as the agents have, bind it by number.
    """
    ports: list[int] = []
    while len(ports) < count:
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        holder.detach()
        if port not in _FIXED_PORTS:
            ports.append(port)
    return ports

"""The real command and the real server."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from training.executors.on_ray.start import reserve_ports

REPOSITORY = Path(__file__).parents[2]
SHARDREC = str(Path(sys.executable).with_name("shardrec"))
# As a sitecustomize.py, it delays Ray's agents. The raylet would give them 15 seconds.
SLOW_AGENTS = """
import sys, time
if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv):
    time.sleep(18)
"""


def need(tool):
    if path := shutil.which(tool):
        return path
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{tool} is not installed")


def wait_for(condition, seconds=180):
    """Its first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.1)
    pytest.fail(
        f"waited in vain at {condition.__code__.co_filename}:{condition.__code__.co_firstlineno}"
    )


def environment(home, **more):
    return os.environ | {"SHARDREC_HOME": str(home.path)} | more


def command(home, *arguments, status=0, **more):
    done = subprocess.run(
        [SHARDREC, *map(str, arguments)],
        env=environment(home, **more),
        cwd=home.data,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def processes_of(home):
    """Those that were started for this home, Ray's among them."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.environ().get("SHARDREC_HOME") == str(home.path)
            if (
                ours or Path(process.cwd()).is_relative_to(home.path)
            ) and process.pid != os.getpid():
                processes.append(process)
    return processes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    log: Path

    def call(self, method, route, body=None, status=200, **options):
        reply = self.http.request(method, f"/v1/{route}", json=body, **options)
        assert reply.status_code == status, reply.text
        if status >= 400:
            assert reply.headers["content-type"] == "application/problem+json"
        return reply.json() if reply.content else None

    def ask(self, model, verb, status=200, **body):
        return self.call("POST", f"models/{model}/{verb}", body, status)

    def job_when(self, id, *states):
        return wait_for(lambda: (job := self.call("GET", f"jobs/{id}"))["state"] in states and job)


@contextmanager
def serving(home, *flags, program=SHARDREC, ready="/readyz", **more):
    (port,) = reserve_ports(1)  # a server takes seconds to bind it, while other tests draw ports
    home.path.mkdir(exist_ok=True)
    log, url = home.path.parent / f"server-{port}.log", f"http://127.0.0.1:{port}"
    with log.open("w") as file:
        arguments = [program, "serve", f"--port={port}", *flags]
        process = subprocess.Popen(
            arguments, env=environment(home, **more), cwd=home.data, stderr=file
        )
    key = more.get("SHARDREC_ADMIN_KEY")
    try:
        headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
            wait_for(lambda: process.poll() is not None or http.get(ready).is_success)
            assert process.poll() is None, log.read_text()
            yield Server(process, url, http, log)
    finally:
        process.terminate()
        process.wait()

"""Starts a job's process, locally or through Ray's Jobs API, and checks whether it is alive."""

import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

import httpx
import psutil

from recommender.errors import ShardrecError
from service.allocator import JOB_TUNABLES
from service.home import DATABASE_VARIABLE, Home
from service.jobs.formats import JobRequest
from training.failures import main_line
from training.job_folder import JobFolder
from training.machine import default_workers

# -P keeps the current folder off the path: a user's own `training/` must not shadow ours.
RUNNER = ["-P", "-m", "service.jobs.runner"]
_SUPERVISOR = ["-P", "-m", "service.jobs.supervisor"]
# A Ray head answers 500 while its agent is starting, so a submission is tried this many times.
_SUBMISSIONS = 5
_RESUBMIT_SECONDS = 2.0
_NICENESS = 10  # a job then gets about 10% of a core when it competes with requests
_WITHHELD = (
    "SHARDREC_ADMIN_KEY",
    "SHARDREC_API_KEY",
    "SHARDREC_EVENTS_KEY",
    "RAY_ADDRESS",
    "PROMETHEUS_MULTIPROC_DIR",
)


class ProcessState(Enum):
    """The state of the process of a job that the queue lists as running."""

    NOT_STARTED = auto()  # the launch was cut short, and nothing of the job has run
    ALIVE = auto()
    GONE = auto()


class Launcher(Protocol):
    """Starts and watches jobs' processes. `attempt` starts at 1 and grows with each resume."""

    def has_room(self, running: list[JobRequest], request: JobRequest) -> bool: ...

    def launch(self, folder: JobFolder, attempt: int) -> None:
        """Start the job's process. Raise ShardrecError if retrying the launch would not help."""

    def process_state(self, folder: JobFolder, attempt: int) -> ProcessState: ...

    def why_lost(self, folder: JobFolder) -> str:
        """Return the error message for a job whose process ended without an outcome."""


def _arguments(home: Home, folder: JobFolder, attempt: int) -> list[str]:
    """Return the Python interpreter's arguments for the process that a launcher starts."""
    return [*_SUPERVISOR, folder.id, str(attempt)] if home.bucket else [*RUNNER, str(folder.path)]


class LocalLauncher:
    """Runs one job at a time, as a process of this machine."""

    def __init__(self, home: Home, is_serving: bool = False) -> None:
        self._home = home
        self._is_serving = is_serving

    def why_lost(self, folder: JobFolder) -> str:
        killed = "The job's process was killed, perhaps for lack of memory. It can be resumed."
        return folder.why_ray_was_lost() or killed

    def has_room(self, running: list[JobRequest], request: JobRequest) -> bool:
        return not running  # a job's workers share out all of the machine's cores

    def launch(self, folder: JobFolder, attempt: int) -> None:
        lock = folder.take_lock()
        if lock is None:
            return
        with lock, folder.log_file.open("a") as log:
            # The child inherits the lock, so there is no moment at which it looks dead.
            try:
                process = subprocess.Popen(
                    [sys.executable, *_arguments(self._home, folder, attempt), str(lock.fileno())],
                    cwd=folder.path,
                    env=self._environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                message = f"The job's process could not start: {error.strerror}. It can be resumed."
                raise ShardrecError(message) from error
        if self._is_serving:
            _lower_priority(process.pid)
        folder.mark_started()
        threading.Thread(target=process.wait, daemon=True).start()

    def process_state(self, folder: JobFolder, attempt: int) -> ProcessState:
        if folder.is_locked():
            return ProcessState.ALIVE
        if not folder.has_started():
            return ProcessState.NOT_STARTED
        _end_orphans(folder)
        return ProcessState.GONE

    def _environment(self) -> dict[str, str]:
        """Return the job's environment. It has the database URL only if the home is in a bucket."""
        withheld = _WITHHELD if self._home.bucket else (*_WITHHELD, DATABASE_VARIABLE)
        given = {name: value for name, value in os.environ.items() if name not in withheld}
        return JOB_TUNABLES | given | {"SHARDREC_HOME": str(self._home.path)}


def _lower_priority(pid: int) -> None:
    """Lower the CPU priority of a job's process and of its session.

    With autogrouping, Linux divides CPU time between sessions before it considers processes.
    """
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, pid) + _NICENESS)
        Path(f"/proc/{pid}/autogroup").write_text(str(_NICENESS))


def _end_orphans(folder: JobFolder) -> None:
    """Kill the Ray processes that a job left. They outlive a killed head by a minute or more."""
    session = folder.started_pid()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            # Check the working directory too, because a later session may reuse the id.
            if os.getsid(process.pid) == session and folder.path.samefile(process.cwd()):
                process.kill()


class RayJobsLauncher:
    """Runs jobs on a cluster through Ray's Jobs API.

    It uses plain HTTP, because Ray's own client has no timeouts and imports all of Ray.
    """

    def __init__(self, home: Home, address: str) -> None:
        self._home = home
        token = os.environ.get("RAY_AUTH_TOKEN", "")
        token_path = os.environ.get("RAY_AUTH_TOKEN_PATH")
        if not token and token_path:
            token = Path(token_path).read_text().strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._was_reached = True
        self._refused: dict[str, tuple[int, float]] = {}
        """For each submission id, the number of refusals and the monotonic time of the last one."""
        self._http = httpx.Client(base_url=address, headers=headers, timeout=10, trust_env=False)

    def why_lost(self, folder: JobFolder) -> str:
        return "The Ray head was lost, or the job's process died: see its log. It can be resumed."

    def resources(self) -> Counter[str] | None:
        """Return the cluster's CPU and GPU counts, or None if it is unreachable or not ready."""
        try:
            reply = self._http.get("/api/v0/nodes", params={"limit": 10_000})
            if reply.status_code in (401, 403, 404):
                raise ShardrecError(
                    f"The Ray cluster answered {reply.status_code}. Check the server's "
                    "--ray-address and RAY_AUTH_TOKEN, then resume the job."
                )
            nodes = reply.raise_for_status().json()["data"]["result"]["result"]
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            if self._was_reached:
                logging.getLogger("shardrec").warning(
                    "Jobs wait, because the Ray cluster cannot be reached.",
                    extra={"fields": {"reason": str(error)}},
                )
            self._was_reached = False
            return None
        self._was_reached = True
        totals = [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]
        return Counter(
            {name: int(sum(node.get(name, 0) for node in totals)) for name in ("CPU", "GPU")}
        )

    def has_room(self, running: list[JobRequest], request: JobRequest) -> bool:
        resources = self.resources()
        if resources is None:
            return False
        # Start even an oversized job if nothing else runs. It requests more nodes, or fails with
        # the reason.
        if not running:
            return True
        resource, count = _demand(request, resources)
        demands = [_demand(other, resources) for other in running]
        return count + sum(n for name, n in demands if name == resource) <= resources[resource]

    def launch(self, folder: JobFolder, attempt: int) -> None:
        """Submit the job. Repeating this is safe, because Ray refuses a duplicate submission id."""
        id = _submission(folder, attempt)
        refusals, last_sent = self._refused.get(id, (0, -_RESUBMIT_SECONDS))
        if time.monotonic() - last_sent < _RESUBMIT_SECONDS:
            return
        command = shlex.join(["exec", "python", *_arguments(self._home, folder, attempt)])
        try:
            reply = self._http.post("/api/jobs/", json={"entrypoint": command, "submission_id": id})
            # If an earlier reply was lost, Ray refuses this duplicate although the job is running.
            is_accepted = reply.is_success or self._http.get(f"/api/jobs/{id}").is_success
        except httpx.HTTPError:
            return  # the dispatcher will see NOT_STARTED and try again
        self._refused.pop(id, None)
        if is_accepted:
            return
        may_pass = reply.is_server_error or reply.status_code in (408, 429)
        if may_pass and refusals + 1 < _SUBMISSIONS:
            self._refused[id] = (refusals + 1, time.monotonic())
            return
        raise ShardrecError(
            f"The Ray cluster rejected the job, which can be resumed. "
            f"It answered {reply.status_code}: {main_line(reply.text)}"
        )

    def process_state(self, folder: JobFolder, attempt: int) -> ProcessState:
        if folder.is_locked():
            return ProcessState.ALIVE
        if folder.has_started():
            # The process may have taken the lock between the two checks above.
            return ProcessState.ALIVE if folder.is_locked() else ProcessState.GONE
        try:
            reply = self._http.get(f"/api/jobs/{_submission(folder, attempt)}")
            job = reply.raise_for_status().json()
        except (httpx.HTTPError, ValueError):
            return ProcessState.NOT_STARTED
        if job["status"] in ("PENDING", "RUNNING"):
            return ProcessState.ALIVE
        # The job ended before our code ran, for example because the head lacks shardrec.
        folder.add_to_log(f"Ray says: {job.get('message')}")
        return ProcessState.GONE


def _demand(request: JobRequest, resources: Counter[str]) -> tuple[str, int]:
    """Return the resource ("CPU" or "GPU") that a job's workers use, and the amount."""
    if request.kind != "train":
        return "CPU", 1
    train = request.spec.get("train") or {}
    device = train.get("device", "auto")
    cuda = device == "cuda" or (device == "auto" and resources["GPU"] > 0)
    resource = "GPU" if cuda else "CPU"
    workers = request.workers or train.get("workers")
    return resource, int(workers or default_workers(resources[resource], cuda, in_cluster=True))


def _submission(folder: JobFolder, attempt: int) -> str:
    return f"shardrec-{folder.id}-{attempt}"

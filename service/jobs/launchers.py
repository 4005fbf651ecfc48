"""Starts a job's process, on this machine or through Ray's Jobs API, and tells whether it lives."""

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
# A head answers 500 while its agent starts, so such a submission is sent a few times more.
_SUBMISSIONS = 5
_RESUBMIT_SECONDS = 2.0
_NICENESS = 10  # a job then gets a tenth of a core that requests want
_WITHHELD = (
    "SHARDREC_ADMIN_KEY",
    "SHARDREC_API_KEY",
    "SHARDREC_EVENTS_KEY",
    "RAY_ADDRESS",
    "PROMETHEUS_MULTIPROC_DIR",
)


class ProcessState(Enum):
    """Of the process of a job that the queue holds to be running."""

    NOT_STARTED = auto()  # the launch was cut short, and nothing of the job has run
    ALIVE = auto()
    GONE = auto()


class Launcher(Protocol):
    """Where jobs run. `attempt` counts a job's resumes."""

    def has_room(self, running: list[JobRequest], request: JobRequest) -> bool: ...

    def launch(self, folder: JobFolder, attempt: int) -> None:
        """Raises ShardrecError when the job cannot be started, now or later."""

    def process_state(self, folder: JobFolder, attempt: int) -> ProcessState: ...

    def why_lost(self, folder: JobFolder) -> str:
        """For a job whose process has gone without an outcome."""


def _arguments(home: Home, folder: JobFolder, attempt: int) -> list[str]:
    """Return Python's, for the process that a launcher starts."""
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
        """A job needs the database only to publish to a bucket."""
        withheld = _WITHHELD if self._home.bucket else (*_WITHHELD, DATABASE_VARIABLE)
        given = {name: value for name, value in os.environ.items() if name not in withheld}
        return JOB_TUNABLES | given | {"SHARDREC_HOME": str(self._home.path)}


def _lower_priority(pid: int) -> None:
    """Linux may share the cores between sessions first, so the job's session is lowered too."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, pid) + _NICENESS)
        Path(f"/proc/{pid}/autogroup").write_text(str(_NICENESS))


def _end_orphans(folder: JobFolder) -> None:
    """Parts of a Ray whose head was killed outlive the job by a minute or more."""
    session = folder.started_pid()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            # The folder tells them from a later session that was given the same number.
            if os.getsid(process.pid) == session and folder.path.samefile(process.cwd()):
                process.kill()


class RayJobsLauncher:
    """Speaks to the Jobs API directly: Ray's own client has no timeouts, and imports all of Ray."""

    def __init__(self, home: Home, address: str) -> None:
        self._home = home
        token = os.environ.get("RAY_AUTH_TOKEN", "")
        token_path = os.environ.get("RAY_AUTH_TOKEN_PATH")
        if not token and token_path:
            token = Path(token_path).read_text().strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._was_reached = True
        self._refused: dict[str, tuple[int, float]] = {}
        """By submission: how often the cluster has refused it, and when last."""
        self._http = httpx.Client(base_url=address, headers=headers, timeout=10, trust_env=False)

    def why_lost(self, folder: JobFolder) -> str:
        return "The Ray head was lost, or the job's process died: see its log. It can be resumed."

    def resources(self) -> Counter[str] | None:
        """The cluster's CPUs and GPUs. None while it cannot be reached, or has not counted them."""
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
        # A job that does not fit is started once it is alone. It asks for nodes, or says why not.
        if not running:
            return True
        resource, count = _demand(request, resources)
        demands = [_demand(other, resources) for other in running]
        return count + sum(n for name, n in demands if name == resource) <= resources[resource]

    def launch(self, folder: JobFolder, attempt: int) -> None:
        """Ray refuses a second job with one submission id, so this may be repeated."""
        id = _submission(folder, attempt)
        refusals, last_sent = self._refused.get(id, (0, -_RESUBMIT_SECONDS))
        if time.monotonic() - last_sent < _RESUBMIT_SECONDS:
            return
        command = shlex.join(["exec", "python", *_arguments(self._home, folder, attempt)])
        try:
            reply = self._http.post("/api/jobs/", json={"entrypoint": command, "submission_id": id})
            # A submission whose reply was lost is refused the second time, and runs all the same.
            is_accepted = reply.is_success or self._http.get(f"/api/jobs/{id}").is_success
        except httpx.HTTPError:
            return  # it is seen not to have started, and tried again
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
            # It may have taken the lock between the two looks.
            return ProcessState.ALIVE if folder.is_locked() else ProcessState.GONE
        try:
            reply = self._http.get(f"/api/jobs/{_submission(folder, attempt)}")
            job = reply.raise_for_status().json()
        except (httpx.HTTPError, ValueError):
            return ProcessState.NOT_STARTED
        if job["status"] in ("PENDING", "RUNNING"):
            return ProcessState.ALIVE
        # As when the head's Python lacks shardrec.
        folder.add_to_log(f"Ray says: {job.get('message')}")
        return ProcessState.GONE


def _demand(request: JobRequest, resources: Counter[str]) -> tuple[str, int]:
    """The resource that a job's workers hold, and how much of it."""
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

"""Starts a job's process, on this machine or through Ray's Jobs API, and tells whether it lives."""

import logging
import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

import httpx
import psutil

from recommender.errors import ShardrecError
from service.jobs.order import LOG, STARTED, is_locked, take_lock

# -P keeps the current folder off the path: a user's own `training/` must not shadow ours.
_RUNNER = ["-P", "-m", "service.jobs.runner"]


class Life(Enum):
    UNBORN = auto()  # the launch was cut short, and nothing of the job has run
    ALIVE = auto()
    GONE = auto()


class Launcher(Protocol):
    lost: str

    def has_room(self, running: list[int], workers: int) -> bool:
        """Given the worker counts of the running jobs."""

    def launch(self, folder: Path, attempt: int) -> None: ...

    def life(self, folder: Path, attempt: int) -> Life: ...


class Embedded:
    lost = "The job's process was killed, perhaps for lack of memory. It can be resumed."

    def has_room(self, running: list[int], workers: int) -> bool:
        return not running  # a job's workers share out all of the machine's cores

    def launch(self, folder: Path, attempt: int) -> None:
        if not (lock := take_lock(folder)):
            return
        with lock, (folder / LOG).open("a") as log:
            # The child inherits the lock, so there is no moment at which it looks dead.
            process = subprocess.Popen(
                [sys.executable, *_RUNNER, str(folder), str(lock.fileno())],
                cwd=folder,
                env={k: v for k, v in os.environ.items() if not _is_withheld(k)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        (folder / STARTED).touch()
        threading.Thread(target=process.wait, daemon=True).start()

    def life(self, folder: Path, attempt: int) -> Life:
        if is_locked(folder):
            return Life.ALIVE
        if not (folder / STARTED).exists():
            return Life.UNBORN
        _end_orphans(folder)
        return Life.GONE


def _end_orphans(folder: Path) -> None:
    """Parts of a Ray whose head was killed outlive the job by a minute or more."""
    session = (folder / STARTED).read_text()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            # The folder tells them from a later session that was given the same number.
            if str(os.getsid(process.pid)) == session and folder.samefile(process.cwd()):
                process.kill()


def _is_withheld(name: str) -> bool:
    return name in (
        "SHARDREC_ADMIN_KEY",
        "SHARDREC_API_KEY",
        "RAY_ADDRESS",
        "PROMETHEUS_MULTIPROC_DIR",
    )


class RayJobs:
    """Speaks to the Jobs API directly: Ray's own client has no timeouts, and imports all of Ray."""

    lost = "The Ray head was lost, or the job's process died: see its log. It can be resumed."

    def __init__(self, address: str) -> None:
        token = os.environ.get("RAY_AUTH_TOKEN", "")
        if not token and (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
            token = Path(path).read_text().strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._was_reached = True
        self._http = httpx.Client(base_url=address, headers=headers, timeout=10, trust_env=False)

    def cpus(self) -> int | None:
        """None while the cluster cannot be reached, or has not yet counted them."""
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
        return int(sum(n["resources_total"].get("CPU", 0) for n in nodes if n["state"] == "ALIVE"))

    def has_room(self, running: list[int], workers: int) -> bool:
        # A job that can never fit is started too, once it is alone, so that it fails and says so.
        cpus = self.cpus()
        return cpus is not None and (not running or sum(running) + workers <= cpus)

    def launch(self, folder: Path, attempt: int) -> None:
        """Ray refuses a second job with one submission id, so this may be repeated."""
        command = shlex.join(["exec", "python", *_RUNNER, str(folder)])
        body = {"entrypoint": command, "submission_id": _submission(folder, attempt)}
        try:
            self._http.post("/api/jobs/", json=body)
        except httpx.HTTPError:
            return  # it is found unborn, and tried again

    def life(self, folder: Path, attempt: int) -> Life:
        if is_locked(folder):
            return Life.ALIVE
        if (folder / STARTED).exists():
            # It may have taken the lock between the two looks.
            return Life.ALIVE if is_locked(folder) else Life.GONE
        try:
            reply = self._http.get(f"/api/jobs/{_submission(folder, attempt)}")
            job = reply.raise_for_status().json()
        except (httpx.HTTPError, ValueError):
            return Life.UNBORN
        if job["status"] in ("PENDING", "RUNNING"):
            return Life.ALIVE
        with (folder / LOG).open("a") as log:  # as when the head's Python lacks shardrec
            print(f"Ray says: {job.get('message')}", file=log)
        return Life.GONE


def _submission(folder: Path, attempt: int) -> str:
    return f"shardrec-{folder.name}-{attempt}"

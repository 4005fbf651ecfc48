"""Supervises a job when the home is in a bucket.

Usage: `python -m service.jobs.supervisor ID ATTEMPT [LOCK]`

No server can see the job's process or folder. The supervisor runs on the same machine, renews the
job's lease in the database, and relays its progress, log and outcome. It is a separate process
because a stage may hold the GIL for longer than the lease lasts.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from recommender.errors import ShardrecError, UnavailableError
from recommender.storage.cache import Hold
from service.home import STORAGE_VARIABLE, Home
from service.jobs.formats import JobOutcome
from service.jobs.launchers import RUNNER, LocalLauncher
from service.jobs.places import job_folder
from service.jobs.store import LEASE_SECONDS, JobStore
from training.job_folder import LOG

_BEAT_SECONDS = 2.0
_RELAY_SECONDS = 1.0
_SAFE_SECONDS = LEASE_SECONDS - 5  # stop this long after a heartbeat, before the lease expires
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG of prctl(2)


class Supervisor:
    """Runs one attempt at a job, and kills it before the lease lets another attempt begin."""

    def __init__(self, home: Home, id: str, attempt: int) -> None:
        self._home = home
        self._store = JobStore(home)
        self._folder = job_folder(home, id)
        self._attempt = (id, attempt)
        self._lease_ends = time.monotonic() + _SAFE_SECONDS
        self._relayed_log = b""
        self._has_ended = threading.Event()

    def run(self, lock: int | None) -> None:
        """Run the attempt. `lock` is the job lock's file descriptor, from a local launcher."""
        folder = self._folder
        if not self._claim():
            return
        threading.Thread(target=self._keep_lease, daemon=True).start()
        folder.forget_process()
        hold = Hold(folder.path)
        try:
            outcome = self._outcome_of_process(lock)
        except UnavailableError as error:
            outcome = JobOutcome(state="failed", error=str(error), may_pass=True)
        finally:
            # Clean up before reporting, so that this cannot delete the next attempt's files.
            folder.drop_ray_scratch()
            for path in (folder.path, self._home.cache.blobs(folder.id)):
                shutil.rmtree(path, ignore_errors=True)
            hold.release()
        while outcome and self._has_lease():
            with suppress(UnavailableError):
                self._store.report(*self._attempt, outcome)
                return
            time.sleep(_BEAT_SECONDS)

    def _claim(self) -> bool:
        """Return whether this process claimed the attempt. Retry during a database outage."""
        while self._has_lease():
            with suppress(UnavailableError):
                began = time.monotonic()
                is_ours = self._store.claim(*self._attempt)
                self._lease_ends = began + _SAFE_SECONDS
                return is_ours
            time.sleep(_BEAT_SECONDS)
        return False

    def _outcome_of_process(self, lock: int | None) -> JobOutcome | None:
        """Run the job's process and return its outcome, or None if the lease was lost."""
        folder = self._folder
        folder.log_file.write_bytes(folder.storage.read(LOG) or b"")
        locks = [] if lock is None else [lock]
        with folder.log_file.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *RUNNER, str(folder.path), *map(str, locks)],
                cwd=folder.path,
                env=os.environ | {"SHARDREC_HOME": str(self._home.path)},
                stdout=log,
                stderr=log,
                pass_fds=locks,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
        relay = threading.Thread(target=self._keep_relaying, daemon=True)
        relay.start()
        while process.poll() is None and self._has_lease():
            time.sleep(0.1)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # this includes leftover local Ray processes
        self._has_ended.set()
        if not self._has_lease():
            return None
        relay.join()
        with suppress(FileNotFoundError, ValueError):
            return JobOutcome.model_validate_json(folder.outcome_file.read_bytes())
        return JobOutcome(state="failed", error=LocalLauncher(self._home).why_lost(folder))

    def _has_lease(self) -> bool:
        return time.monotonic() < self._lease_ends

    def _keep_lease(self) -> None:
        while self._has_lease():
            began = time.monotonic()
            with suppress(UnavailableError):
                is_ours = self._store.beat(*self._attempt)
                self._lease_ends = began + _SAFE_SECONDS if is_ours else 0
            time.sleep(_BEAT_SECONDS)

    def _keep_relaying(self) -> None:
        """Keep copying the progress to the database and the log to the object store.

        One last copy is made after the job has ended.
        """
        is_last = False
        while not is_last:
            is_last = self._has_ended.wait(_RELAY_SECONDS)
            with suppress(UnavailableError):
                self._store.set_progress(self._folder.id, self._folder.progress())
                log = self._folder.log_tail()
                if log != self._relayed_log:
                    self._folder.storage.write(LOG, log)
                    self._relayed_log = log


_prctl = ctypes.CDLL(None).prctl


def _end_with_parent() -> None:
    """Have Linux kill the job if its supervisor dies, so it cannot overlap the next attempt."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


if __name__ == "__main__":
    _, job, number, *inherited = sys.argv
    try:
        here = Home.at()
        if not here.bucket:
            raise ShardrecError(f"Set the server's {STORAGE_VARIABLE} on the Ray head too.")
        Supervisor(here, job, int(number)).run(int(inherited[0]) if inherited else None)
    except ShardrecError as failure:
        sys.exit(str(failure))

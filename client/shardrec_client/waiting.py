"""The rules that end the wait for a job. Both clients poll by them."""

import math
import time

from shardrec_client.errors import JobFailedError, ProblemError, ShardrecError
from shardrec_client.replies import Job

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 60.0


class JobWait:
    """The state of one wait for a job: its deadline, and when the server last answered."""

    def __init__(self, job: Job | str, timeout: float | None) -> None:
        self.id = job if isinstance(job, str) else job["id"]
        self._last_heard = time.monotonic()
        self._deadline = math.inf if timeout is None else self._last_heard + timeout

    def has_succeeded(self, job: Job) -> bool:
        """Return whether the job has succeeded. Raise if it failed, was cancelled or time is up."""
        self._last_heard = time.monotonic()
        if job["state"] == "succeeded":
            return True
        if job["state"] == "failed":
            raise JobFailedError(f"Job {self.id} failed: {job['error']}", job)
        if job["state"] == "cancelled":
            raise JobFailedError(f"Job {self.id} was cancelled.", job)
        if self._last_heard >= self._deadline:
            raise TimeoutError(f"Job {self.id} is still {job['state']}, and goes on.")
        return False

    def outlasts(self, error: ShardrecError) -> bool:
        """Return whether to keep waiting after `error`.

        A job survives a restart of its server, so an outage of up to `OUTAGE_SECONDS` is tolerated.
        """
        if isinstance(error, ProblemError) and error.status != 503:
            return False
        return time.monotonic() < min(self._last_heard + OUTAGE_SECONDS, self._deadline)

"""Starts queued jobs when there is room, and records how they have ended."""

import logging
import shutil
import time
from contextlib import suppress

from recommender.errors import ShardrecError, UnavailableError
from service.home import Home
from service.jobs.formats import JobOutcome
from service.jobs.launchers import Launcher, LocalLauncher, ProcessState, RayJobsLauncher
from service.jobs.live_data import LiveExchange
from service.jobs.places import job_folder
from service.jobs.retention import delete_old_versions, needed_versions
from service.jobs.store import LEASE_SECONDS, JobRow, JobStore
from service.registry.versions import Registry
from training.job_folder import JobFolder

MAX_TAKEOVERS = 3
_LOST = JobOutcome(
    state="failed",
    error="The job's machine was lost, or could not reach the database. It can be resumed.",
    may_pass=True,
)


class JobDispatcher:
    """Starts and finishes jobs. Every server has a dispatcher, and only one acts at a time.

    A dispatcher may wait for a Ray cluster. It therefore has its own lock, so that a cluster that
    hangs does not block submitting or cancelling jobs.
    """

    def __init__(
        self,
        home: Home,
        store: JobStore,
        registry: Registry,
        ray_address: str | None,
        is_serving: bool,
    ) -> None:
        self._home = home
        self._store = store
        self._registry = registry
        self._address = ray_address
        is_tied_to_folder = home.database_url and not (home.bucket and ray_address)
        self._machine = home.machine if is_tied_to_folder else None
        self._live = LiveExchange(home)
        self._launchers: dict[str | None, Launcher] = {None: LocalLauncher(home, is_serving)}

    def settle(self) -> None:
        with self._store.database.lock("dispatch", wait=False) as is_ours:
            if is_ours:
                self._settle_all()

    def advance(self, only: str | None) -> None:
        with self._store.database.lock("dispatch", wait=False) as is_ours:
            if is_ours:
                self._settle_all()
                self._start_queued(only)

    def _start_queued(self, only: str | None) -> None:
        launcher = self._launcher(self._address)
        for entry in self._store.in_state("queued"):
            # A job from the command line reads its own machine's files. With a home in a bucket,
            # servers may not have those files, so only that command starts it.
            is_elsewhere = self._home.bucket and not (only or entry.request.confined)
            if only not in (None, entry.id) or is_elsewhere:
                continue
            running = self._store.in_state("running")
            # Jobs of one model run one at a time, as the second may warm-start from the first.
            if any(other.request.name == entry.request.name for other in running):
                continue
            try:
                beside = [
                    other.request
                    for other in running
                    if other.machine == self._machine or not self._home.bucket
                ]
                if not launcher.has_room(beside, entry.request):
                    return
                if not self._home.bucket:  # the job's process cannot read the database
                    self._live.give(entry.request, self._folder(entry))
                if self._mark_running(entry):
                    launcher.launch(self._folder(entry), entry.attempt)
            except UnavailableError:
                raise  # the job stays queued: without the live log it would train on erased users
            except ShardrecError as error:
                self._finish(entry, JobOutcome(state="failed", error=str(error)))

    def _mark_running(self, entry: JobRow) -> bool:
        """Mark the job as running. Return False if it was cancelled since `entry` was read."""
        with self._store.lock():
            if self._store.get(entry.id) != entry:
                return False
            folder = self._folder(entry)
            folder.begin_attempt(entry.request.model_dump_json())
            if self._home.bucket:
                self._store.set_progress(entry.id, folder.progress())
            self._store.start(entry.id, self._address, self._machine)
            return True

    def _settle_all(self) -> None:
        for entry in self._store.in_state("running"):
            outcome = self._outcome(entry)
            if outcome:
                self._settle(entry, outcome)

    def _outcome(self, entry: JobRow) -> JobOutcome | None:
        """Return a running job's outcome, or None if it has not ended.

        If the job's launch was interrupted, launch it again.
        """
        if entry.outcome:
            return entry.outcome
        if entry.heartbeat is not None:
            return _LOST if self._store.has_lapsed(entry.id) else None
        if entry.machine not in (None, self._home.machine):
            if self._home.bucket:
                return _LOST if time.time() - entry.changed > LEASE_SECONDS else None
            # This process shares the job's database but not its folder, so it cannot see the job.
            return JobOutcome(state="cancelled") if self._folder(entry).is_asked_to_stop() else None

        folder = self._folder(entry)
        folder.path.mkdir(parents=True, exist_ok=True)
        launcher = self._launcher(entry.ray_address)
        process = launcher.process_state(folder, entry.attempt)
        # A supervisor may have claimed the job, and even ended it, since its row was read.
        if process is ProcessState.ALIVE or self._store.get(entry.id) != entry:
            return None
        if process is ProcessState.NOT_STARTED and not folder.is_asked_to_stop():
            try:
                launcher.launch(folder, entry.attempt)
            except ShardrecError as error:
                return JobOutcome(state="failed", error=str(error))
            return None
        with suppress(FileNotFoundError, ValueError):
            return JobOutcome.model_validate_json(folder.outcome_file.read_bytes())
        # With a home in a bucket, this means that the supervisor could not claim the job.
        return JobOutcome(state="failed", error=launcher.why_lost(folder), may_pass=True)

    def _settle(self, entry: JobRow, outcome: JobOutcome) -> None:
        folder = self._folder(entry)
        shutil.rmtree(self._registry.staging(entry.id), ignore_errors=True)
        if outcome.state == "succeeded":
            folder.drop_resumable()
            self._delete_old_versions(entry)
        else:
            folder.drop_scratch()
        self._finish(entry, outcome)

    def _finish(self, entry: JobRow, outcome: JobOutcome) -> None:
        """Record a job's outcome, or queue the job again after a transient failure.

        Only a home in a bucket does the latter, at most `MAX_TAKEOVERS` times. The job then
        continues from its checkpoint.
        """
        with self._store.lock():
            now = self._store.get(entry.id)
            if now.attempt != entry.attempt or now.state not in ("queued", "running"):
                return
            is_running = now.state == "running"
            if outcome.state == "failed" and is_running and self._folder(now).is_asked_to_stop():
                outcome = JobOutcome(state="cancelled")
            if outcome.may_pass and self._home.bucket and now.takeovers < MAX_TAKEOVERS:
                fields = {"job": now.id, "reason": outcome.error}
                logging.getLogger("shardrec").warning(
                    "A job is queued again.", extra={"fields": fields}
                )
                self._store.queue_again(now, now.takeovers + 1)
            else:
                self._store.finish(
                    now.id, outcome.model_copy(update={"started": now.running_since})
                )

    def _delete_old_versions(self, entry: JobRow) -> None:
        name = entry.request.name
        keep = entry.request.spec.get("keep_versions")
        if not keep:
            return
        with self._store.lock():
            stopped = [each for each in self._store.stopped() if not each.has_expired]
            waiting = self._store.in_state("queued")  # no other job of this model is running
            needed = needed_versions(self._home, self._store, name, [*stopped, *waiting])
            delete_old_versions(self._registry.refresh(), name, keep, needed)

    def _folder(self, entry: JobRow) -> JobFolder:
        return job_folder(self._home, entry.id)

    def _launcher(self, address: str | None) -> Launcher:
        if address is not None and address not in self._launchers:
            self._launchers[address] = RayJobsLauncher(self._home, address)
        return self._launchers[address]

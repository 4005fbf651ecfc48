"""Accepts jobs, starts them when there is room, and records how they ended."""

import shutil
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from embeddings.keys import id_key
from recommender.config.job import Export, JobSpec, Promote
from recommender.config.loader import parse_job
from recommender.errors import ConflictError, InputError, QueueFullError, ShardrecError
from recommender.store.evaluation import LaterEvaluation
from recommender.store.result import Result
from recommender.store.version import StoredVersion
from service.home import locked, locked_if_free
from service.jobs.erasure import erase_from_folder, erase_from_results, telltale, without_id
from service.jobs.formats import MAX_EVALUATED, JobOutcome, JobRequest, JobState
from service.jobs.launchers import Launcher, LocalLauncher, ProcessState, RayJobsLauncher
from service.jobs.live_data import LiveExchange
from service.jobs.retention import delete_old_versions
from service.jobs.store import DATABASE, JobRow, JobStore
from service.live.settings import DatabaseAwayError
from service.registry.versions import Registry
from training.evaluate.later.rows import LaterFiles
from training.ingest.inputs import check_inputs
from training.job_folder import JobFolder
from training.progress import Progress
from training.read.paths import DataRoot
from training.read.staging import headers_only

MAX_QUEUED = 100
_RESUMABLE_SECONDS = 7 * 86400
_LOG_BYTES = 4 << 20


class Job(BaseModel):
    """A job that trains, exports or evaluates."""

    id: str
    name: str
    kind: str
    state: JobState
    created: str
    progress: Progress
    error: str | None
    bad_input: bool
    """Whether the job failed because of its job file or its data."""
    field: str | None = None
    """The key of the job file that is at fault, if the error is about one."""
    result: Result | None
    evaluation: LaterEvaluation | None = None
    note: str | None = None
    """Says so when a resumed job has had to start afresh."""
    started: str | None = None
    """Of its last attempt. None if it has not run, or ended under an earlier release."""
    ended: str | None = None
    promote: Promote | None = None
    """Whether the version that it makes goes live."""


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _running_since(entry: JobRow) -> str | None:
    return _iso(entry.changed) if entry.state == "running" else None


def _has_expired(stopped: JobRow) -> bool:
    return time.time() - stopped.changed > _RESUMABLE_SECONDS


class JobQueue:
    """Any number of processes may use one home: every change is made under one file lock.

    Starting and settling jobs may wait on a Ray cluster. One process at a time does that, under a
    second lock, so that a cluster which hangs holds up no submit or cancel.
    """

    def __init__(self, home: Path, ray_address: str | None = None) -> None:
        self._folders = home / "jobs"
        self._address = ray_address
        self._folders.mkdir(parents=True, exist_ok=True)
        self.store = JobStore(home / DATABASE)
        self._registry = Registry(home)
        self._live = LiveExchange(home)
        self._lock = self._folders / ".lock"
        self._dispatch_lock = self._folders / ".dispatch-lock"
        self._launchers: dict[str | None, Launcher] = {None: LocalLauncher()}

    def submit(self, spec: JobSpec, root: DataRoot, key: str | None = None) -> Job:
        request = JobRequest(
            kind="train",
            name=spec.name,
            spec=spec.stored(),
            promote=spec.promote,
            root=str(root.folder),
            confined=root.confined,
            allowed_urls=root.allowed_urls,
        )
        if not (key and self.store.with_key(key)):
            check_inputs(spec, root)
        return self._accept(request, key)

    def export(self, name: str, settings: Export, version: int | None, promote: Promote) -> Job:
        version = int(self._registry.folder(name, version).name)
        spec = settings.model_dump(include=set(Export.model_fields), exclude_unset=True)
        return self._accept(
            JobRequest(kind="export", name=name, spec=spec, promote=promote, version=version)
        )

    def evaluate(self, name: str, path: str, versions: list[int] | None, root: DataRoot) -> Job:
        """The others are compared with the first of `versions`."""
        if not versions:
            self._registry.require(name)
            served = self._registry.read_pointer(name).served_versions
            versions = [*served, self._registry.version_numbers(name)[-1]]
        versions = list(dict.fromkeys(versions))
        if len(versions) > MAX_EVALUATED:
            raise InputError(f"should be at most {MAX_EVALUATED}.", "versions")
        stored = [StoredVersion(self._registry.folder(name, each)) for each in versions]
        with headers_only(root) as staging:
            LaterFiles(stored, staging, path)
        request = JobRequest(
            kind="evaluate",
            name=name,
            spec={"path": path, "versions": versions},
            promote="never",
            root=str(root.folder),
            confined=root.confined,
            allowed_urls=root.allowed_urls,
        )
        return self._accept(request)

    def _accept(self, request: JobRequest, key: str | None = None) -> Job:
        with locked(self._lock):
            earlier = self.store.with_key(key) if key else None
            if earlier:
                if earlier.request.spec != request.spec:
                    raise InputError("was used before, with another job file.", "Idempotency-Key")
                return self._job(earlier)
            self._require_room()
            return self.get(self.store.add(request, key))

    def _require_room(self) -> None:
        if self.count("queued") >= MAX_QUEUED:
            raise QueueFullError(f"{MAX_QUEUED} jobs are waiting already. Try again later.")

    def get(self, id: str) -> Job:
        return self._job(self.store.get(id))

    def newest(self, limit: int = 100, offset: int = 0, state: JobState | None = None) -> list[Job]:
        return [self._job(entry) for entry in self.store.newest(limit, offset, state)]

    def count(self, state: JobState | None) -> int:
        counts = self.store.counts()
        return counts.get(state, 0) if state else sum(counts.values())

    def job_file(self, id: str) -> dict[str, Any]:
        request = self.store.get(id).request
        if request.kind != "train":
            raise ConflictError(f"Job {id} has no job file: its kind is {request.kind}.")
        return request.spec

    def logs(self, id: str) -> str:
        path = self._folder(self.store.get(id)).log_file
        if not path.exists():
            return ""
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_BYTES))
            return file.read().decode(errors="replace")

    def cancel(self, id: str) -> Job:
        """A running job first saves a checkpoint, and so stays `running` for a moment."""
        with locked(self._lock):
            entry = self.store.get(id)
            if entry.state == "queued":
                self.store.finish(id, JobOutcome(state="cancelled"))
            elif entry.state == "running":
                self._folder(entry).ask_to_stop()
            elif entry.state != "cancelled":
                raise ConflictError(f"Job {id} has already {entry.state}.")
        return self.get(id)

    def resume(self, id: str, workers: int | None = None) -> Job:
        with locked(self._lock):
            entry = self.store.get(id)
            if entry.state not in ("failed", "cancelled"):
                raise ConflictError(f"Job {id} has nothing to resume: its state is {entry.state}.")
            if workers and entry.request.kind != "train":
                raise InputError("only a training job has them.", "workers")
            self._require_room()
            entry.request.workers = workers or entry.request.workers
            if self._folder(entry).latest_checkpoint():
                entry.request.note = None
            elif self._folder(entry).forget_training():
                entry.request.note = (
                    "No checkpoint was left, so training starts afresh. A stopped job's "
                    f"checkpoints are kept for {_RESUMABLE_SECONDS // 86400} days."
                )
            self.store.queue_again(id, entry.request)
        return self.get(id)

    def settle(self) -> None:
        """Record the jobs that have ended."""
        with locked_if_free(self._dispatch_lock) as is_ours:
            if is_ours:
                self._settle_all()

    def advance(self, only: str | None = None) -> None:
        """Start what has room, in order. A command starts `only` the job that it waits for."""
        with locked_if_free(self._dispatch_lock) as is_ours:
            if is_ours:
                self._settle_all()
                self._start_queued(only)

    def tidy(self) -> None:
        """Drop the checkpoints of jobs that nobody has resumed. They would now start afresh."""
        with locked(self._lock):
            for entry in filter(_has_expired, self._stopped()):
                self._folder(entry).drop_resumable()

    def unfinished_models(self) -> set[str]:
        """Return the names of the models that have a job which may yet publish a version."""
        return {entry.request.name for entry in self._unfinished()}

    def erase_user(self, user: str, model: str | None) -> None:
        """Take a user's id out of the records and results of one model, or with None of all."""
        with locked(self._lock):
            for entry in self._unfinished():
                if model in (None, entry.request.name) and self._folder(entry).path.exists():
                    self._folder(entry).note_erased(id_key(user))
            for id in self.store.edit_outcomes(
                telltale(user), model, partial(without_id, user=user)
            ):
                erase_from_folder(JobFolder(self._folders / id), user)
        for name in [model] if model else self._registry.names():
            erase_from_results(self._registry, name, user)

    def _unfinished(self) -> list[JobRow]:
        stopped = [each for each in self._stopped() if not _has_expired(each)]
        return [*self.store.in_state("queued"), *self.store.in_state("running"), *stopped]

    def _stopped(self) -> list[JobRow]:
        return [*self.store.in_state("failed"), *self.store.in_state("cancelled")]

    def _start_queued(self, only: str | None) -> None:
        launcher = self._launcher(self._address)
        for entry in self.store.in_state("queued"):
            if only not in (None, entry.id):
                continue
            running = [other.request for other in self.store.in_state("running")]
            # Two jobs of one model go in turn: the second may start from the first.
            if any(other.name == entry.request.name for other in running):
                continue
            try:
                if not launcher.has_room(running, entry.request):
                    return
                self._give_live_data(entry)
                if self._mark_running(entry):
                    launcher.launch(self._folder(entry), entry.attempt)
            except DatabaseAwayError:
                raise  # the job stays queued: without the log it would learn forgotten users
            except ShardrecError as error:
                self._finish(entry, JobOutcome(state="failed", error=str(error)))

    def _give_live_data(self, entry: JobRow) -> None:
        """A resumed job that has prepared its data keeps what it was given then."""
        request = entry.request
        folder = self._folder(entry)
        if request.kind == "train" and not folder.prepared.is_complete():
            with_events = parse_job(request.spec).data.events
            self._live.take_snapshot(request.name, folder.live, with_events)
        elif request.kind == "export":  # for the users who have been erased
            self._live.take_snapshot(request.name, folder.live, with_events=False)

    def _mark_running(self, entry: JobRow) -> bool:
        """False if the job was cancelled while the cluster was being asked for room."""
        with locked(self._lock):
            if self.store.get(entry.id) != entry:
                return False
            self._folder(entry).begin_attempt(entry.request.model_dump_json())
            self.store.start(entry.id, self._address)
            return True

    def _settle_all(self) -> None:
        for entry in self.store.in_state("running"):
            self._settle(entry)

    def _settle(self, entry: JobRow) -> None:
        folder = self._folder(entry)
        folder.path.mkdir(exist_ok=True)
        launcher = self._launcher(entry.ray_address)
        process = launcher.process_state(folder, entry.attempt)
        is_cancelled = folder.is_asked_to_stop()
        if process is ProcessState.ALIVE:
            return
        if process is ProcessState.NOT_STARTED and not is_cancelled:
            try:
                launcher.launch(folder, entry.attempt)
            except ShardrecError as error:
                self._finish(entry, JobOutcome(state="failed", error=str(error)))
            return

        try:
            outcome = JobOutcome.model_validate_json(folder.outcome_file.read_bytes())
        except (FileNotFoundError, ValueError):
            outcome = JobOutcome(state="cancelled")
            if not is_cancelled:
                outcome = JobOutcome(state="failed", error=launcher.why_lost(folder))
        shutil.rmtree(self._registry.staging(entry.id), ignore_errors=True)
        if outcome.state == "succeeded":
            folder.drop_resumable()
            self._delete_old_versions(entry)
        else:
            folder.drop_scratch()
        self._finish(entry, outcome)

    def _delete_old_versions(self, entry: JobRow) -> None:
        name = entry.request.name
        keep = entry.request.spec.get("keep_versions")
        if not keep:
            return
        with locked(self._lock):
            others = [each for each in self._stopped() if not _has_expired(each)]
            others += self.store.in_state("queued")  # none runs beside another of its model
            ours = [each for each in others if each.request.name == name]
            needed = {version for each in ours for version in self._needed_versions(each)}
            delete_old_versions(self._registry, name, keep, needed)

    def _needed_versions(self, entry: JobRow) -> list[int | None]:
        """Those that it exports, evaluates or starts from."""
        request = entry.request
        if request.kind == "export":
            return [request.version]
        if request.kind == "evaluate":
            return list(request.spec["versions"])
        named = request.spec.get("train", {}).get("warm_start")
        return [named if isinstance(named, int) else self._folder(entry).parent_version()]

    def _finish(self, entry: JobRow, outcome: JobOutcome) -> None:
        with locked(self._lock):
            now = self.store.get(entry.id)
            if now.attempt == entry.attempt and now.state in ("queued", "running"):
                outcome.started = _running_since(now)
                self.store.finish(entry.id, outcome)

    def _folder(self, entry: JobRow) -> JobFolder:
        return JobFolder(self._folders / entry.id)

    def _launcher(self, address: str | None) -> Launcher:
        if address is not None and address not in self._launchers:
            self._launchers[address] = RayJobsLauncher(address)
        return self._launchers[address]

    def _job(self, entry: JobRow) -> Job:
        outcome = entry.outcome or JobOutcome(state=entry.state, started=_running_since(entry))
        progress = self._folder(entry).progress()
        progress.stage = {"queued": "queued", "succeeded": "done"}.get(entry.state, progress.stage)
        return Job(
            id=entry.id,
            name=entry.request.name,
            kind=entry.request.kind,
            created=_iso(entry.created),
            ended=None if entry.state in ("queued", "running") else _iso(entry.changed),
            promote=entry.request.promote,
            progress=progress,
            note=entry.request.note,
            **dict(outcome),
        )

"""Accepts, shows, cancels and resumes jobs. `dispatcher.py` starts them."""

from collections.abc import Collection
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict

from embeddings.keys import id_key
from recommender.config.job import Export, JobSpec, Promote
from recommender.errors import ConflictError, InputError, QueueFullError
from recommender.store.evaluation import LaterEvaluation
from recommender.store.result import Result
from recommender.store.version import StoredVersion
from service.home import Home
from service.jobs.dispatcher import JobDispatcher
from service.jobs.erasure import erase_from_folder, telltale, without_id
from service.jobs.formats import MAX_EVALUATED, JobOutcome, JobRequest, JobState
from service.jobs.places import job_folder, remove_old_batches
from service.jobs.retention import needed_versions
from service.jobs.store import RESUMABLE_SECONDS, JobRow, JobStore, iso_time
from service.registry.versions import Registry
from training.evaluate.later.rows import LaterFiles
from training.ingest.inputs import check_inputs
from training.job_folder import LOG, JobFolder
from training.progress import Progress
from training.read.paths import DataRoot
from training.read.staging import headers_only

MAX_QUEUED = 100


class Job(BaseModel):
    """A job that trains, exports or evaluates."""

    model_config = ConfigDict(use_attribute_docstrings=True)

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
    """The job file key that caused the error, if there is one."""
    result: Result | None
    evaluation: LaterEvaluation | None = None
    note: str | None = None
    """A note that is set when a resumed job had no checkpoint and started from the beginning."""
    started: str | None = None
    """When the last attempt started. None if the job never ran, or ended in an older release."""
    ended: str | None = None
    seconds: float = 0
    """The total run time of all attempts, in seconds."""
    promote: Promote | None = None
    """The rule that decides whether the job's new version goes live."""


class JobQueue:
    """A home's job queue. Many processes may share it, as every change is made under one lock."""

    def __init__(
        self, home: Home, ray_address: str | None = None, is_serving: bool = False
    ) -> None:
        """Open the queue. With `is_serving`, local jobs get a lower CPU priority than requests."""
        self._home = home
        self.store = JobStore(home)
        self.registry = Registry(home)
        self._dispatcher = JobDispatcher(home, self.store, self.registry, ray_address, is_serving)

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
        version = int(self.registry.refresh().folder(name, version).name)
        spec = settings.model_dump(include=set(Export.model_fields), exclude_unset=True)
        return self._accept(
            JobRequest(kind="export", name=name, spec=spec, promote=promote, version=version)
        )

    def evaluate(self, name: str, path: str, versions: list[int] | None, root: DataRoot) -> Job:
        """Queue an evaluation on the data at `path`, comparing each version with the first."""
        self.registry.refresh()
        if not versions:
            self.registry.require(name)
            served = self.registry.read_pointer(name).served_versions
            versions = [*served, self.registry.version_numbers(name)[-1]]
        versions = list(dict.fromkeys(versions))
        if len(versions) > MAX_EVALUATED:
            raise InputError(f"should be at most {MAX_EVALUATED}.", "versions")
        stored = [StoredVersion(self.registry.folder(name, each)) for each in versions]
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
        with self.store.lock():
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
        job = self._job(self.store.get(id))
        if job.result:  # a caller that sees the result expects this server to have the version
            self.registry.catch_up()
        return job

    def newest(
        self,
        limit: int = 100,
        offset: int = 0,
        state: JobState | None = None,
        models: Collection[str] | None = None,
    ) -> list[Job]:
        return [self._job(entry) for entry in self.store.newest(limit, offset, state, models)]

    def count(self, state: JobState | None, models: Collection[str] | None = None) -> int:
        counts = self.store.counts(models)
        return counts.get(state, 0) if state else sum(counts.values())

    def job_file(self, id: str) -> dict[str, Any]:
        request = self.store.get(id).request
        if request.kind != "train":
            raise ConflictError(f"Job {id} has no job file: its kind is {request.kind}.")
        return request.spec

    def logs(self, id: str) -> str:
        folder = self._folder(self.store.get(id))
        log = folder.storage.read(LOG) if self._home.bucket else folder.log_tail()
        return (log or b"").decode(errors="replace")

    def cancel(self, id: str) -> Job:
        """Cancel a job. A running job saves a checkpoint first, so it stays `running` briefly."""
        with self.store.lock():
            entry = self.store.get(id)
            if entry.state == "queued":
                self.store.finish(id, JobOutcome(state="cancelled"))
            elif entry.state == "running":
                self._folder(entry).ask_to_stop()
            elif entry.state != "cancelled":
                raise ConflictError(f"Job {id} has already {entry.state}.")
        return self.get(id)

    def resume(self, id: str, workers: int | None = None) -> Job:
        with self.store.lock():
            entry = self.store.get(id)
            if entry.state not in ("failed", "cancelled"):
                raise ConflictError(f"Job {id} has nothing to resume: its state is {entry.state}.")
            if workers and entry.request.kind != "train":
                raise InputError("applies only to a training job.", "workers")
            self._require_room()
            entry.request.workers = workers or entry.request.workers
            if self._folder(entry).has_checkpoint():
                entry.request.note = None
            elif self._folder(entry).forget_training():
                self.store.set_progress(id, Progress())
                entry.request.note = (
                    "No checkpoint was left, so training starts afresh. A stopped job's "
                    f"checkpoints are kept for {RESUMABLE_SECONDS // 86400} days."
                )
            self.store.queue_again(entry)
        return self.get(id)

    def delete_version(self, name: str, version: int) -> None:
        """Delete a version, unless the schedule or a queued or running job needs it."""
        self.registry.refresh().folder(name, version)
        with self.store.lock():
            active = [*self.store.in_state("queued"), *self.store.in_state("running")]
            reader = needed_versions(self._home, self.store, name, active).get(version)
            if reader:
                raise ConflictError(
                    f"Version {version} of {name} was not deleted. {reader} needs it, and would "
                    "fail without it. Change or remove that first."
                )
            self.registry.delete(name, version)

    def settle(self) -> None:
        """Record the outcomes of the jobs that have ended."""
        self._dispatcher.settle()

    def advance(self, only: str | None = None) -> None:
        """Record ended jobs, and start queued ones in order while there is room.

        The command line passes `only`, to start just the job that it is waiting for.
        """
        self._dispatcher.advance(only)

    def tidy(self) -> None:
        """Delete expired checkpoints, and clean up the registry and a bucket's cache and batches.

        A job whose checkpoints have expired starts from the beginning if it is resumed.
        """
        for entry in self.store.stopped():
            if entry.has_expired and self._folder(entry).is_resumable():
                with self.store.lock():
                    if self.store.get(entry.id) == entry:
                        self._folder(entry).drop_resumable()
        self.registry.tidy()
        if self._home.bucket:
            self._home.cache.trim()
            remove_old_batches(self._home)

    def unfinished_models(self) -> set[str]:
        """Return the names of the models that have a job which may yet publish a version."""
        return {entry.request.name for entry in self._unfinished()}

    def erase_user(self, user: str, model: str | None, visitors: Collection[int] = ()) -> None:
        """Remove a user's id from the job records and results of `model`, or of all if None."""
        with self.store.lock():
            for entry in self._unfinished():
                folder = self._folder(entry)
                # A job that has no files yet will find the erasure in its snapshot of the log.
                if model in (None, entry.request.name) and (
                    folder.path.exists() or folder.request_json()
                ):
                    for key in (id_key(user), *visitors):
                        folder.note_erased(key)
            for id in self.store.edit_outcomes(
                telltale(user), model, partial(without_id, user=user)
            ):
                erase_from_folder(job_folder(self._home, id), user)
        for name in [model] if model else self.registry.refresh().names():
            self.registry.edit_results(name, telltale(user), partial(without_id, user=user))

    def _unfinished(self) -> list[JobRow]:
        stopped = [each for each in self.store.stopped() if not each.has_expired]
        return [*self.store.in_state("queued"), *self.store.in_state("running"), *stopped]

    def _folder(self, entry: JobRow) -> JobFolder:
        return job_folder(self._home, entry.id)

    def _job(self, entry: JobRow) -> Job:
        outcome = JobOutcome(state=entry.state, started=entry.running_since)
        if entry.outcome and entry.state != "running":
            outcome = entry.outcome
        progress = (
            (entry.progress or Progress()) if self._home.bucket else self._folder(entry).progress()
        )
        progress.stage = {"queued": "queued", "succeeded": "done"}.get(entry.state, progress.stage)
        return Job(
            id=entry.id,
            name=entry.request.name,
            kind=entry.request.kind,
            created=iso_time(entry.created),
            ended=None if entry.state in ("queued", "running") else iso_time(entry.changed),
            seconds=round(entry.seconds, 1),
            promote=entry.request.promote,
            progress=progress,
            note=entry.request.note,
            **dict(outcome),
        )

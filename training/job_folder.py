"""A job's folder. The queue, the job's process and its workers speak only through these files.

    order.json      what to do                    the queue writes it
    cancel          asks the job to stop          the queue
    lock, started   the process lives; its id     the job's process
    log, progress.json, outcome.json              the job's process, and rank 0 for progress
    parent          the version of a warm start   the job's process
    live/           the live log at the start     the queue: see `ingest/live_snapshot.py`
    erased          keys of users erased since    the queue
    prepared/       the data, ready to train on   see `prepared.py`
    checkpoints/    see `fit/checkpoint_files.py` the workers
    refit-checkpoints/, validated/                a refit's; the version as it was before it
    starts.jsonl    a line for each worker start  rank 0
    failure         why a restart would not help  any worker
    scratch/, ray/, ray-scratch, ray-lost         copies of inputs, export, and Ray

The names are a stored format: a job that one release has stopped is resumed by the next.
"""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

from recommender.files import write_atomically
from recommender.store.record import WorkerStart
from training.ingest.live_snapshot import LiveSnapshot
from training.prepared import PreparedData
from training.progress import Progress

RAY_SCRATCH_PREFIX = "shardrec-"


class JobFolder:
    """Names every file of one job, and knows which of them may go when."""

    def __init__(self, path: Path, is_refit: bool = False) -> None:
        """With `is_refit`, `prepared` and the checkpoints are those of the second fit."""
        self.path = path
        self.is_refit = is_refit
        self.id = path.name
        self.request_file = path / "order.json"
        self.outcome_file = path / "outcome.json"
        self.log_file = path / "log"
        self.checkpoints = path / ("refit-checkpoints" if is_refit else "checkpoints")
        self.validated_version = path / "validated"
        self.worker_failure_file = path / "failure"
        """Holds the reason when restarting the workers would not help. Empty for a full disk."""
        self.ray_storage = path / "ray"
        self._started = path / "started"
        self._cancel = path / "cancel"
        self._progress = path / "progress.json"
        self._starts = path / "starts.jsonl"
        self._ray_scratch = path / "ray-scratch"
        self._ray_lost = path / "ray-lost"

    @property
    def refit(self) -> "JobFolder":
        return JobFolder(self.path, is_refit=True)

    def begin_attempt(self, request_json: str) -> None:
        """Forgets how the last attempt went, and keeps all that can be resumed from."""
        self.path.mkdir(parents=True, exist_ok=True)
        for file in (self.outcome_file, self._started, self._cancel, self._ray_lost):
            file.unlink(missing_ok=True)
        write_atomically(self.request_file, request_json)
        self.enter_stage("starting")

    # The job's process.

    def take_lock(self) -> IO[str] | None:
        """A job's process holds this for as long as it lives. None when it is held."""
        file = (self.path / "lock").open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def is_locked(self) -> bool:
        file = self.take_lock()
        if file is None:
            return True
        file.close()
        return False

    def mark_started(self, pid: int | None = None) -> None:
        """A launcher marks it at once. The process adds its own id when it is up."""
        if pid is None:
            self._started.touch()
        else:
            self._started.write_text(str(pid))

    def has_started(self) -> bool:
        return self._started.exists()

    def started_pid(self) -> int | None:
        text = self._started.read_text()
        return int(text) if text.isdecimal() else None

    def ask_to_stop(self) -> None:
        self._cancel.touch()

    def is_asked_to_stop(self) -> bool:
        return self._cancel.exists()

    # Progress.

    def progress(self) -> Progress:
        try:
            return Progress.model_validate_json(self._progress.read_bytes())
        except (OSError, ValueError):
            return Progress()

    def write_progress(self, progress: Progress) -> None:
        with suppress(OSError):  # no reason to fail a job
            write_atomically(self._progress, progress.model_dump_json(), durable=False)

    def enter_stage(self, stage: str) -> None:
        self.write_progress(self.progress().model_copy(update={"stage": stage}))

    # Training.

    def parent_version(self) -> int | None:
        """0 once `warm_start: auto` has settled on a cold start."""
        file = self.path / "parent"
        return int(file.read_text()) if file.exists() else None

    def set_parent_version(self, version: int) -> None:
        write_atomically(self.path / "parent", str(version))

    @property
    def live(self) -> LiveSnapshot:
        return LiveSnapshot(self.path / "live")

    def note_erased(self, user_key: int) -> None:
        with (self.path / "erased").open("a") as file:
            print(user_key, file=file)

    def erased_keys(self) -> list[int]:
        """Return the keys of the users who were erased while the job was unfinished."""
        file = self.path / "erased"
        return list(map(int, file.read_text().split())) if file.exists() else []

    @property
    def prepared(self) -> PreparedData:
        prepared = PreparedData(self.path / "prepared")
        return prepared.refit if self.is_refit else prepared

    def checkpoint(self, total_steps: int, epoch: int) -> Path:
        # The end of an epoch comes after its last step, and so sorts later.
        return self.checkpoints / f"step-{total_steps:012}-{epoch:06}"

    def partial_checkpoint(self, token: str) -> Path:
        return self.checkpoints / f"partial-{token}"

    def latest_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-*"), default=None)

    def drop_checkpoints(self, but: set[str] | None = None) -> None:
        if but is None:
            shutil.rmtree(self.refit.checkpoints, ignore_errors=True)
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            return
        for checkpoint in self.checkpoints.iterdir():
            if checkpoint.name not in but:
                shutil.rmtree(checkpoint, ignore_errors=True)

    def add_worker_start(self, start: WorkerStart) -> None:
        with self._starts.open("a") as file:
            print(start.model_dump_json(), file=file)

    def worker_starts(self) -> list[WorkerStart]:
        lines = self._starts.read_text().splitlines()
        return [WorkerStart.model_validate_json(line) for line in lines]

    def new_scratch(self) -> Path:
        """An empty folder, in place of the last one."""
        scratch = self.path / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        return scratch

    # Ray.

    def link_ray_scratch(self, scratch: Path) -> None:
        """An embedded Ray's own folder lies elsewhere. The link lets it be found after a crash."""
        self.drop_ray_scratch()
        self._ray_scratch.symlink_to(scratch)

    def drop_ray_scratch(self) -> None:
        if self._ray_scratch.is_symlink():
            target = self._ray_scratch.readlink()
            if target.name.startswith(RAY_SCRATCH_PREFIX):
                shutil.rmtree(target, ignore_errors=True)
            self._ray_scratch.unlink()

    def note_lost_ray(self, process_name: str) -> None:
        """The first is the cause: a raylet follows its head within seconds."""
        if not self._ray_lost.exists():
            self._ray_lost.write_text(process_name)

    def why_ray_was_lost(self) -> str | None:
        """A sentence, if a process of the job's embedded Ray has ended under it."""
        try:
            name = self._ray_lost.read_text()
        except FileNotFoundError:
            return None
        return f"Ray's {name} process was killed, or crashed. The job can be resumed."

    # Tidying. The request, outcome, progress and log always stay.

    def drop_scratch(self) -> None:
        """All that a resumed job would not use."""
        self.drop_ray_scratch()
        unused = [self.path / "scratch", self.ray_storage, self.validated_version]
        unused += self.path.glob("*checkpoints/partial*")
        if not self.prepared.is_complete():
            unused.append(self.prepared.path)
        for folder in unused:
            shutil.rmtree(folder, ignore_errors=True)

    def drop_resumable(self) -> None:
        """The prepared data, the live data and the checkpoints too."""
        self.prepared.mark_incomplete()
        self.live.remove()
        self.drop_checkpoints()
        self.drop_scratch()

    def forget_training(self) -> bool:
        """Drops the curve and the count of restarts. False if the job had not begun to train."""
        if not self._starts.exists():
            return False
        self._starts.unlink()
        self.write_progress(Progress())
        return True

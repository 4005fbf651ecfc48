"""A job's folder. The queue, the job's process and its workers communicate only through its files.

    File                 Content                                         Written by
    order.json           the job's request                               the queue
    cancel               asks the job to stop                            the queue
    lock, started        held while the process lives; its process id    the job's process
    log, outcome.json    the job's output; how it ended                  the job's process
    progress.json        the stage, step and learning curve              the job's process, rank 0
    parent               the version that a warm start begins from       the job's process
    live/                a live log snapshot: `ingest/live_snapshot.py`  the queue
    erased               keys of users erased since that snapshot        the queue
    prepared/            the training data: `prepared.py`                the job's process
    checkpoints/         see `fit/checkpoint_files.py`                   the workers
    refit-checkpoints/   the refit's checkpoints                         the workers
    validated/           the version as it was before the refit          the job's process
    starts.jsonl         one line per start of the workers               rank 0
    failure              an error that a restart would not fix           any worker
    scratch/             copies of inputs, and export's temporary files  the job's process
    ray/, ray-scratch, ray-lost   Ray's files                            the job's process

If the home is in a bucket, the top-level files that other machines use are kept there, in
`storage`, and `workspace.py` copies the subfolders. The names are a stored format: a job that was
stopped under one release must be resumable under the next.
"""

import fcntl
import shutil
from pathlib import Path
from typing import IO

from recommender.storage.base import FolderStorage, Storage
from recommender.store.record import WorkerStart
from training.ingest.live_snapshot import LiveSnapshot
from training.job_log import log_line
from training.prepared import PreparedData
from training.progress import Progress
from training.workspace import BLOBS, INDEX, Index, Workspace, workspace_of

RAY_SCRATCH_PREFIX = "shardrec-"
LOG = "log"
OUTCOME = "outcome.json"
_REQUEST = "order.json"
_CANCEL = "cancel"
_PROGRESS = "progress.json"
_PARENT = "parent"
_ERASED = "erased"
_STARTS = "starts.jsonl"
_FAILURE = "failure"
RECORDS = (_REQUEST, _PROGRESS, _PARENT, _ERASED, _STARTS, LOG)
"""The small files that a copy of a job needs."""
_LOG_BYTES = 4 << 20


class JobFolder:
    """The paths of one job's files, and the rules for when each may be deleted."""

    def __init__(self, path: Path, storage: Storage | None = None, is_refit: bool = False) -> None:
        """Open the folder. With `is_refit`, the prepared data and checkpoints are the refit's."""
        self.path = path
        self.storage = storage or FolderStorage(path)
        self.is_refit = is_refit
        self.id = path.name
        self.outcome_file = path / OUTCOME
        self.log_file = path / LOG
        self.checkpoints = path / ("refit-checkpoints" if is_refit else "checkpoints")
        self.validated_version = path / "validated"
        self.ray_storage = path / "ray"
        self._started = path / "started"
        self._ray_scratch = path / "ray-scratch"
        self._ray_lost = path / "ray-lost"

    @property
    def refit(self) -> "JobFolder":
        return JobFolder(self.path, self.storage, is_refit=True)

    @property
    def workspace(self) -> Workspace:
        return workspace_of(self.path)

    def begin_attempt(self, request_json: str) -> None:
        """Clear the last attempt's outcome and store the request. Keep what a resume needs."""
        self.forget_process()
        self.storage.remove(_CANCEL)
        self.storage.write(_REQUEST, request_json.encode())
        self._set_stage("starting")

    def request_json(self) -> bytes | None:
        """Return the stored request, or None if the job has never been started."""
        return self.storage.read(_REQUEST)

    # The job's process.

    def forget_process(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for file in (self.outcome_file, self._started, self._ray_lost):
            file.unlink(missing_ok=True)

    def take_lock(self) -> IO[str] | None:
        """Take the job's lock and return its open file, or None if it is already held.

        A job's process holds the lock for as long as it lives.
        """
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
        """Mark the job as started.

        The launcher calls this at once, without `pid`. The process adds its id when it is up.
        """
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
        self.storage.write(_CANCEL, b"")

    def is_asked_to_stop(self) -> bool:
        return self.storage.read(_CANCEL) is not None

    def has_heard_stop(self) -> bool:
        """Return `is_asked_to_stop` without waiting for a network, and so up to a second late."""
        return self.storage.existed_lately(_CANCEL)

    def log_tail(self) -> bytes:
        """Return the end of the log, on the machine where the job's process writes it."""
        if not self.log_file.exists():
            return b""
        with self.log_file.open("rb") as file:
            file.seek(max(0, self.log_file.stat().st_size - _LOG_BYTES))
            return file.read()

    def add_to_log(self, line: str) -> None:
        """Append a line to the log. Only the queue calls this, while the job has no process."""
        self._append(LOG, line)

    # Progress.

    def progress(self) -> Progress:
        try:
            return Progress.model_validate_json(self.storage.read(_PROGRESS) or b"{}")
        except (OSError, ValueError):
            return Progress()

    def write_progress(self, progress: Progress) -> None:
        """Write the progress without waiting for a network. A failed write does not fail the job.

        Flush `storage` before another process writes the progress.
        """
        self.storage.write_soon(_PROGRESS, progress.model_dump_json().encode())

    def enter_stage(self, stage: str) -> None:
        log_line(f"Stage: {stage}.")
        self._set_stage(stage)

    def _set_stage(self, stage: str) -> None:
        self.storage.flush()
        self.write_progress(self.progress().model_copy(update={"stage": stage}))
        self.storage.flush()

    # Training.

    def parent_version(self) -> int | None:
        """Return the number of the version that a warm start begins from, if one is recorded.

        It is 0 if `warm_start: auto` has chosen to train from scratch.
        """
        stored = self.storage.read(_PARENT)
        return int(stored) if stored else None

    def set_parent_version(self, version: int) -> None:
        self.storage.write(_PARENT, b"%d" % version)

    @property
    def live(self) -> LiveSnapshot:
        return LiveSnapshot(self.path / "live")

    def note_erased(self, user_key: int) -> None:
        self._append(_ERASED, str(user_key))

    def erased_keys(self) -> list[int]:
        """Return the keys of the users who were erased while the job was unfinished."""
        return list(map(int, self._lines(_ERASED)))

    @property
    def prepared(self) -> PreparedData:
        prepared = PreparedData(self.path / "prepared")
        return prepared.refit if self.is_refit else prepared

    def checkpoint(self, total_steps: int, epoch: int) -> Path:
        # The end-of-epoch checkpoint has the step count of the epoch's last step, but a higher
        # epoch number, so it sorts later.
        return self.checkpoints / f"step-{total_steps:012}-{epoch:06}"

    def partial_checkpoint(self, token: str) -> Path:
        return self.checkpoints / f"partial-{token}"

    def latest_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-*"), default=None)

    def has_checkpoint(self) -> bool:
        """Return whether a checkpoint is stored, even if this machine has no copy of it."""
        saved = Index.saved_in(self.storage).folders
        return bool(self.latest_checkpoint()) or any("checkpoints/step-" in each for each in saved)

    def drop_checkpoints(self, but: set[str] | None = None) -> None:
        if but is None:
            shutil.rmtree(self.refit.checkpoints, ignore_errors=True)
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            return
        for checkpoint in self.checkpoints.iterdir():
            if checkpoint.name not in but:
                shutil.rmtree(checkpoint, ignore_errors=True)

    def add_worker_start(self, start: WorkerStart) -> None:
        self._append(_STARTS, start.model_dump_json())

    def worker_starts(self) -> list[WorkerStart]:
        return [WorkerStart.model_validate_json(line) for line in self._lines(_STARTS)]

    def worker_failure(self) -> str | None:
        """Return the workers' error if a restart would not help, or None. "" means a full disk."""
        stored = self.storage.read(_FAILURE)
        return None if stored is None else stored.decode()

    def set_worker_failure(self, reason: str | None) -> None:
        if reason is None:
            self.storage.remove(_FAILURE)
        else:
            self.storage.write(_FAILURE, reason.encode())

    def _lines(self, name: str) -> list[bytes]:
        return (self.storage.read(name) or b"").splitlines()

    def _append(self, name: str, line: str) -> None:
        """Append a line by rewriting the file. This is safe as it has one writer at a time."""
        self.storage.write(name, b"\n".join([*self._lines(name), line.encode(), b""]))

    def new_scratch(self) -> Path:
        """Replace the scratch folder with an empty one, and return it."""
        scratch = self.path / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        return scratch

    # Ray.

    def link_ray_scratch(self, scratch: Path) -> None:
        """Link to the embedded Ray's temporary folder, so that it can be found after a crash."""
        self.drop_ray_scratch()
        self._ray_scratch.symlink_to(scratch)

    def drop_ray_scratch(self) -> None:
        if self._ray_scratch.is_symlink():
            target = self._ray_scratch.readlink()
            if target.name.startswith(RAY_SCRATCH_PREFIX):
                shutil.rmtree(target, ignore_errors=True)
            self._ray_scratch.unlink()

    def note_lost_ray(self, process_name: str) -> None:
        """Record which Ray process died.

        Only the first is kept, because it is the cause: a raylet exits seconds after its head.
        """
        if not self._ray_lost.exists():
            self._ray_lost.write_text(process_name)

    def why_ray_was_lost(self) -> str | None:
        """Return an error message if a process of the job's embedded Ray died, or else None."""
        try:
            name = self._ray_lost.read_text()
        except FileNotFoundError:
            return None
        return f"Ray's {name} process was killed, or crashed. The job can be resumed."

    # Cleanup. The request, outcome, progress and log are always kept.

    def drop_scratch(self) -> None:
        """Delete everything that a resumed job would not use."""
        self.drop_ray_scratch()
        unused = [self.path / "scratch", self.ray_storage, self.validated_version]
        unused += self.path.glob("*checkpoints/partial*")
        if not self.prepared.is_complete():
            unused.append(self.prepared.path)
        for folder in unused:
            shutil.rmtree(folder, ignore_errors=True)

    def is_resumable(self) -> bool:
        """Return whether `drop_resumable` has anything to do."""
        return any(self.path.glob("*/")) or not self.storage.under(BLOBS).is_empty()

    def drop_resumable(self) -> None:
        """Delete the prepared data, the live snapshot, the checkpoints and the scratch files."""
        self.prepared.mark_incomplete()
        self.storage.remove(INDEX)
        self.storage.under(BLOBS).clear()
        self.live.remove()
        self.drop_checkpoints()
        self.drop_scratch()

    def forget_training(self) -> bool:
        """Clear the learning curve and the restart count. Return False if training never began."""
        if not self._lines(_STARTS):
            return False
        self.storage.remove(_STARTS)
        self.write_progress(Progress())
        self.storage.flush()
        return True

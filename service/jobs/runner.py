"""A job's own process. It writes only files, so it outlives the server that started it."""

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from recommender.config.job import Export
from recommender.config.loader import parse, parse_job
from recommender.errors import InputError, ShardrecError
from recommender.files import is_disk_full, write_atomically
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import Result
from service.jobs.formats import LOG, ORDER, OUTCOME, STARTED, JobOutcome, JobRequest, take_lock
from service.jobs.tidy import drop_scratch
from service.registry.versions import Registry
from training import pipeline
from training.executors.on_ray.embedded import why_ray_was_lost
from training.failures import main_line
from training.progress import STOP, Progress
from training.read.paths import DataRoot

_CHECKPOINT_PATIENCE_SECONDS, _EXIT_PATIENCE_SECONDS = 120, 30


class Runner:
    def __init__(self, folder: Path, embedded: bool) -> None:
        self._folder, self._id, self._embedded = folder, folder.name, embedded
        self._order = JobRequest.model_validate_json((folder / ORDER).read_bytes())
        self._registry = Registry(folder.parents[1])
        self._staging = self._registry.staging(self._id)
        self.past_stopping = threading.Event()

    def outcome(self) -> JobOutcome:
        try:
            try:
                return JobOutcome(state="succeeded", result=self._run())
            finally:
                self.past_stopping.set()
        except (pipeline.StoppedError, KeyboardInterrupt):
            return JobOutcome(state="cancelled")
        except Exception as error:
            if (self._folder / STOP).exists():
                return JobOutcome(state="cancelled")
            outcome = _failure(error)
            outcome.error = why_ray_was_lost(self._folder) or outcome.error
            return outcome
        finally:
            # First, so that on a full disk there is room to say so.
            shutil.rmtree(self._staging, ignore_errors=True)
            drop_scratch(self._folder)

    def _run(self) -> Result:
        order, registry = self._order, self._registry
        # An attempt that was killed just after it published must not publish again.
        result = registry.made_by(order.name, self._id)
        if result is None:
            if order.note:
                print(order.note)
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir(parents=True)
            manifest = self._train() if order.kind == "train" else self._export()
            if order.note:
                manifest.result.notes.append(order.note)
            manifest.result.promoted = self._wins(manifest)
            self.past_stopping.set()
            result = registry.publish(self._id, manifest)
        if result.promoted:
            registry.promote(order.name, result.version)
        print(f"Published version {result.version} of {order.name}.")
        return result

    def _train(self) -> Manifest:
        order = self._order
        spec = parse_job(order.spec)
        if order.workers:
            spec = parse_job(
                order.spec | {"train": order.spec.get("train", {}) | {"workers": order.workers}}
            )
        root, parent = (
            DataRoot(Path(order.root), order.confined, self._folder.parents[1]),
            self._parent(spec.train.warm_start),
        )
        earlier = self._registry.live_then_newest(order.name)
        return pipeline.train(
            spec, root, self._folder, self._staging, parent, earlier, self._embedded
        )

    def _parent(self, wanted: int | str | None) -> Path | None:
        """`live` is settled once, so that a resumed job goes on from the same version."""
        if wanted is None:
            return None
        note = self._folder / "parent"
        version = (
            int(note.read_text()) if note.exists() else None if wanted == "live" else int(wanted)
        )
        try:
            parent = self._registry.folder(self._order.name, version)
        except InputError as error:
            raise InputError(str(error), "train.warm_start") from None
        write_atomically(note, parent.name)
        return parent

    def _export(self) -> Manifest:
        version = self._registry.folder(self._order.name, self._order.version)
        settings = parse(Export, self._order.spec)
        return pipeline.export_again(version, settings, self._folder, self._staging)

    def _wins(self, manifest: Manifest) -> bool:
        order = self._order
        if order.promote != "if_better":
            return order.promote == "always"
        try:
            if self._registry.live(order.name) is None:
                return True
        except DamagedError:
            manifest.result.notes.append("Promoted without a comparison: the pointer was damaged.")
            return True
        from training.evaluate.compare import is_better  # needs torch, which starting does not

        live, scratch = self._registry.folder(order.name), pipeline.scratch_in(self._folder)
        wins, note = is_better(self._staging, manifest.model, live, scratch)
        manifest.result.notes.append(note)
        return wins


def _failure(error: Exception) -> JobOutcome:
    if not isinstance(error, InputError):
        traceback.print_exception(error)
    if isinstance(error, ShardrecError):
        text = str(error)
    elif is_disk_full(error):
        text = "The disk is full. Make room, then resume the job."
    elif isinstance(error, MemoryError):
        text = "The job ran out of memory."
    else:
        detail = main_line(str(error))
        text = f"The job stopped on {type(error).__name__}: {detail} Its log has the details."
    return JobOutcome(state="failed", error=text, bad_input=isinstance(error, InputError))


def _watch(folder: Path, past_stopping: threading.Event) -> None:
    """Workers that are training stop by themselves, after a checkpoint. The rest is interrupted."""
    while not (folder / STOP).exists():
        time.sleep(0.2)
    deadline = time.monotonic() + _CHECKPOINT_PATIENCE_SECONDS
    while Progress.read(folder).stage == "training" and time.monotonic() < deadline:
        time.sleep(0.2)
    if not past_stopping.is_set():
        os.kill(os.getpid(), signal.SIGUSR1)  # Ray takes SIGINT and SIGTERM for itself
        if not past_stopping.wait(_EXIT_PATIENCE_SECONDS):
            os._exit(1)


def main(folder: Path, inherited_lock: int | None) -> None:
    if inherited_lock is not None:
        os.set_inheritable(inherited_lock, False)
    else:
        # The queue takes the lock for an instant whenever it looks.
        lock = next(filter(None, (take_lock(folder) or time.sleep(0.05) for _ in range(40))), None)  # type: ignore[func-returns-value]
        if lock is None or (folder / STARTED).exists():
            return
        log = os.open(folder / LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder)  # Ray puts this folder on its workers' path
    (folder / STARTED).write_text(str(os.getpid()))
    sys.stdout.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
    runner = Runner(folder, embedded=inherited_lock is not None)

    def interrupt(*_: object) -> None:
        if not runner.past_stopping.is_set():
            raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=_watch, args=(folder, runner.past_stopping), daemon=True).start()
    outcome = runner.outcome()
    write_atomically(folder / OUTCOME, outcome.model_dump_json())
    print(f"The job has {outcome.state}. {outcome.error or ''}".replace("has c", "was c").strip())
    os._exit(0)  # unloading torch and Ray takes seconds, in which the job would look unfinished


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)

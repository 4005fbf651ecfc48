"""Backs up, restores and migrates a home. All three copy one home to another.

A backup is always a home in a folder with SQLite, even if the source uses PostgreSQL or a bucket.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import sqlalchemy as sa

from recommender.errors import ConflictError, InputError, NotFoundError
from recommender.files import sync, write_atomically
from recommender.storage import s3
from recommender.storage.cache import Cache
from recommender.store.manifest import DamagedError
from service.database.connections import Database
from service.database.moving import copy_database, move_from_sqlite
from service.database.opening import mark_as_in_bucket
from service.database.tables import JOBS, buckets, jobs, models, schedules
from service.home import MIGRATED_MARK, POSTGRESQL_MARK, STORAGE_VARIABLE, Home, now
from service.jobs.places import job_folder, server_root
from service.jobs.queue import JobQueue
from service.jobs.store import JobRow, JobStore
from service.live.opening import open_log
from service.live.schema import LIVE
from service.live.settings import has_log
from service.registry.pointer import Pointer
from service.registry.versions import Registry
from service.transfer.data_files import copy_data
from training.job_folder import RECORDS, JobFolder
from training.workspace import CopiedWorkspace

_FINISHED = "backup-taken"
"""The file that a backup writes last, to mark it as complete. It holds the time."""
_RESTORING = "restoring"
"""The file that marks a restore in progress, so that an interrupted one can be repeated."""


@dataclass
class Copied:
    """The counts of what was copied, and an error message for each damaged part left out."""

    versions: int = 0
    jobs: int = 0
    data_files: int = 0
    damaged: list[str] = field(default_factory=list)


def backup(home: Home, folder: Path, data_root: Path | None) -> Copied:
    """Copy a home to a new or empty folder. Its servers may keep running."""
    if not home.bucket:
        _require_folder(home)
    if data_root and not data_root.is_dir():
        raise InputError(f"there is no folder {data_root}.", "--data-root")
    if folder.exists() and any(folder.iterdir()):
        raise ConflictError(f"{folder} is not empty. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)  # it holds users' data
    target = Home(folder)
    copied = Copied()
    store = JobStore(home)
    # Copy the jobs first, so that each job recorded as succeeded already has a version to copy.
    target_store = JobStore(target)
    with store.database.snapshot() as rows:
        copy_database(rows, target_store.database)
    _copy_job_files(home, target, store, target_store, copied)
    if home.bucket or data_root:
        roots = server_root(home, data_root or home.path), server_root(target, folder / "data")
        copied.data_files = copy_data(*roots)

    # Copying versions is slow, and they may change meanwhile. Repeat until no version or pointer
    # has changed between the start of a copy and the start of the live log's snapshot. The backup
    # is then consistent as of that snapshot.
    registry, copy = Registry(home), Registry(target)
    with closing(open_log(home, writable=False).database) as log:
        while True:
            pointers = _pointers(registry.refresh())
            copied.damaged = _copy_versions(registry, copy)
            with _snapshot_if_any(home, log) as rows:
                if pointers == _pointers(registry.refresh()):
                    # Without a write-ahead log, the file can be read on a read-only disk.
                    _write_log(
                        rows, Database(target, replace(LIVE, has_write_ahead_log=False), "rwc")
                    )
                    break
    _copy_pointers(pointers, copy, copied)
    for path in folder.rglob("*"):
        sync(path)
    write_atomically(folder / _FINISHED, now())
    sync(folder)
    return copied


def restore(folder: Path, home: Home, data_root: Path | None) -> Copied:
    """Copy a backup to an empty home. An interrupted restore can be repeated."""
    if not (folder / _FINISHED).is_file():
        raise InputError(f"{folder} is no backup, or one that was not finished.")
    source = Home(folder)
    has_data = any(folder.glob("data/*"))
    if has_data and not (home.bucket or data_root):
        raise InputError("is needed, because the backup has data files.", "--data-root")
    if home.bucket:
        s3.require_bucket(home.bucket, STORAGE_VARIABLE)
    store = JobStore(home)
    taken = (folder / _FINISHED).read_bytes()
    if home.storage.read(_RESTORING) != taken:
        _require_empty(home, store)
        home.storage.write(_RESTORING, taken)

    copied = Copied()
    if has_data:
        roots = server_root(source, folder / "data"), server_root(home, data_root or home.path)
        copied.data_files = copy_data(*roots)
    registry, copy = Registry(source), Registry(home).refresh()
    copied.damaged = _copy_versions(registry, copy)
    # Copy the live log before the pointers, so that no version is served without its erasures.
    with closing(Database(source, LIVE, "ro")) as log, _snapshot_if_any(source, log) as rows:
        _write_log(rows, Database(home, LIVE, "rwc"))
    _copy_pointers(_pointers(registry), copy, copied)
    stored = JobStore(source)
    stored.database = Database(source, JOBS, "ro")
    with stored.database.snapshot() as rows:
        copy_database(rows, store.database)
    _copy_job_files(source, home, stored, store, copied)
    home.storage.remove(_RESTORING)
    return copied


def migrate(home: Home, data_root: Path) -> Copied:
    """Move a home from its folder to its database and bucket. No server may be running."""
    if not home.bucket:
        raise InputError("is not set. It says where the home is to go.", STORAGE_VARIABLE)
    _require_folder(home)
    s3.require_bucket(home.bucket, STORAGE_VARIABLE)
    home.require_no_server()
    source = replace(home, bucket="")
    _require_unused_bucket(home)
    # Check for running jobs before moving the job database, so that a refusal changes nothing.
    queue = JobQueue(source if (home.path / POSTGRESQL_MARK).exists() else Home(home.path))
    queue.settle()
    running = queue.store.in_state("running")
    if running:
        raise ConflictError(f"Job {running[0].id} is running. Let it end, or cancel it, first.")
    store = JobStore(source)
    store.counts()  # opening it moves the jobs and the schedules
    with closing(Database(source, LIVE, "rwc")) as log:
        move_from_sqlite(source, log)
        log.make_current()

    copied = Copied(
        data_files=copy_data(*(server_root(each, data_root) for each in (source, home)))
    )
    registry, copy = Registry(source), Registry(home).refresh()
    copied.damaged = _copy_versions(registry, copy)
    _copy_pointers(_pointers(registry), copy, copied)
    _copy_job_files(source, home, store, store, copied)
    mark_as_in_bucket(home)  # last: until now, the folder is the home
    (home.path / MIGRATED_MARK).touch()
    return copied


def _require_folder(home: Home) -> None:
    if not any((home.path / name).exists() for name in ("models", JOBS.file, POSTGRESQL_MARK)):
        raise NotFoundError(f"There is no home at {home.path}. Set SHARDREC_HOME.")


def _require_unused_bucket(home: Home) -> None:
    """Raise ConflictError if the database already has jobs or models of a home in a bucket.

    A server started before the migration leaves only a bucket marker, which is removed here.
    """
    with closing(Database(home, JOBS, "rwc")) as database, database.writing() as connection:
        if connection.scalar(sa.select(buckets)):
            if any(
                connection.scalar(sa.select(sa.exists(each.select()))) for each in (jobs, models)
            ):
                raise ConflictError("This database has a home in a bucket already.")
            connection.execute(sa.delete(buckets))


def _require_empty(home: Home, store: JobStore) -> None:
    with store.database.reading() as connection:
        has_schedules = connection.scalar(sa.select(schedules.c.model).limit(1))
    with closing((log := open_log(home, writable=True)).database):
        if has_schedules or store.counts() or log.heads() or Registry(home).refresh().names():
            raise ConflictError("This home is not empty, and a restore overwrites nothing.")


@contextmanager
def _snapshot_if_any(home: Home, log: Database) -> Iterator[sa.Connection | None]:
    with ExitStack() as stack:
        yield stack.enter_context(log.snapshot()) if has_log(home) and log.exists() else None


def _write_log(rows: sa.Connection | None, target: Database) -> None:
    with closing(target):
        if rows is not None:
            copy_database(rows, target)


def _pointers(registry: Registry) -> dict[str, tuple[list[int], Pointer | None]]:
    """Return each model's version numbers, and its pointer or None if that is damaged."""
    pointers: dict[str, tuple[list[int], Pointer | None]] = {}
    for name in registry.names():
        pointer = None
        with suppress(DamagedError):
            pointer = registry.read_pointer(name)
        pointers[name] = (registry.version_numbers(name), pointer)
    return pointers


def _copy_versions(source: Registry, target: Registry) -> list[str]:
    """Copy the versions that the target lacks, and return the error of each damaged one."""
    damaged = []
    for name in source.names():
        for number in sorted(set(source.version_numbers(name)) - set(target.version_numbers(name))):
            try:
                folder = source.folder(name, number)
                _hold = source.fetch(folder, source=True)
                target.adopt(folder, source.last_number(name))
            except (DamagedError, NotFoundError, FileNotFoundError, shutil.Error) as error:
                if number in source.refresh().version_numbers(name):  # or it was deleted just now
                    if not isinstance(error, DamagedError):
                        raise
                    damaged.append(str(error))
    return damaged


def _copy_pointers(
    pointers: dict[str, tuple[list[int], Pointer | None]], target: Registry, copied: Copied
) -> None:
    for name in target.names():
        numbers, pointer = pointers.get(name, ([], Pointer()))
        for number in set(target.version_numbers(name)) - set(numbers):  # deleted meanwhile
            target.delete(name, number)
        copied.versions += len(target.version_numbers(name))
        if pointer is None:
            copied.damaged.append(f"The live pointer of {name} is damaged.")
        elif pointer.history:
            target.adopt_pointer(name, pointer)


def _copy_job_files(
    source: Home, target: Home, store: JobStore, target_store: JobStore, copied: Copied
) -> None:
    """Copy the files of the jobs in `target_store`. Requeue running jobs to start from scratch."""
    for entry in target_store.newest(2**31):
        old, new = job_folder(source, entry.id), job_folder(target, entry.id)
        for name in RECORDS:
            content = old.storage.read(name)
            if content is not None:
                new.storage.write(name, content)
        if entry.state == "running":
            new.forget_training()
            target_store.queue_again(entry)
        elif entry.state != "succeeded" and old.is_resumable():
            _copy_resumable(old, new, source, target, store, entry)
        if target.bucket:
            target_store.set_progress(entry.id, new.progress())
        copied.jobs += 1


def _copy_resumable(
    old: JobFolder, new: JobFolder, source: Home, target: Home, store: JobStore, entry: JobRow
) -> None:
    """Copy a job's prepared data and checkpoints. Drop the copy if the job resumes meanwhile."""
    try:
        target.local.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.local) as scratch:
            cache = Cache(Path(scratch))
            if source.bucket:
                with CopiedWorkspace(new.path, old.storage, cache) as workspace:
                    workspace.restore()
            elif target.bucket:
                with CopiedWorkspace(old.path, new.storage, cache) as workspace:
                    workspace.save()
            else:
                for folder in old.path.glob("*/"):
                    if not folder.is_symlink():
                        shutil.copytree(folder, new.path / folder.name, dirs_exist_ok=True)
    except Exception:
        if _is_unchanged(store, entry):
            raise
    if not _is_unchanged(store, entry):
        new.drop_resumable()


def _is_unchanged(store: JobStore, entry: JobRow) -> bool:
    now = store.get(entry.id)
    return (now.state, now.attempt) == (entry.state, entry.attempt)

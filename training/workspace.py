"""Shares a job's files among its processes, which may run on different machines.

Stages read and write plain paths in the job's folder. Where all machines see that folder, nothing
more is needed. Otherwise each process has a copy of its own, and files travel through the storage
as blobs, which never change:

- An `Index` maps each path to its blob. One process at a time owns it: the job's own process, or
  rank 0 while it trains. A saved index is what a stopped job resumes from.
- A task gets a fresh copy, and hands back the files that it has made. So a task that is lost or
  run twice leaves no trace in the job.
- Paths in arguments and results are rewritten as they are pickled.

Only subfolders are copied. `JobFolder` keeps the files at the top in the storage itself.
"""

import io
import os
import pickle
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from xxhash import xxh3_64_hexdigest

from recommender.errors import ShardrecError
from recommender.files import checksum, link_or_copy, locked
from recommender.storage.base import Storage
from recommender.storage.cache import BadCopyError, Cache, Hold, download_checked, in_parallel
from recommender.store.layout import MANIFEST

PARTITION_SUFFIX = ".partition"
"""The suffix of files that only `Workspace.fetch` downloads, so no machine holds the whole log."""
BLOBS = "blobs"
INDEX = "index.json"
_RAY_FOLDER = "ray"
_ATTACHED = "attached"


class Blob(NamedTuple):
    """A file's content in the storage, with the modification time to set on its local copies."""

    name: str
    size: int
    modified_ns: int
    checksum: str


@dataclass
class Index:
    """A job's files and folders, by relative path. This is a stored format: rename no field."""

    files: dict[str, Blob] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)

    @staticmethod
    def saved_in(storage: Storage) -> "Index":
        return TypeAdapter(Index).validate_json(storage.read(INDEX) or b"{}")


Visit = Callable[[], AbstractContextManager["Workspace"]]
"""A picklable function that opens the job's workspace in another process."""


class Workspace:
    """The workspace of a folder that all of a job's machines share, so nothing needs copying."""

    def dumps(self, value: object) -> bytes:
        """Pickle a value for another process of the job."""
        return pickle.dumps(value)

    def loads(self, pickled: bytes) -> Any:
        return pickle.loads(pickled)

    def for_tasks(self) -> Visit:
        """Return a `Visit` that opens the files as they are at this moment.

        Pickle the tasks' arguments first, because pickling may add files to the workspace.
        """
        return _visit_shared

    def for_ranks(self) -> Visit:
        """Return a `Visit` that opens the last saved files.

        Rank 0 then owns the index, until this process calls `restore`.
        """
        return _visit_shared

    def changes(self) -> Index:
        """Upload a task's new files, and return their index for the owner to `add`."""
        return Index()

    def add(self, changes: Index) -> None:
        """Add a task's new files to this workspace."""

    def fetch(self, folder: Path) -> None:
        """Make the partition files below a folder readable."""

    def hand_over(self, path: Path) -> Blob | None:
        """Upload a file, such as a rank's part of a checkpoint, for the owner to `take_over`."""
        return None

    def take_over(self, path: Path, blob: Blob | None) -> None:
        """Add a file from `hand_over` to the job. The owner may not be able to read it."""
        if not path.is_file():
            raise OSError(f"{path.name} was written where rank 0 cannot see it.")

    def save(self) -> None:
        """Save the current files as those that the job resumes from."""

    def restore(self) -> None:
        """Reset the files to those that were saved last."""


SHARED = Workspace()
_open: list["CopiedWorkspace"] = []


def _visit_shared() -> AbstractContextManager[Workspace]:
    return nullcontext(SHARED)


def workspace_of(path: Path) -> Workspace:
    """Return the open workspace that contains a path, or else the shared one."""
    return next((each for each in _open if path.is_relative_to(each.root)), SHARED)


class CopiedWorkspace(Workspace):
    """One process's copy of a job's folder. It is open within a `with` block."""

    def __init__(self, root: Path, storage: Storage, cache: Cache, attaches: bool = False) -> None:
        """Create the workspace.

        With `attaches`, a pickled path to a file or version outside `root` is copied into the
        workspace, so that other machines can read it.
        """
        self.root = root
        self._storage = storage
        self._blobs = storage.under(BLOBS)
        self._cache = cache
        self.cached = cache.blobs(root.name)
        self._attaches = attaches
        self._index = Index()
        self._by_stamp: dict[tuple[int, int, int], Blob] = {}
        """The blob of each local file, by (inode, size, mtime), which survive a rename or link."""
        self._placeholders: set[Blob] = set()
        """Blobs that are only an empty file here, so that renames and deletions apply to them."""
        self._saved: set[Blob] = set()

    def __enter__(self) -> "CopiedWorkspace":
        for folder in (self.root, self.cached):
            folder.mkdir(parents=True, exist_ok=True)
        self._holds = [Hold(self.cached), Hold(self.root)]
        _open.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.remove(self)
        self._holds.clear()

    def dumps(self, value: object) -> bytes:
        workspace = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> str | None:
                return workspace._portable(part) if isinstance(part, Path) else None

        buffer = io.BytesIO()
        Pickler(buffer).dump(value)
        return buffer.getvalue()

    def loads(self, pickled: bytes) -> Any:
        root = self.root

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, relative: str) -> Path:
                return root / relative

        return Unpickler(io.BytesIO(pickled)).load()

    def _portable(self, path: Path) -> str | None:
        """Return the path relative to the root, or None to pickle it as it is."""
        if path.is_relative_to(self.root):
            return str(path.relative_to(self.root))
        if not (self._attaches and (path.is_file() or (path / MANIFEST).is_file())):
            return None
        # Keep the last two folder names: they are a version's model name and number.
        relative = Path(_ATTACHED, xxh3_64_hexdigest(os.fsencode(path)), *path.parts[1:][-2:])
        if not (self.root / relative).exists():
            (self.root / relative).parent.mkdir(parents=True, exist_ok=True)
            copy_tree = partial(shutil.copytree, copy_function=link_or_copy)
            (copy_tree if path.is_dir() else link_or_copy)(path, self.root / relative)
        return str(relative)

    def for_tasks(self) -> Visit:
        before = set(self._index.files.values())
        self._push()
        self._discard(before - self._saved)
        return partial(_visit, self.root.name, self._storage, self._cache, self._index)

    def for_ranks(self) -> Visit:
        self.save()
        return partial(_visit, self.root.name, self._storage, self._cache, None)

    def changes(self) -> Index:
        before = self._index
        self._push()
        files = self._index.files.items()
        return Index(
            {name: blob for name, blob in files if before.files.get(name) != blob},
            sorted(set(self._index.folders) - set(before.folders)),
        )

    def add(self, changes: Index) -> None:
        self._pull(changes)
        for name, blob in changes.files.items():
            if name.endswith(PARTITION_SUFFIX):
                self._stand_in(self.root / name, blob)
        # Create a new index, because tasks that have not started yet are still sent the old one.
        self._index = Index(self._index.files | changes.files, self._index.folders)

    def fetch(self, folder: Path) -> None:
        prefix = f"{folder.relative_to(self.root)}/"
        files = self._index.files.items()
        self._link({name: blob for name, blob in files if name.startswith(prefix)})

    def hand_over(self, path: Path) -> Blob:
        blob = self._upload(path)
        path.unlink()
        return blob

    def take_over(self, path: Path, blob: Blob | None) -> None:
        assert blob is not None
        self._stand_in(path, blob)

    def save(self) -> None:
        before = self._saved | set(self._index.files.values())
        self._push()
        self._storage.write(INDEX, TypeAdapter(Index).dump_json(self._index))
        self._saved = set(self._index.files.values())
        self._discard(before)

    def restore(self) -> None:
        for folder in self._top_folders():
            shutil.rmtree(folder)
        self._by_stamp.clear()
        self._placeholders.clear()
        self.open(Index.saved_in(self._storage))
        self._saved = set(self._index.files.values())

    def open(self, index: Index) -> None:
        self._index = index
        self._pull(index)

    def _top_folders(self) -> list[Path]:
        folders = (path for path in self.root.iterdir() if path.is_dir() and not path.is_symlink())
        return [folder for folder in folders if folder.name != _RAY_FOLDER]

    def _push(self) -> None:
        """Upload the files that are new or changed, and index the folder as it is."""
        stamps: dict[str, tuple[int, int, int]] = {}
        folders = []
        for top in self._top_folders():
            for parent, _, names in os.walk(top):
                folder = os.path.relpath(parent, self.root)
                folders.append(folder)
                stamps |= {f"{folder}/{name}": _stamp(f"{parent}/{name}") for name in names}
        new = {stamp: name for name, stamp in stamps.items() if stamp not in self._by_stamp}
        blobs = in_parallel(self._upload, (self.root / name for name in new.values()))
        known = self._by_stamp | dict(zip(new, blobs, strict=True))
        self._by_stamp = {stamp: known[stamp] for stamp in stamps.values()}
        self._index = Index({name: known[stamp] for name, stamp in stamps.items()}, folders)

    def _upload(self, path: Path) -> Blob:
        status = path.stat()
        blob = Blob(uuid.uuid4().hex, status.st_size, status.st_mtime_ns, checksum(path))
        self._blobs.upload(blob.name, path)
        link_or_copy(path, self.cached / blob.name)
        return blob

    def _discard(self, blobs: set[Blob]) -> None:
        """Delete the given blobs from the storage and the cache, unless the index lists them."""
        names = [blob.name for blob in blobs - set(self._index.files.values())]
        self._blobs.remove(*names)
        for name in names:
            (self.cached / name).unlink(missing_ok=True)
        self._cache.trim()

    def _pull(self, index: Index) -> None:
        for folder in index.folders:
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        files = index.files.items()
        self._link({name: blob for name, blob in files if not name.endswith(PARTITION_SUFFIX)})

    def _link(self, files: Mapping[str, Blob]) -> None:
        def link(name: str) -> None:
            blob, path = files[name], self.root / name
            is_here = path.exists() and self._by_stamp.get(_stamp(path)) == blob
            if is_here and blob not in self._placeholders:
                return
            cached = self.cached / blob.name
            # Tasks on one machine need the same blobs at the same time. The lock lets only one of
            # them download each blob.
            with locked(self.cached / f".lock-{blob.name[:2]}"):
                with suppress(FileNotFoundError):
                    if _stamp(cached)[1:] == (blob.size, blob.modified_ns):
                        link_or_copy(cached, path)
                        self._by_stamp[_stamp(path)] = blob
                        return
                download_checked(self._blobs, blob.name, path, blob.checksum)
                os.utime(path, ns=(blob.modified_ns, blob.modified_ns))
                link_or_copy(path, cached)
                self._by_stamp[_stamp(path)] = blob

        self.cached.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied
        try:
            in_parallel(link, files)
        except BadCopyError as error:
            raise ShardrecError(f"A file of the job is damaged: the blob {error}.") from None
        except FileNotFoundError:
            raise ShardrecError("A file of the job is missing from the store.") from None
        self._placeholders -= set(files.values())

    def _stand_in(self, path: Path, blob: Blob) -> None:
        path.unlink(missing_ok=True)
        path.touch()
        os.utime(path, ns=(blob.modified_ns, blob.modified_ns))
        self._by_stamp[_stamp(path)] = blob
        self._placeholders.add(blob)


def _stamp(path: Path | str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _visit(job: str, storage: Storage, cache: Cache, index: Index | None) -> Iterator[Workspace]:
    """Yield a fresh copy of the files of an index, or of the saved one."""
    folder = cache.path / "tasks" / uuid.uuid4().hex
    folder.mkdir(parents=True)
    hold = Hold(folder)
    try:
        with CopiedWorkspace(folder / job, storage, cache) as workspace:
            if index is None:
                workspace.restore()
            else:
                workspace.open(index)
            yield workspace
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        hold.release()
        cache.trim()

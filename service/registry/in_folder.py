"""Stores versions in the models folder, which is the only part of the home that a replica needs."""

import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from recommender.files import locked, sync, write_atomically
from recommender.storage.cache import Hold
from recommender.store.layout import MANIFEST
from recommender.store.manifest import make_read_only
from service.home import Home

POINTER = "live"
LAST = "last"
_COPY_SECONDS = 86400


class FolderVersions:
    """The folder backend of `Registry`. `BucketVersions` has the same methods.

    A model's folder holds a folder for each version, the live pointer, and the highest version
    number so far. Every change is made under the model's lock.
    """

    def __init__(self, home: Home) -> None:
        self._root = home.path / "models"

    def refresh(self) -> None:
        """Do nothing: the folder is always current."""

    def fetch(self, version: Path, source: bool) -> Hold | None:
        """Do nothing: all files are already local."""
        return None

    def tidy(self) -> None:
        for leftover in self._root.glob(".trash/*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for copy in self._root.glob(".staging/copy-*"):  # a crash may have left one
            with suppress(FileNotFoundError):
                if time.time() - copy.stat().st_ctime > _COPY_SECONDS:
                    shutil.rmtree(copy, ignore_errors=True)

    def staging(self, job: str) -> Path:
        """Return a folder beside the versions, so that publishing is a rename."""
        return self._root / ".staging" / job

    def new_location(self, name: str, staged: Path) -> str:
        """Return where the files of a new version go, for `upload` and `add`."""
        return str(staged)

    def upload(self, location: str, staged: Path, files: Iterable[str]) -> None:
        """Do nothing: the staged files are already in place."""

    def lock(self, name: str) -> AbstractContextManager[object]:
        (self._root / name).mkdir(parents=True, exist_ok=True)
        return locked(self._root / name / ".lock")

    def add(self, name: str, number: int, last: int, location: str, manifest: str) -> None:
        staged = Path(location)
        _write_manifest(staged, manifest)
        # Record the number first, so that a crash may skip a number but never reuses one.
        write_atomically(self._root / name / LAST, str(last))
        staged.rename(self._root / name / str(number))
        sync(self._root / name)

    def set_pointer(self, name: str, pointer: str) -> None:
        write_atomically(self._root / name / POINTER, pointer)

    def set_manifest(self, name: str, number: int, manifest: str) -> None:
        _write_manifest(self._root / name / str(number), manifest)

    def remove(self, name: str, number: int) -> None:
        """Move a version to the trash, so no reader sees half of it. `tidy` frees the space."""
        (self._root / ".trash").mkdir(exist_ok=True)
        (self._root / name / str(number)).rename(self._root / ".trash" / uuid.uuid4().hex)


def _write_manifest(folder: Path, text: str) -> None:
    write_atomically(folder / MANIFEST, text)
    make_read_only(folder / MANIFEST)
    sync(folder)

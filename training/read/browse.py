"""Lists one folder of a data root, for someone who is choosing files."""

import heapq
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath

from recommender.errors import InputError, NotFoundError, quoted
from training.read.paths import DataRoot
from training.read.patterns import is_clutter

MAX_ENTRIES = 1000


@dataclass(frozen=True)
class FolderEntry:
    """A file, or a folder, which has no `bytes`."""

    path: str
    bytes: int | None
    modified: str


@dataclass(frozen=True)
class FolderListing:
    """The first entries by name, and whether there are more."""

    entries: list[FolderEntry]
    more: bool


def list_folder(root: DataRoot, folder: str) -> FolderListing:
    """It has only what a job may read."""
    if not folder.isprintable() or folder.startswith("/"):
        raise InputError(f"{quoted(folder)} must be a relative path.", "folder")
    real = root.inside(root.folder / folder, folder, "folder")
    try:
        names = [name for name in os.listdir(real) if name.isprintable() and not is_clutter(name)]
    except OSError as error:
        raise NotFoundError(f"cannot list {quoted(folder)}: {error.strerror}.", "folder") from None
    first_names = heapq.nsmallest(MAX_ENTRIES, names, key=str.casefold)
    entries = [_entry(root, str(PurePosixPath(folder, name))) for name in first_names]
    return FolderListing([entry for entry in entries if entry], len(names) > MAX_ENTRIES)


def _entry(root: DataRoot, path: str) -> FolderEntry | None:
    """Return None for a broken link, and for what a job may not read."""
    try:
        real = root.inside(root.folder / path, path, "folder")
        status = real.stat()
        if not real.is_dir():
            root.data_file(real, path, "folder")
    except (InputError, OSError):
        return None
    modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="seconds")
    return FolderEntry(path, None if real.is_dir() else status.st_size, modified)

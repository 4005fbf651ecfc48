"""Lists one folder of a data root, for someone who is choosing files."""

import heapq
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import PurePosixPath

from recommender.errors import InputError, NotFoundError, quoted
from recommender.storage import s3
from training.read.data_names import is_data_name
from training.read.paths import DataRoot
from training.read.patterns import is_clutter

MAX_ENTRIES = 1000


@dataclass(frozen=True)
class FolderEntry:
    """A file, or a folder, which has no `bytes`."""

    path: str
    bytes: int | None
    modified: str
    """Empty for a folder in a bucket, which has no time."""


@dataclass(frozen=True)
class FolderListing:
    """The first entries by name, and whether there are more."""

    entries: list[FolderEntry]
    more: bool


def list_folder(root: DataRoot, folder: str) -> FolderListing:
    """List the subfolders and files in `folder` that a job may read."""
    if not folder.isprintable() or folder.startswith("/"):
        raise InputError(f"{quoted(folder)} must be a relative path.", "folder")
    if root.bucket:
        return _list_objects(root, folder)
    real = root.inside(root.folder / folder, folder, "folder")
    try:
        names = [name for name in os.listdir(real) if name.isprintable() and not is_clutter(name)]
    except OSError as error:
        raise NotFoundError(f"cannot list {quoted(folder)}: {error.strerror}.", "folder") from None
    first_names = heapq.nsmallest(MAX_ENTRIES, names, key=str.casefold)
    entries = [_entry(root, str(PurePosixPath(folder, name))) for name in first_names]
    return FolderListing([entry for entry in entries if entry], len(names) > MAX_ENTRIES)


def _list_objects(root: DataRoot, folder: str) -> FolderListing:
    listed = list(islice(s3.listing(root.object_at(folder, "folder"), False), MAX_ENTRIES + 1))
    if not listed and PurePosixPath(folder).parts:
        raise NotFoundError(f"cannot list {quoted(folder)}: there is no such folder.", "folder")
    entries = []
    for entry in sorted(listed, key=lambda each: each["Path"].casefold())[:MAX_ENTRIES]:
        path = PurePosixPath(entry["Path"].removeprefix(root.bucket))
        if is_clutter(path.name):
            continue
        if "Size" not in entry:
            entries.append(FolderEntry(str(path), None, ""))
        elif is_data_name(path):
            modified = entry["LastModified"].astimezone(UTC).isoformat(timespec="seconds")
            entries.append(FolderEntry(str(path), entry["Size"], modified))
    return FolderListing(entries, len(listed) > MAX_ENTRIES)


def _entry(root: DataRoot, path: str) -> FolderEntry | None:
    """Return the path's entry, or None for a broken link or a file that a job may not read."""
    try:
        real = root.inside(root.folder / path, path, "folder")
        status = real.stat()
        if not real.is_dir():
            root.data_file(real, path, "folder")
    except (InputError, OSError):
        return None
    modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="seconds")
    return FolderEntry(path, None if real.is_dir() else status.st_size, modified)

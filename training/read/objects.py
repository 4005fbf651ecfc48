"""Data files in S3, or in any store that speaks its protocol."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from recommender.errors import InputError, quoted
from recommender.storage import s3
from recommender.storage.cache import in_parallel
from training.read.datafile import DataFile, ReadAt, hive_partitions
from training.read.lakehouse import current_files
from training.read.patterns import has_wildcard, selects

MAX_OBJECTS = 100_000
MODIFIED = "shardrec-modified"
"""The metadata key under which a copy keeps its original's modification time, in epoch seconds."""


@dataclass(kw_only=True)
class ObjectFile(DataFile):
    """An S3 object. It is read by range requests, so a broken request repeats only its range."""

    path: str
    etag: str

    @staticmethod
    def at(path: str, root: str = "") -> ObjectFile:
        """Look up the object at `path`. With a `root` (`bucket/folder/`), its name is relative."""
        found = s3.head(path)
        name = path.removeprefix(root) if root else s3.SCHEME + path
        if found is None:
            raise InputError(f"{name} was removed just now.")
        return ObjectFile(
            name=name,
            size=found["ContentLength"],
            identity=s3.SCHEME + path,
            modified=float(found["Metadata"].get(MODIFIED) or found["LastModified"].timestamp()),
            partitions=hive_partitions(path.removeprefix(root)),
            path=path,
            etag=found["ETag"],
        )

    @contextmanager
    def _reader(self) -> Iterator[ReadAt]:
        yield self._read_at

    def _read_at(self, offset: int, length: int) -> bytes:
        span = f"bytes={offset}-{offset + length - 1}"
        try:
            content = s3.read(self.path, Range=span, IfMatch=self.etag)
        except FileNotFoundError:
            raise self.changed() from None
        if len(content) != length:
            raise self.damaged()
        return content


def list_objects(path: str, key: str, root: str = "") -> list[DataFile]:
    """Return the objects that a name, folder or glob matches, sorted as local files would be."""
    open_object = partial(ObjectFile.at, root=root)
    if "/" in path and s3.head(path):
        return [open_object(path)]
    folder = "/".join(takewhile(lambda part: not has_wildcard(part), path.split("/")))
    paths = []
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for entry in s3.listing(folder):
        if selects(path, entry["Path"]):
            paths.append(entry["Path"])
        if len(paths) > MAX_OBJECTS:
            given = path.removeprefix(root) if root else s3.SCHEME + path
            raise InputError(f"{quoted(given)} names more than {MAX_OBJECTS:,} objects.", key)
        parent = entry["Path"]
        while parent != folder:
            parent, _, name = parent.rpartition("/")
            names[parent][name] = None

    def names_in(name: str) -> list[str]:
        """List a folder.

        A table's log may lie above the listed partition folder, where the credentials may not allow
        listing.
        """
        if "/" in name and name.startswith(root) and not name.startswith(f"{folder}/"):
            with suppress(s3.RefusedError):
                return [each["Path"].rpartition("/")[2] for each in s3.listing(name, False)]
        return list(names.get(name, ()))

    paths = current_files(paths, path, names_in, open_object)
    return list(in_parallel(open_object, sorted(paths, key=lambda each: each.split("/"))))

"""Copies the files of a data root, and tracks which of them an upload may replace."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from recommender.errors import InputError
from recommender.files import replacing, sync, write_atomically
from recommender.storage import s3
from recommender.storage.bucket import BucketStorage
from training.read.objects import MODIFIED, ObjectFile
from training.read.paths import DataRoot

UPLOADED = "shardrec-uploaded"
"""The metadata key that marks an object as created by an upload."""


def receipt_of(root: DataRoot, file: Path) -> Path:
    """Return the path of the receipt that records an uploaded file's size and mtime."""
    assert root.private is not None
    return root.private / "uploads" / xxh3_128_hexdigest(os.fsencode(file))


def is_as_uploaded(root: DataRoot, file: Path) -> bool:
    receipt = receipt_of(root, file)
    return receipt.exists() and receipt.read_text() == _stamp(file)


def write_receipt(root: DataRoot, file: Path) -> None:
    receipt_of(root, file).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(receipt_of(root, file), _stamp(file))


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def copy_data(source: DataRoot, target: DataRoot) -> int:
    """Copy the files that jobs may read, except those that the target has. Return the count.

    Each copy keeps its modification time, which decides whether a side table or a live field wins.
    It is marked as uploaded, so that a nightly upload can still replace it.
    """
    count = 0
    for name, file, modified in _files(source, skipped=target.private):
        if target.bucket:
            path = target.object_at(name, "--data-root")
            if s3.head(path) is None:
                with file.open("rb") as content:
                    s3.upload(content, path, {UPLOADED: "yes", MODIFIED: repr(modified)})
                count += 1
        elif not (copy := target.folder.resolve() / name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as unfinished:
                shutil.copyfile(file, unfinished)
                os.utime(unfinished, (modified, modified))
                sync(unfinished)
            write_receipt(target, copy)
            count += 1
    return count


def _files(root: DataRoot, skipped: Path | None) -> Iterator[tuple[str, Path, float]]:
    """Yield each file's name, a local path that is valid until the next one, and its mtime."""
    if root.bucket:
        storage = BucketStorage(root.bucket.removesuffix("/"))
        for entry in s3.listing(storage.path):
            name = entry["Path"].removeprefix(root.bucket)
            try:
                path = root.object_at(name, "")
            except InputError:  # no job may read it
                continue
            with tempfile.NamedTemporaryFile() as copy:
                storage.download(name, Path(copy.name))
                yield name, Path(copy.name), ObjectFile.at(path).modified
        return

    def walk(name: Path, above: frozenset[Path]) -> Iterator[tuple[str, Path, float]]:
        """Yield the files under `name`, following links as a job does. `above` breaks cycles."""
        try:
            real = root.inside(root.folder / name, "", "")
            if real.is_file():
                root.data_file(real, "", "")
        except InputError:  # no job may read it
            return
        if real.is_file():
            yield name.as_posix(), real, real.stat().st_mtime
        elif real.is_dir() and real not in above and real != skipped:
            for entry in sorted(os.listdir(real)):
                if not entry.startswith("."):
                    yield from walk(name / entry, above | {real})

    yield from walk(Path(), frozenset())

"""Stores versions' files in a bucket, and their manifests and live pointers in the database.

A version's files are uploaded to a unique location, and one transaction then publishes it. Each
machine mirrors the database in a local models folder, which `Registry` reads like any other. So
requests wait for neither the database nor the bucket, and keep working when both are down.
"""

import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from recommender.errors import ShardrecError, UnavailableError
from recommender.files import checksum, locked, write_atomically
from recommender.storage.cache import BadCopyError, Hold, download_checked, in_parallel
from recommender.store import layout
from recommender.store.manifest import Manifest, damaged, make_read_only
from service.database.connections import Database
from service.database.tables import JOBS, models, versions
from service.home import Home
from service.registry.in_folder import LAST, POINTER

_REVISION = ".revision"
_UPLOAD_SECONDS = 86400  # an upload that is unpublished after this long is abandoned


class BucketVersions:
    """The bucket backend of `Registry`. It has the same methods as `FolderVersions`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._root = home.local / "models"
        self._storage = home.storage.under("versions")
        self._database = Database(home, JOBS, "rwc")

    def refresh(self) -> None:
        """Bring the mirror up to date. While nothing changes, this is one small query."""
        if not self._database.is_current():
            return
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(models.c.model, models.c.revision))
            revisions = dict(rows.all())
        for name in {*revisions, *(path.name for path in self._root.glob("[!.]*"))}:
            if revisions.get(name) != _text(self._root / name / _REVISION):
                self._root.mkdir(parents=True, exist_ok=True)
                # Read the rows under the lock, so that a slow process cannot write stale ones.
                with locked(self._root / ".mirror-lock"):
                    self._mirror(name)

    def _mirror(self, name: str) -> None:
        with self._database.snapshot() as connection:
            model = connection.execute(sa.select(models).filter_by(model=name)).one_or_none()
            stored = sa.select(versions).filter_by(model=name).where(versions.c.number > 0)
            manifests = {str(row.number): row.manifest for row in connection.execute(stored)}
        folder = visible = self._root / name
        if model is None:
            shutil.rmtree(folder, ignore_errors=True)
            return
        if not visible.exists():
            # Build a new model's folder aside, or a request could find versions but no pointer.
            folder = self._root / ".new"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        # Add versions, then move the pointer, then remove versions. That way the pointer never
        # names a missing version.
        for number, manifest in manifests.items():
            if not (folder / number).exists():
                (folder / ".new").mkdir(exist_ok=True)
                write_atomically(folder / ".new" / layout.MANIFEST, manifest)
                (folder / ".new").rename(folder / number)
            _set_text(folder / number / layout.MANIFEST, manifest)
        _set_text(folder / POINTER, model.pointer)
        _set_text(folder / LAST, str(model.last))
        for version in folder.glob("[0-9]*"):
            if version.name not in manifests:
                shutil.rmtree(folder / ".old", ignore_errors=True)
                shutil.rmtree(version.rename(folder / ".old"), ignore_errors=True)
        _set_text(folder / _REVISION, model.revision)
        if folder != visible:
            folder.rename(visible)

    def fetch(self, version: Path, source: bool) -> Hold:
        """Download the files that the cache lacks or that fail their checksums, and hold them."""
        hold = Hold(version)
        files = Manifest.read(version).files
        wanted = [name for name in files if source or layout.is_for_serving(name)]
        with locked(version.parent / f".fetch-{version.name}"):
            lacking = [
                name
                for name in wanted
                if not (version / name).is_file() or checksum(version / name) != files[name]
            ]
            if not lacking:
                return hold
            with self._database.reading() as connection:
                row = _row(version.parent.name, int(version.name))
                location = connection.scalar(sa.select(versions.c.location).where(row))
            if location is None:
                raise damaged(version, "it has been deleted")

            def download(name: str) -> None:
                try:
                    download_checked(
                        self._storage.under(location), name, version / name, files[name]
                    )
                    make_read_only(version / name)
                except FileNotFoundError:
                    # As in a folder, a missing `source` file fails only the work that needs it.
                    if layout.is_for_serving(name):
                        raise damaged(version, f"{name} is missing from the store") from None

            try:
                in_parallel(download, lacking)
            except BadCopyError as error:
                raise damaged(version, str(error)) from None
        self._home.cache.trim()
        return hold

    def tidy(self) -> None:
        """Remove the files of deleted versions and of abandoned uploads.

        Only locations that the database lists are removed, so a server with the wrong database
        cannot delete another home's files.
        """
        is_old = versions.c.began < time.time() - _UPLOAD_SECONDS
        unwanted = sa.select(versions.c.location).where(versions.c.number.is_(None), is_old)
        with self._database.writing() as connection:
            locations = connection.scalars(unwanted).all()
        for location in locations:
            with suppress(UnavailableError):  # the row stays, so the next call retries
                self._storage.under(location).clear()
                with self._database.writing() as connection:
                    connection.execute(sa.delete(versions).filter_by(location=location))

    def staging(self, job: str) -> Path:
        """Return a folder inside the job's folder, where the job's tasks can reach it."""
        return self._home.local / "jobs" / job / "version"

    def new_location(self, name: str, staged: Path) -> str:
        location = f"{name}/{uuid.uuid4().hex}"
        with self._database.writing() as connection:
            row = {"location": location, "model": name, "began": time.time()}
            connection.execute(sa.insert(versions), row)
        return location

    def upload(self, location: str, staged: Path, files: Iterable[str]) -> None:
        storage = self._storage.under(location)
        in_parallel(lambda file: storage.upload(file, staged / file), files)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with self._database.lock(f"model-{name}"):
            self.refresh()
            yield

    def add(self, name: str, number: int, last: int, location: str, manifest: str) -> None:
        is_uploaded = (
            versions.c.location == location,
            versions.c.began > time.time() - _UPLOAD_SECONDS / 2,
        )
        with self._changing(name, last=last) as connection:
            publish = sa.update(versions).where(*is_uploaded)
            if not connection.execute(publish.values(number=number, manifest=manifest)).rowcount:
                raise ShardrecError("The version took more than 12 hours to upload.")

    def set_pointer(self, name: str, pointer: str) -> None:
        with self._changing(name, pointer=pointer):
            pass

    def set_manifest(self, name: str, number: int, manifest: str) -> None:
        with self._changing(name) as connection:
            connection.execute(
                sa.update(versions).where(_row(name, number)).values(manifest=manifest)
            )

    def remove(self, name: str, number: int) -> None:
        with self._changing(name) as connection:
            unwanted = {"number": None, "manifest": None, "began": 0}
            connection.execute(sa.update(versions).where(_row(name, number)).values(unwanted))

    @contextmanager
    def _changing(self, name: str, **changes: object) -> Iterator[sa.Connection]:
        """Yield a transaction that also updates the model's row, and then refresh the mirror."""
        changes["revision"] = uuid.uuid4().hex
        insert = self._database.insert(models).values({"model": name, "last": 0} | changes)
        with self._database.writing() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["model"], set_=changes))
            yield connection
        self.refresh()


def _row(name: str, number: int) -> sa.ColumnElement:
    return sa.and_(versions.c.model == name, versions.c.number == number)


def _text(path: Path) -> str | None:
    with suppress(FileNotFoundError, UnicodeError):
        return path.read_text()
    return None


def _set_text(path: Path, text: str | None) -> None:
    """Write a file, or delete it for None. Leave an equal file alone, or servers would reload."""
    if text is None:
        path.unlink(missing_ok=True)
    elif _text(path) != text:
        write_atomically(path, text)

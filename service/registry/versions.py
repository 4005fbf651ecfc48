"""The registry: immutable versions, and a pointer to each model's live one."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel
from xxhash import xxh3_64_hexdigest

from recommender.config.section import NAME_PATTERN
from recommender.errors import (
    ConflictError,
    InputError,
    NotFoundError,
    UnavailableError,
    quoted,
    suggest,
)
from recommender.storage.cache import Hold
from recommender.store.layout import MANIFEST, is_for_serving
from recommender.store.manifest import DamagedError, Manifest, damaged, seal, with_edited_result
from recommender.store.result import Result
from service.home import Home, now
from service.registry.in_folder import LAST, POINTER, FolderVersions
from service.registry.pointer import Pointer
from service.registry.traffic import Split, checked_shares

if TYPE_CHECKING:
    from service.registry.in_bucket import BucketVersions

_UPLOADS = 5  # upload rounds per version, so that endless amendments cannot block publishing


class ModelInfo(BaseModel):
    """A model: which version is live, and the result of each version."""

    name: str
    live: int | None
    split: Split | None = None
    """The traffic split that is running."""
    versions: list[Result]
    damaged: dict[str, str] = {}
    """The error for each unreadable part, by version number or `live` for the live pointer."""
    previous: int | None = None
    """The version that a rollback would go back to."""
    revision: str | None = None
    """Changes with `live`, `split` and `previous`. Send it with a change that assumes them."""


class ModelSummary(BaseModel):
    """A model's version numbers and traffic, without the result of each version."""

    name: str
    live: int | None
    split: Split | None = None
    versions: list[int]
    damaged: dict[str, str] = {}
    previous: int | None = None
    revision: str | None = None


class Registry:
    """Publishes, promotes, rolls back and deletes the versions of models.

    All reads come from a models folder and take no lock. For a home in a bucket, that folder is a
    local mirror: `refresh` updates it, and a version has only its manifest until it is fetched.
    """

    def __init__(self, home: Home) -> None:
        self.home = home
        self.root = home.local / "models"
        self._store: FolderVersions | BucketVersions = FolderVersions(home)
        self._is_blind = bool(home.bucket)  # until its mirror has been refreshed
        self._holds: list[Hold | None] = []
        if home.bucket:
            from service.registry import in_bucket  # SQLAlchemy, which takes a while

            self._store = in_bucket.BucketVersions(home)

    def refresh(self) -> Self:
        self._store.refresh()
        self._is_blind = False
        return self

    def catch_up(self) -> None:
        """Refresh to see other servers' latest changes, unless the database is unavailable."""
        with suppress(UnavailableError):
            self.refresh()

    def fetch(self, folder: Path, source: bool = False) -> Hold | None:
        """Make a version's serving files available locally, and with `source` all its files.

        The cache keeps the files for as long as the caller keeps a reference to the returned hold.
        """
        return self._store.fetch(folder, source)

    def files(self, name: str, version: int | None = None, source: bool = True) -> Path:
        """Fetch a version and return its folder, for a job or a command.

        The files stay cached for the lifetime of this registry.
        """
        folder = self.folder(name, version)
        self._holds.append(self.fetch(folder, source))
        return folder

    def tidy(self) -> None:
        self._store.tidy()

    def names(self) -> list[str]:
        folders = sorted(self.root.glob("[!.]*/"))
        return [folder.name for folder in folders if self._version_numbers(folder)]

    def folder(self, name: str, version: int | None = None) -> Path:
        """Return the folder of a version, by default the live one."""
        model = self.require(name)
        if version is None:
            version = self.live(name)
        if version is None:
            raise ConflictError(f"{name} has no live version. Promote one, or name a version.")
        if not (model / str(version)).is_dir():
            numbers = ", ".join(map(str, self._version_numbers(model)[-20:]))
            raise NotFoundError(f"{name} has no version {version}. It has {numbers}.")
        return model / str(version)

    def live(self, name: str) -> int | None:
        return self.read_pointer(name).live

    def read_pointer(self, name: str) -> Pointer:
        return Pointer.read(self.pointer(name))

    def pointer(self, name: str) -> Path:
        return self.root / name / POINTER

    def model(self, name: str) -> ModelInfo:
        self.require(name)
        return self._with_results(self._summary(name))

    def models(self) -> list[ModelInfo]:
        return [self._with_results(summary) for summary in self.summaries()]

    def summaries(self) -> list[ModelSummary]:
        return [self._summary(name) for name in self.names()]

    def _summary(self, name: str) -> ModelSummary:
        summary = ModelSummary(
            name=name, live=None, versions=self._version_numbers(self.root / name)
        )
        try:
            pointer = self.read_pointer(name)
            summary.live = pointer.live
            summary.split = pointer.split
            earlier = self._earlier(pointer.history, summary.versions)
            summary.previous = earlier[-1] if earlier else None
            state = (pointer.history, pointer.split and pointer.split.id, summary.previous)
            summary.revision = xxh3_64_hexdigest(repr(state).encode())
        except DamagedError as error:
            summary.damaged["live"] = str(error)
            summary.revision = "damaged"
        return summary

    def _with_results(self, summary: ModelSummary) -> ModelInfo:
        info = ModelInfo(**dict(summary) | {"versions": []})
        for number in summary.versions:
            try:
                info.versions.append(Manifest.read(self.root / info.name / str(number)).result)
            except DamagedError as error:
                info.damaged[str(number)] = str(error)
        return info

    def live_then_newest(self, name: str) -> list[Path]:
        """Return a model's version folders, if any: the live one first, and then newest first."""
        summary = self._summary(name)
        numbers = sorted(summary.versions, key=lambda number: (number != summary.live, -number))
        return [self.root / name / str(number) for number in numbers]

    def version(self, name: str, version: int) -> Result:
        return Manifest.read(self.folder(name, version)).result

    def version_numbers(self, name: str) -> list[int]:
        """Return a model's version numbers in ascending order."""
        return self._version_numbers(self.root / name)

    def is_newest_held(self, name: str) -> bool:
        """Return whether a version newer than the live one was held back from promotion."""
        with suppress(DamagedError):
            live = self.live(name) or 0
            for version in reversed(self.version_numbers(name)):
                if version > live and Manifest.read(self.root / name / str(version)).result.held:
                    return True
        return False

    def is_held(self, name: str, version: int) -> bool:
        """Return whether a held-back version is still stored and newer than the live one."""
        with suppress(DamagedError):
            return version in self.version_numbers(name) and version > (self.live(name) or 0)
        return False

    def in_use(self, name: str) -> set[int]:
        """Return the live version, those of a running split, and the target of a rollback."""
        versions = set(self.read_pointer(name).served_versions)
        with suppress(ConflictError):
            versions.add(self.previous(name)[-1])
        return versions

    def staging(self, job: str) -> Path:
        """Return the folder in which a job assembles its version."""
        return self._store.staging(job)

    def made_by(self, name: str, job: str) -> Result | None:
        """Return the result of the version that a job published, or None if it published none."""
        if not self._version_numbers(self.root / name):
            return None
        for result in self.model(name).versions:
            if result.job == job:
                return result
        return None

    def publish(
        self, job: str, manifest: Manifest, staged: Path, amend: Callable[[], bool] = bool
    ) -> Result:
        """Publish a `staging` folder as the model's next version, at most once per job.

        Uploading takes a while, so `amend` is called afterwards. It may change the files, and
        returns whether it did. Changed files are then uploaded again.
        """
        result = manifest.result
        name = result.name
        location = self._store.new_location(name, staged)
        sent: dict[str, str] = {}
        for uploads_left in reversed(range(_UPLOADS)):
            manifest.files = seal(staged)
            self._store.upload(location, staged, dict(manifest.files.items() - sent.items()))
            sent = manifest.files
            if not (uploads_left and amend()):
                break
        with self._store.lock(name):
            with suppress(DamagedError, IndexError):  # another attempt may have got here first
                newest = self.version(name, self.version_numbers(name)[-1])
                if newest.job == job:
                    return newest
            result.version = self.last_number(name) + 1
            result.job = job
            result.created = now()
            self._store.add(name, result.version, result.version, location, manifest.text())
        return result

    def adopt(self, version: Path, last: int) -> None:
        """Copy another home's version, keeping its number. `last` is the highest number there."""
        name, number = version.parent.name, int(version.name)
        staged = self.staging(f"copy-{uuid.uuid4().hex}")
        try:
            files = Manifest.read(version).files
            manifest = (version / MANIFEST).read_text()
            shutil.copytree(version, staged, ignore=shutil.ignore_patterns(MANIFEST, ".*"))
            checksums = seal(staged)
            for file, expected in files.items():
                # Users may have removed the `source` folders, which serving does not need.
                if checksums.get(file, None if is_for_serving(file) else expected) != expected:
                    raise damaged(version, f"{file} is missing or fails its checksum")
            location = self._store.new_location(name, staged)
            self._store.upload(location, staged, checksums)
            with self._store.lock(name):
                self._store.add(name, number, last, location, manifest)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def adopt_pointer(self, name: str, pointer: Pointer) -> None:
        with self._store.lock(name):
            self._store.set_pointer(name, pointer.text())

    def edit_results(self, name: str, text: str, edit: Callable[[Any], Any]) -> None:
        """Apply `edit` to the result in each manifest of a model that contains `text`.

        A version's other files never change.
        """
        if not self.refresh().version_numbers(name):
            return
        with self._store.lock(name):
            for folder in self.live_then_newest(name):
                with suppress(OSError, ValueError, KeyError):  # it is damaged
                    old = (folder / MANIFEST).read_text()
                    if text in old and (new := with_edited_result(old, edit)) != old:
                        self._store.set_manifest(name, int(folder.name), new)

    def check_revision(self, name: str, revision: str | None) -> None:
        """Raise ConflictError if the model's traffic has changed since it had this revision."""
        if revision is None:
            return
        self.require(name)
        if revision != self._summary(name).revision:
            message = f"the traffic of {name} has changed meanwhile, so nothing was done."
            raise ConflictError(message, "revision")

    @contextmanager
    def _changing(self, name: str, revision: str | None) -> Iterator[None]:
        self.refresh().require(name)
        with self._store.lock(name):
            self.check_revision(name, revision)
            yield

    def promote(
        self, name: str, version: int, unless_split: bool = False, revision: str | None = None
    ) -> bool:
        """Make a version live, ending any split, and return True.

        With `unless_split`, do nothing and return False if a split is running.
        """
        _hold = self.fetch(self.refresh().folder(name, version))  # outside the lock: it may be slow
        with self._changing(name, revision):
            try:
                pointer = self.read_pointer(name)
            except DamagedError:
                pointer = Pointer()
            if unless_split and pointer.split:
                return False
            history = pointer.history if pointer.live == version else [*pointer.history, version]
            self._make_live(name, pointer.with_history(history))
        return True

    def previous(self, name: str) -> list[int]:
        """Return the live pointer's history as it would be after a rollback."""
        self.require(name)
        earlier = self._earlier(self.read_pointer(name).history, self.version_numbers(name))
        if not earlier:
            raise ConflictError(f"{name} has no earlier live version to go back to.")
        return earlier

    @staticmethod
    def _earlier(history: list[int], stored: list[int]) -> list[int]:
        earlier = [number for number in history[:-1] if number in stored]
        while earlier and earlier[-1] == history[-1]:
            earlier.pop()
        return earlier

    def rollback(self, name: str, revision: str | None = None) -> None:
        self.refresh().check_revision(name, revision)
        _hold = self.fetch(self.folder(name, self.previous(name)[-1]))
        with self._changing(name, revision):
            self._make_live(name, self.read_pointer(name).with_history(self.previous(name)))

    def check_split(self, name: str, shares: Mapping[int, float]) -> dict[int, float]:
        """Validate the versions and shares of a split, and return the shares sorted by version."""
        live = Manifest.read(self.folder(name)).result
        for version in shares:
            try:
                other = self.version(name, version)
            except NotFoundError as error:
                raise InputError(str(error), f"shares.{version}") from None
            if (other.task, other.user, other.item) != (live.task, live.user, live.item):
                message = "has another task, `user` or `item` than the live version."
                raise InputError(message, f"shares.{version}")
        if live.user is None:
            raise InputError(
                f"a split assigns versions by user, and the job of {name} has no `user`.", "shares"
            )
        return checked_shares(shares)

    def split_traffic(
        self, name: str, shares: Mapping[int, float], revision: str | None = None
    ) -> None:
        with self._changing(name, revision):
            checked = self.check_split(name, shares)
            self._store.set_pointer(name, self.read_pointer(name).with_split(checked).text())

    def end_split(self, name: str, revision: str | None = None) -> None:
        with self._changing(name, revision):
            pointer = self.read_pointer(name)
            if pointer.split:
                self._store.set_pointer(name, pointer.without_split().text())

    def delete(self, name: str, version: int) -> None:
        with self._changing(name, None):
            self.folder(name, version)
            pointer = self.read_pointer(name)
            if version == pointer.live:
                raise ConflictError(f"Version {version} of {name} is live. Promote another first.")
            if pointer.split and version in pointer.split.shares:
                raise ConflictError(f"Version {version} of {name} is in a split. End that first.")
            self._store.remove(name, version)
        self.tidy()

    def _make_live(self, name: str, pointer: Pointer) -> None:
        """Verify the files of the pointer's live version, and then store the pointer."""
        folder = self.folder(name, pointer.live)
        Manifest.read(folder).verify(folder)
        self._store.set_pointer(name, pointer.text())

    def require(self, name: str) -> Path:
        """Return the model's folder. Raise NotFoundError if the model has no version."""
        if not (re.fullmatch(NAME_PATTERN, name) and self._version_numbers(self.root / name)):
            if self._is_blind:
                raise UnavailableError("The models have not been read from the database yet.")
            raise NotFoundError(f"There is no model {quoted(name)}. {suggest(name, self.names())}")
        return self.root / name

    def last_number(self, name: str) -> int:
        """Return the highest version number ever assigned to a model.

        If the file that records it is damaged, return the highest number that is still stored.
        """
        numbers = [0, *self.version_numbers(name)]
        with suppress(FileNotFoundError, ValueError):
            numbers.append(int((self.root / name / LAST).read_text()))
        return max(numbers)

    @staticmethod
    def _version_numbers(model: Path) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(model) if name.isdecimal())
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []

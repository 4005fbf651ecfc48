"""A version's manifest: its schema, components and results, and the checksum of each file."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from xxhash import xxh3_128

from recommender.config.job import JobSpec
from recommender.errors import ShardrecError
from recommender.files import checksum, sync
from recommender.store import layout
from recommender.store.formats import FORMAT_VERSION, StoredComponent, StoredSchema
from recommender.store.live_log import LogMark
from recommender.store.result import Result
from recommender.store.upgrade import RELEASED_FORMATS, upgrade


class DamagedError(ShardrecError):
    """A stored version cannot be used."""


class Manifest(BaseModel):
    """The content of `manifest.json`, upgraded to the current format."""

    format_version: int = FORMAT_VERSION
    job: dict[str, Any]
    """The job file that trained the version."""
    data: StoredSchema
    components: list[StoredComponent]
    result: Result
    live: LogMark = LogMark()
    files: dict[str, str] = {}
    """Checksums, by path within the version."""

    @cached_property
    def spec(self) -> JobSpec:
        return JobSpec.model_validate(self.job)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            stored = json.loads((folder / layout.MANIFEST).read_bytes())
            format_version = int(stored["format_version"])
            digest = stored.pop("checksum", None)
        except (OSError, ValueError, KeyError, TypeError):
            raise damaged(folder, "its manifest is unreadable") from None
        if format_version > FORMAT_VERSION:
            raise DamagedError(
                f"{_title(folder)} has format_version {format_version}, but this shardrec reads "
                f"up to {FORMAT_VERSION}. Upgrade shardrec."
            )
        if format_version not in (*RELEASED_FORMATS, FORMAT_VERSION):
            raise damaged(folder, f"no release has written its format_version {format_version}")
        if digest != _digest(stored):
            raise damaged(folder, "its manifest fails its checksum")
        return cls.model_validate(upgrade(stored))

    def text(self) -> str:
        """Return the text of `manifest.json`, including its checksum."""
        stored = self.model_dump(mode="json")
        return json.dumps(stored | {"checksum": _digest(stored)}, indent=1)

    def verify(self, folder: Path, source: bool = False) -> None:
        """Raise DamagedError if a serving file is missing or corrupt. With `source`, check all."""
        for name, expected in self.files.items():
            if source or layout.is_for_serving(name):
                if not (folder / name).is_file():
                    raise damaged(folder, f"{name} is missing")
                if checksum(folder / name) != expected:
                    raise damaged(folder, f"{name} fails its checksum")


def with_edited_result(text: str, edit: Callable[[Any], Any]) -> str:
    """Return a manifest's text with `edit` applied to its result's JSON, in the same format.

    A manifest that fails its checksum is returned unchanged.
    """
    stored = json.loads(text)
    is_intact = stored.pop("checksum") == _digest(stored)
    edited = stored | {"result": edit(stored["result"])}
    if not is_intact or edited == stored:
        return text
    return json.dumps(edited | {"checksum": _digest(edited)}, indent=1)


def seal(folder: Path) -> dict[str, str]:
    """Sync every file to disk, make it read-only, and return the checksums."""
    checksums = {}
    for path in [*sorted(folder.rglob("*")), folder]:
        sync(path)
        if path.is_file():
            make_read_only(path)
            checksums[path.relative_to(folder).as_posix()] = checksum(path)
    return checksums


def make_read_only(path: Path) -> None:
    """Remove write permission. Servers memory-map these files, so a write would affect requests."""
    with suppress(OSError):  # some shared file systems do not support permissions
        path.chmod(path.stat().st_mode & ~0o222)


def _digest(stored: object) -> str:
    return xxh3_128(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def damaged(folder: Path, reason: str) -> DamagedError:
    return DamagedError(f"{_title(folder)} is damaged: {reason}.")


def _title(folder: Path) -> str:
    return f"Version {folder.name} of {folder.parent.name}"

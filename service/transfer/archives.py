"""Packs one version as a tar archive, and unpacks it in another home."""

import json
import re
import shutil
import tarfile
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from xxhash import xxh3_64_hexdigest

from recommender.config.section import NAME_PATTERN
from recommender.errors import InputError, quoted
from recommender.store import layout
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LogMark
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import Result
from service.jobs.erasure import erase_from_staged
from service.live.log import LiveLog
from service.live.settings import EVERY_MODEL
from service.registry.versions import Registry

MAX_FILES = 10_000
MAX_MANIFEST_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20


def packed(registry: Registry, name: str, number: int) -> Iterator[bytes]:
    """Return a version's archive in blocks. Raise before the first if the version is damaged."""
    folder = registry.folder(name, number)
    hold = registry.fetch(folder, source=True)
    manifest = Manifest.read(folder)
    manifest.verify(folder, source=True)

    def blocks(_hold: object) -> Iterator[bytes]:
        for file in (layout.MANIFEST, *manifest.files):
            member = tarfile.TarInfo(file)
            member.size = (folder / file).stat().st_size
            yield member.tobuf()
            with (folder / file).open("rb") as content:
                yield from iter(lambda: content.read(_BLOCK_BYTES), b"")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    return blocks(hold)


def add_version(registry: Registry, log: LiveLog, name: str, archive: IO[bytes]) -> Result:
    """Publish an archive as the model's next version, without making it live.

    Sending the same archive again returns the same version.
    """
    staged = registry.staging(f"copy-{uuid.uuid4().hex}")
    try:
        manifest = _unpacked(archive, staged)
        result = manifest.result
        if result.name != name or not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"The archive holds a version of {quoted(result.name)}.")
        job = "copy-" + xxh3_64_hexdigest(json.dumps(manifest.files).encode())
        if earlier := registry.refresh().made_by(name, job):
            return earlier

        # Clear all references to the other home's versions and live log.
        result.notes = [note for note in result.notes if note not in result.held]
        result.notes.append(f"Copied from version {result.version} in another home.")
        result.promoted, result.held, result.parent = False, [], None
        result.against_live = result.against_live_replayed = None
        manifest.live = LogMark()

        log.inherit_erasures(name)
        if log.heads().keys() & {name, EVERY_MODEL}:
            erased = ForgottenUsers.of(log.records_after(name, 0))
            erase_from_staged(staged, manifest, erased.keys.tolist())
        result = registry.publish(job, manifest, staged)
        log.inherit_erasures(name)  # catch erasures made while the model did not exist yet
        return result
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _unpacked(archive: IO[bytes], folder: Path) -> Manifest:
    """Extract and verify an archive in `folder`. Return its manifest, and delete that file."""
    folder.mkdir(parents=True)
    names = set()
    try:
        with tarfile.open(fileobj=archive, mode="r:") as members:
            for count, member in enumerate(members):
                is_plain = member.isreg() and not member.issparse() and _stays_inside(member.name)
                is_huge = member.name == layout.MANIFEST and member.size > MAX_MANIFEST_BYTES
                if count > MAX_FILES or is_huge or not is_plain:
                    raise InputError(f"A version has no such file as {quoted(member.name)}.")
                members.extract(member, folder, set_attrs=False, filter="data")
                names.add(member.name)
        manifest = Manifest.read(folder)
        places = [component.folder or "." for component in manifest.components]
        if names != {layout.MANIFEST, *manifest.files} or not all(map(_stays_inside, places)):
            raise InputError("The archive does not hold the files that its manifest lists.")
        manifest.verify(folder, source=True)
    except DamagedError as error:
        reason = str(error).removeprefix(f"Version {folder.name} of {folder.parent.name}")
        raise InputError(f"The archive{reason}") from None
    except (tarfile.TarError, ValueError, FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InputError("The body is not a version's archive, or is cut short.") from None
    (folder / layout.MANIFEST).unlink()
    return manifest


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return len(name) < 256 and not path.is_absolute() and ".." not in path.parts

"""The interface to the files of a shardrec home, and its default implementation: a folder."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from recommender.files import replacing, write_atomically


class Storage(Protocol):
    """A store of files under relative names. Each file appears whole or not at all."""

    def under(self, name: str) -> "Storage":
        """Return the storage of one of its folders."""

    def read(self, name: str) -> bytes | None:
        """Return a small file, or None if it does not exist."""

    def write(self, name: str, content: bytes) -> None: ...

    def upload(self, name: str, path: Path) -> None: ...

    def download(self, name: str, path: Path) -> None:
        """Copy a file to the local `path`. Raise FileNotFoundError if it does not exist."""

    def remove(self, *names: str) -> None:
        """Remove these files, ignoring any that do not exist."""

    def is_empty(self) -> bool: ...

    def clear(self) -> None:
        """Remove all files."""

    # The training loop uses the methods below, because it must not wait for the network.

    def write_soon(self, name: str, content: bytes) -> None:
        """Write without waiting, and ignore a failure. `flush` waits for it."""

    def flush(self) -> None: ...

    def existed_lately(self, name: str) -> bool:
        """Return whether the file exists, without waiting. The answer may be a second old."""


@dataclass(frozen=True)
class FolderStorage:
    """The `Storage` of a folder, on this machine's disk or on a shared one."""

    path: Path

    def under(self, name: str) -> "FolderStorage":
        return FolderStorage(self.path / name)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / name, content)

    def upload(self, name: str, path: Path) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path / name) as unfinished:
            shutil.copyfile(path, unfinished)

    def download(self, name: str, path: Path) -> None:
        shutil.copyfile(self.path / name, path)

    def remove(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def is_empty(self) -> bool:
        return not any(self.path.glob("*"))

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write_soon(self, name: str, content: bytes) -> None:
        with suppress(OSError):
            write_atomically(self.path / name, content, durable=False)

    def flush(self) -> None:
        """Do nothing, because `write_soon` writes synchronously to a folder."""

    def existed_lately(self, name: str) -> bool:
        return (self.path / name).exists()

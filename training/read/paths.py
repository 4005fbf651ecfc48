"""Expands a job's paths, folders and globs into files, and keeps them inside the data root."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from recommender.errors import InputError, quoted, suggest
from training.read.datafile import DataFile

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MAX_PATH_PARTS = 64


@dataclass(frozen=True)
class DataRoot:
    """What paths are relative to. A server's root is `confined`: no path may leave it, or
    lead to a hidden file, which is where secrets such as `.env` are kept."""

    folder: Path
    confined: bool = False
    private: Path | None = None
    """The state folder. Where the root holds it, it is no part of the root."""

    def inside(self, path: Path, given: str, key: str) -> Path:
        """The path with its links followed, if it may be used. Errors name it as `given`."""
        if len(path.parts) - len(self.folder.parts) > MAX_PATH_PARTS:
            raise InputError(f"{quoted(given)} is more than {MAX_PATH_PARTS} folders deep.", key)
        real = Path(os.path.realpath(path))
        root = Path(os.path.realpath(self.folder))
        is_outside = self._is_in_state_folder(real, root) or not real.is_relative_to(root)
        if self.confined and is_outside:
            raise InputError(f"{quoted(given)} is outside the data root.", key)
        if self.confined and any(map(_is_hidden, real.relative_to(root).parts)):
            message = f"{quoted(given)} leads to a hidden file, which a server does not touch."
            raise InputError(message, key)
        return real

    def _is_in_state_folder(self, real: Path, root: Path) -> bool:
        if self.private is None:
            return False
        if root != self.private and root.is_relative_to(self.private):
            return False  # a root below the state folder holds none of its state
        return real.is_relative_to(self.private)

    def files(self, patterns: Sequence[str], key: str) -> list[DataFile]:
        """`key` is where the job file gives these patterns."""
        by_path: dict[Path, DataFile] = {}
        for pattern in patterns:
            # The one place that will open URLs.
            if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", pattern):
                raise InputError(f"{quoted(pattern)} is a URL. Download the data first.", key)
            try:
                files = list(self._expand(pattern, key))
            except OSError as error:
                raise InputError(f"cannot read {quoted(pattern)}: {error.strerror}.", key) from None
            except RecursionError:  # `**` has met a tree of folders without end
                raise InputError(f"{quoted(pattern)} reaches too many folders deep.", key) from None
            if not files:
                raise InputError(f"no file matches {quoted(pattern)}.{self._hint(pattern)}", key)
            by_path |= {file.path: file for file in files}
        return list(by_path.values())

    def _expand(self, pattern: str, key: str) -> Iterator[DataFile]:
        if "\\" in pattern and not (self.folder / pattern).exists():
            pattern = pattern.replace("\\", "/")  # a job file written on Windows
        if not self.confined:
            pattern = os.path.expanduser(pattern)
        self.inside(self.folder / pattern, pattern, key)
        names = [pattern]
        if not (self.folder / pattern).exists():
            matches = glob.glob(pattern, root_dir=self.folder, recursive=True)
            names = sorted(name for name in matches if not _is_clutter(os.path.basename(name)))
        for name in names:
            for path in self._walk(Path(name), pattern, key, frozenset()):
                real = self.inside(self.folder / path, pattern, key)
                yield DataFile(real, str(path), _hive_partitions(path))

    def _walk(self, name: Path, given: str, key: str, above: frozenset[Path]) -> Iterator[Path]:
        """The files at or below `name`. The folders `above` it end any cycle of links."""
        real = self.inside(self.folder / name, given, key)
        if real.is_file():
            yield name
        elif real.is_dir() and real not in above:
            for entry in sorted(os.listdir(real)):
                if not _is_clutter(entry):
                    yield from self._walk(name / entry, given, key, above | {real})

    def _hint(self, pattern: str) -> str:
        path = self.folder / pattern
        if path.is_dir() or not path.parent.is_dir():
            return ""
        if self.confined and not path.parent.resolve().is_relative_to(self.folder.resolve()):
            return ""
        visible = [name for name in os.listdir(path.parent) if not name.startswith(".")]
        hint = suggest(path.name, visible)
        # Offer a near miss, but never a listing of the folder.
        return f" {hint}" if hint.endswith("?") else ""


def _hive_partitions(path: Path) -> dict[str, str | None]:
    """The columns that folders such as `day=2024-01-31` give to the files in them."""
    partitions = {}
    for folder in path.parent.parts:
        if "=" in folder[1:]:
            column, value = folder.split("=", 1)
            partitions[column] = None if value == _NO_PARTITION else unquote(value)
    return partitions


def _is_hidden(name: str) -> bool:
    """Kubernetes links each visible file of a volume into a folder that starts with `..`."""
    return name.startswith(".") and not name.startswith("..")


def _is_clutter(name: str) -> bool:
    """Markers, checksums and editors' leftovers, which lie beside data but hold none."""
    return name.startswith((".", "_", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini")

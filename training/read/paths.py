"""A job's paths to the files that they name."""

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
        private = self.private and real.is_relative_to(self.private)
        if private and self.private and root != self.private and root.is_relative_to(self.private):
            private = False
        if self.confined and (private or not real.is_relative_to(root)):
            raise InputError(f"{quoted(given)} is outside the data root.", key)
        if self.confined and any(map(_is_private, real.relative_to(root).parts)):
            message = f"{quoted(given)} leads to a hidden file, which a server does not touch."
            raise InputError(message, key)
        return real

    def files(self, patterns: Sequence[str], key: str) -> list[DataFile]:
        """`key` is where the job file gives these patterns."""
        found: dict[Path, DataFile] = {}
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
            found |= {file.path: file for file in files}
        return list(found.values())

    def _expand(self, pattern: str, key: str) -> Iterator[DataFile]:
        if "\\" in pattern and not (self.folder / pattern).exists():
            pattern = pattern.replace("\\", "/")  # a job file written on Windows
        pattern = pattern if self.confined else os.path.expanduser(pattern)
        self.inside(self.folder / pattern, pattern, key)
        names = [pattern]
        if not (self.folder / pattern).exists():
            matches = glob.glob(pattern, root_dir=self.folder, recursive=True)
            names = sorted(name for name in matches if not _hidden(os.path.basename(name)))
        for name in names:
            for own in self._below(Path(name), pattern, key, frozenset()):
                pairs = (part.split("=", 1) for part in own.parent.parts if "=" in part[1:])
                partitions = {k: None if v == _NO_PARTITION else unquote(v) for k, v in pairs}
                yield DataFile(self.inside(self.folder / own, pattern, key), str(own), partitions)

    def _below(self, name: Path, given: str, key: str, above: frozenset[Path]) -> Iterator[Path]:
        real = self.inside(self.folder / name, given, key)
        if real.is_file():
            yield name
        elif real.is_dir() and real not in above:
            for entry in sorted(os.listdir(real)):
                if not _hidden(entry):
                    yield from self._below(name / entry, given, key, above | {real})

    def _hint(self, pattern: str) -> str:
        path = self.folder / pattern
        if path.is_dir() or not path.parent.is_dir():
            return ""
        if self.confined and not path.parent.resolve().is_relative_to(self.folder.resolve()):
            return ""
        visible = [name for name in os.listdir(path.parent) if not name.startswith(".")]
        hint = suggest(path.name, visible)
        return f" {hint}" if hint.endswith("?") else ""


def _is_private(name: str) -> bool:
    """Kubernetes links each visible file of a volume into a folder that starts with `..`."""
    return name.startswith(".") and not name.startswith("..")


def _hidden(name: str) -> bool:
    """Markers, checksums and editors' leftovers, which lie beside data and are none."""
    return name.startswith((".", "_", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini")

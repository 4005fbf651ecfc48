"""Expands a job's paths, folders and globs into files, and keeps them inside the data root."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from recommender.errors import InputError, quoted, suggest
from recommender.storage.s3 import SCHEME, object_path
from training.read.data_names import is_data_name
from training.read.datafile import DataFile
from training.read.lakehouse import current_files
from training.read.local import LocalFile
from training.read.objects import list_objects
from training.read.patterns import NoMatchError, is_clutter, selects

MAX_PATH_PARTS = 64
_MAX_KEY_BYTES = 768  # S3 allows 1,024 bytes, including the root's prefix


@dataclass(frozen=True)
class DataRoot:
    """The folder or bucket that a job's paths are relative to.

    A server's root is `confined`: no path may leave it or lead to a hidden file, because hidden
    files such as `.env` hold secrets.
    """

    folder: Path
    confined: bool = False
    private: Path | None = None
    """The state folder. A confined root excludes it, even if it lies inside `folder`."""
    allowed_urls: tuple[str, ...] = ()
    """The object storage prefixes that a confined root may read."""
    bucket: str = ""
    """`bucket/folder/`, for a server that keeps its data files in S3 instead of in `folder`."""

    def inside(self, path: Path, given: str, key: str) -> Path:
        """Return the path with its links resolved, or raise InputError if it may not be used.

        Error messages call the path `given`.
        """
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

    def data_file(self, path: Path, given: str, key: str) -> Path:
        """Resolve a file's path as `inside` does. A confined root also requires a data name."""
        real = self.inside(path, given, key)
        if self.confined:
            require_data_name(real, path.name, key)
        return real

    def object_at(self, name: str, key: str) -> str:
        """Return the bucket path of a relative name. Refuse hidden names and those outside it."""
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if len(parts) > MAX_PATH_PARTS or len(name.encode(errors="replace")) > _MAX_KEY_BYTES:
            raise InputError(f"{quoted(name)} is too long a path.", key)
        if name.startswith(("/", "\\")) or ".." in parts or not name.isprintable():
            raise InputError(f"{quoted(name)} is outside the data root.", key)
        if any(map(_is_hidden, parts)):
            message = f"{quoted(name)} leads to a hidden file, which a server does not touch."
            raise InputError(message, key)
        return "/".join([self.bucket.removesuffix("/"), *parts])

    def _is_in_state_folder(self, real: Path, root: Path) -> bool:
        if self.private is None:
            return False
        if root != self.private and root.is_relative_to(self.private):
            return False  # a root below the state folder holds none of its state
        return real.is_relative_to(self.private)

    def files(self, pattern: str, key: str) -> list[DataFile]:
        """Return the files that `pattern` matches. `key` is the job file key that errors name."""
        if pattern.startswith(SCHEME):
            self._require_allowed(pattern, key)
            files = list_objects(object_path(pattern, key), key)
            if not files:
                raise NoMatchError(f"no object matches {quoted(pattern)}.", key)
            return files
        refuse_other_urls(pattern, key)
        if self.bucket:
            files = list_objects(self.object_at(pattern, key), key, self.bucket)
            for file in files:
                require_data_name(PurePosixPath(file.name), PurePosixPath(file.name).name, key)
            if not files:
                raise NoMatchError(f"no file matches {quoted(pattern)}.", key)
            return files
        try:
            files = list(self._expand(pattern, key))
        except OSError as error:
            raise InputError(f"cannot read {quoted(pattern)}: {error.strerror}.", key) from None
        except RecursionError:  # `**` has met an endless tree of folders
            raise InputError(f"{quoted(pattern)} reaches too many folders deep.", key) from None
        if not files:
            raise NoMatchError(f"no file matches {quoted(pattern)}.{self._hint(pattern)}", key)
        return files

    def _require_allowed(self, url: str, key: str) -> None:
        """Raise InputError if the root is confined and `url` is under none of `allowed_urls`.

        Prefixes match whole folder names, so `s3://shop` does not allow `s3://shop-secrets`.
        """
        path = object_path(url, key) + "/"
        prefixes = tuple(object_path(prefix, key) + "/" for prefix in self.allowed_urls)
        if self.confined and not path.startswith(prefixes):
            message = f"{quoted(url)} is under no prefix that the server has in `--allow-url`."
            raise InputError(message, key)

    def _expand(self, pattern: str, key: str) -> Iterator[DataFile]:
        if "\\" in pattern and not (self.folder / pattern).exists():
            pattern = pattern.replace("\\", "/")  # a job file written on Windows
        if not self.confined:
            pattern = os.path.expanduser(pattern)
        self.inside(self.folder / pattern, pattern, key)
        names = [pattern]
        if not (self.folder / pattern).exists():
            matches = glob.glob(pattern, root_dir=self.folder, recursive=True)
            names = sorted(
                name
                for name in matches
                if selects(os.path.normpath(pattern), os.path.normpath(name))
            )
        paths = [
            str(path)
            for name in names
            for path in self._walk(Path(name), pattern, key, frozenset())
        ]

        def open_file(path: str) -> DataFile:
            return LocalFile.at(self.data_file(self.folder / path, pattern, key), path)

        if not (self.folder / pattern).is_file():
            paths = current_files(paths, str(Path(pattern)), self._names_in, open_file)
        return map(open_file, paths)

    def _names_in(self, folder: str) -> list[str]:
        """List a folder. The list is empty if it is missing or lies outside a confined root."""
        path = self.folder / folder
        if not path.is_dir() or (
            self.confined and not path.resolve().is_relative_to(self.folder.resolve())
        ):
            return []
        return os.listdir(path)

    def _walk(self, name: Path, given: str, key: str, above: frozenset[Path]) -> Iterator[Path]:
        """Yield the files at or below `name`. `above` holds its ancestors, to stop link cycles."""
        real = self.inside(self.folder / name, given, key)
        if real.is_file():
            yield name
        elif real.is_dir() and real not in above:
            for entry in sorted(os.listdir(real)):
                if not is_clutter(entry):
                    yield from self._walk(name / entry, given, key, above | {real})

    def _hint(self, pattern: str) -> str:
        path = self.folder / pattern
        if path.is_dir() or not path.parent.is_dir():
            return ""
        if self.confined and not path.parent.resolve().is_relative_to(self.folder.resolve()):
            return ""
        visible = [name for name in os.listdir(path.parent) if not name.startswith(".")]
        if self.confined:
            visible = [
                name
                for name in visible
                if is_data_name(Path(name)) or (path.parent / name).is_dir()
            ]
        hint = suggest(path.name, visible)
        # Offer a near miss, but never a listing of the folder.
        return f" {hint}" if hint.endswith("?") else ""


def require_data_name(path: PurePath, given: str, key: str) -> None:
    if not is_data_name(path):
        raise InputError(
            f"{quoted(given)} is not named like a data file, and a server uses only "
            "data files. If it is one, give it a name such as orders.csv.",
            key,
        )


def _is_hidden(name: str) -> bool:
    """Return whether the name is hidden.

    Names that start with `..` are exempt: Kubernetes links each visible file of a volume into such
    a folder.
    """
    return name.startswith(".") and not name.startswith("..")


def refuse_other_urls(pattern: str, key: str) -> None:
    """Raise InputError if `pattern` is a URL. The caller has already handled `s3://`.

    The message omits the URL, since it may hold a password or a signature.
    """
    scheme = re.match(r"[A-Za-z][A-Za-z0-9+.-]{1,30}://", pattern)
    if scheme is None:
        return
    advice = "Download the data first, or name an s3:// address."
    if scheme[0].startswith(("postgres", "sqlite")):
        advice = "Write `{sql: ..., connection: NAME}`, with the URL in SHARDREC_CONNECTION_NAME."
    raise InputError(f"is a URL that starts with {scheme[0]}. {advice}", key)

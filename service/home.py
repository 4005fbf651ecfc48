"""The home: the folder, and the optional database and bucket, that hold a deployment's state."""

import os
import socket
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from recommender.errors import ConflictError, InputError, UnavailableError
from recommender.storage.base import FolderStorage, Storage
from recommender.storage.bucket import BucketStorage
from recommender.storage.cache import Cache, is_held, limit_bytes
from recommender.storage.s3 import object_path, require_prefix

DATABASE_VARIABLE = "SHARDREC_DATABASE_URL"
PASSWORD_FILE_VARIABLE = "SHARDREC_DATABASE_PASSWORD_FILE"
STORAGE_VARIABLE = "SHARDREC_STORAGE_URL"
POSTGRESQL_MARK = "live.postgresql"
MIGRATED_MARK = "migrated"


class DatabaseAwayError(UnavailableError):
    """The database is unavailable for reading or writing."""


@dataclass(frozen=True)
class Home:
    """The location of all state: by default one folder. With a bucket, the folder is a cache."""

    path: Path
    database_url: str = field(default="", repr=False)
    """The PostgreSQL URL, or empty to use SQLite files in the folder."""
    bucket: str = ""
    """The storage location as `bucket/prefix`, or empty to keep all files in the folder."""

    @staticmethod
    def at(path: Path | None = None) -> "Home":
        """Return the home that the environment describes. `path` overrides SHARDREC_HOME."""
        path = path or Path(os.environ.get("SHARDREC_HOME") or ".shardrec").expanduser().resolve()
        database_url = os.environ.get(DATABASE_VARIABLE, "").strip()
        storage_url = os.environ.get(STORAGE_VARIABLE, "").strip()
        if not storage_url:
            if os.path.exists(path / MIGRATED_MARK):  # the models left in this folder are stale
                raise InputError(f"is not set, but {path} has moved to a bucket.", STORAGE_VARIABLE)
            return Home(path, database_url)
        require_prefix(storage_url, STORAGE_VARIABLE)
        limit_bytes()
        if not database_url:
            raise InputError(f"is not set, and {STORAGE_VARIABLE} needs it.", DATABASE_VARIABLE)
        return Home(path, database_url, object_path(storage_url, STORAGE_VARIABLE))

    @property
    def storage(self) -> Storage:
        return BucketStorage(self.bucket) if self.bucket else FolderStorage(self.path)

    @property
    def local(self) -> Path:
        """The local folder that holds `models` and `jobs`.

        With a bucket it is a subfolder, so that the cache cannot overwrite a home at `path`.
        """
        return self.path / "cache" if self.bucket else self.path

    @property
    def cache(self) -> Cache:
        return Cache(self.path / "cache")

    @property
    def machine(self) -> str:
        """A name that distinguishes this folder from others that use the same database."""
        return f"{socket.gethostname()}:{self.path}" if self.bucket else str(self.path)

    def require_no_server(self) -> None:
        """Raise ConflictError if a server is running on this folder. Each has a `Hold` on it."""
        if is_held(self.path):
            raise ConflictError(
                f"A server is using {self.path}, whose data would move. Stop it first."
            )

    def require_url_if_marked(self) -> None:
        """Raise InputError if this home has moved to PostgreSQL but the database URL is unset.

        Without its live data, hidden items would silently be recommended again and jobs would train
        on erased users.
        """
        if (self.path / POSTGRESQL_MARK).exists() and not self.database_url:
            raise InputError(
                "is not set, but this home's live data and jobs are in PostgreSQL. To do without "
                f"them, remove {self.path / POSTGRESQL_MARK}.",
                DATABASE_VARIABLE,
            )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def file_stamp(path: Path | str) -> tuple[int, int] | None:
    """Return (inode, mtime), to detect a replaced or modified file, or None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns

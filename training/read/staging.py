"""Turns a job's sources into files that can be read in place, any number of times.

Plain files and S3 objects need no work. An archive's members, a workbook's sheets and a query's
rows are first copied to a scratch folder.
"""

import re
import tempfile
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from recommender.config.job import Query
from recommender.errors import InputError
from training.read.archives import is_archive, unpack
from training.read.datafile import DataFile
from training.read.local import LocalFile
from training.read.paths import DataRoot
from training.read.patterns import NoMatchError
from training.read.sql import Snapshot
from training.read.workbooks import choose_sheets, copy_sheets, is_workbook

# A path may continue inside a file, as `export.zip/orders.csv` and `shop.xlsx/Orders` do.
_CONTAINER_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.\w+|xls[xmb]?|ods)/", re.IGNORECASE)
_CHECKED_BYTES = 16 << 20


def is_path_into_file(path: str) -> bool:
    return _CONTAINER_SUFFIX.search(path) is not None


class _TooLargeToCheckError(Exception):
    """Raised when unpacking would take too long for the checks at job submission."""


class Staging:
    """A context manager that makes the scratch copies, and deletes them on exit."""

    def __init__(
        self, root: DataRoot, scratch: Path | None = None, query_rows: int | None = None
    ) -> None:
        """Keep copies under `scratch`, or by default in the system's temporary folder.

        At most `query_rows` rows of each query are copied.
        """
        self.root = root
        self._scratch = scratch
        self._query_rows = query_rows
        self._folders = ExitStack()
        self._snapshots: dict[str, Snapshot] = {}
        self._unpacked_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end_snapshots()
        self._folders.close()

    def end_snapshots(self) -> None:
        """End the open transactions. Until then, queries on a connection share one snapshot."""
        while self._snapshots:
            _, snapshot = self._snapshots.popitem()
            snapshot.close()

    def files(
        self,
        sources: Sequence[str | Query],
        key: str,
        sheets: Sequence[str] = (),
        expected: Collection[str] = (),
    ) -> list[DataFile]:
        """Return the distinct files of `sources`, staging those that need it.

        `key` is the job file key that errors name. Without `sheets`, the `expected` columns choose
        a workbook's sheet.
        """
        by_identity: dict[Hashable, DataFile] = {}
        for source in sources:
            if isinstance(source, Query):
                files = [self._copy_query(source, key)]
            else:
                containers, inner = self._listed(source, key)
                files = [
                    file
                    for container in containers
                    for file in self._contents(container, inner, sheets, expected)
                ]
            by_identity |= {file.identity: file for file in files}
        return list(by_identity.values())

    def _listed(self, pattern: str, key: str) -> tuple[list[DataFile], str]:
        """Return the matching files, and the part of the pattern that points inside them."""
        try:
            return self.root.files(pattern, key), ""
        except NoMatchError:
            suffix = _CONTAINER_SUFFIX.search(pattern)
            if suffix is None:
                raise
        return self.root.files(pattern[: suffix.end() - 1], key), pattern[suffix.end() :]

    def _contents(
        self, file: DataFile, inner: str, sheets: Sequence[str], expected: Collection[str]
    ) -> list[DataFile]:
        if is_workbook(file):
            return self._sheets(file, [inner] if inner else sheets, expected)
        if not is_archive(file):
            if inner:
                raise InputError(f"{file.name} is neither an archive nor a workbook.")
            return [file]
        contents = []
        for member in unpack(file, inner, self._folder_for(file)):
            if is_workbook(member):
                contents += self._sheets(member, sheets, expected)
            elif is_archive(member):
                raise InputError(f"{member.name} is an archive in an archive. Unpack it first.")
            else:
                contents.append(member)
        return contents

    def _sheets(
        self, workbook: DataFile, wanted: Sequence[str], expected: Collection[str]
    ) -> list[DataFile]:
        sheets = copy_sheets(workbook, wanted, self._folder_for(workbook))
        return sheets if wanted else choose_sheets(sheets, expected)

    def _copy_query(self, query: Query, key: str) -> DataFile:
        name = query.connection.casefold()
        if name not in self._snapshots:
            self._snapshots[name] = Snapshot(query.connection, key, self._query_rows)
        path = self._new_folder() / "rows.arrow"
        self._snapshots[name].copy(query, key, path)
        file = LocalFile.at(path, f"the query of {key}")
        return replace(file, identity=(name, query.sql), modified=self._snapshots[name].taken_at)

    def _folder_for(self, container: DataFile) -> Path:
        self._unpacked_bytes += container.size
        if self._query_rows == 0 and self._unpacked_bytes > _CHECKED_BYTES:
            raise _TooLargeToCheckError
        return self._new_folder()

    def _new_folder(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="shardrec-data-", dir=self._scratch)
        return Path(self._folders.enter_context(folder))


@contextmanager
def headers_only(root: DataRoot) -> Iterator[Staging]:
    """Yield a Staging for the checks at job submission, which copies no rows of a query.

    Once archives and workbooks total more than 16 MiB, the `with` block ends silently and the
    remaining checks are left to the job.
    """
    with Staging(root, query_rows=0) as staging, suppress(_TooLargeToCheckError):
        yield staging

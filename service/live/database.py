"""Connections to the live log's database. All that SQLite and PostgreSQL differ in is here."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import orjson
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from recommender.errors import InputError, ShardrecError
from service.home import locked
from service.live import tables
from service.live.settings import (
    PASSWORD_FILE_VARIABLE,
    SQLITE_FILE,
    URL_VARIABLE,
    DatabaseAwayError,
)
from service.live.upgrade import upgrade

Mode = Literal["ro", "rw", "rwc"]  # as SQLite names them: read, also write, also create
_BUSY_SECONDS = 8
_CHECKPOINT_MILLISECONDS = 50  # for which one attempt may hold up writers
# For each write. A client that vanishes in mid-transaction would keep its model's lock for good.
_POSTGRESQL_TIMEOUTS = (
    "SET LOCAL lock_timeout = '4s'; SET LOCAL idle_in_transaction_session_timeout = '15s'"
)
# Unless the URL has its own. Without them, a host that vanishes is waited for a quarter of an hour.
_LIBPQ_TIMEOUTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


class LiveDatabase:
    """Any failure of the database is a `DatabaseAwayError`, and the next call connects anew."""

    def __init__(self, home: Path, url: str, mode: Mode) -> None:
        self._home = home
        self._file = None if url else home / SQLITE_FILE
        self._engine = _postgresql(url) if url else _sqlite(home / SQLITE_FILE, mode)
        self._mode = mode
        self._schema_version = 0
        self._has_remnants = True  # a process may have ended just after an erasure
        # SQLite takes one writer at a time, and those that it turns away sleep before they retry.
        self._turn: AbstractContextManager[object] = nullcontext() if url else threading.Lock()

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that has `on_conflict_do_update`."""
        return sqlite.insert(table) if self._file else postgresql.insert(table)

    def upsert(self, table: sa.Table) -> Any:
        """An INSERT that replaces the row whose key is there already."""
        return _replacing(self.insert(table), table)

    def insert_new(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]
    ) -> int:
        """Inserts the rows that no unique index refuses, in order, and returns how many."""
        if self._file:
            return connection.execute(sqlite.insert(table).on_conflict_do_nothing(), rows).rowcount
        # One statement for all of them takes a fraction of the time of one for each.
        given = f"json_populate_recordset(NULL::{table.name}, %s)"
        statement = f"INSERT INTO {table.name} SELECT * FROM {given} ON CONFLICT DO NOTHING"
        return connection.exec_driver_sql(statement, (orjson.dumps(rows).decode(),)).rowcount

    def insert_or_add(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], summed: str
    ) -> None:
        """Where a row's key is there already, one column is added and the others are replaced."""
        insert = self.insert(table)
        given: list[dict[str, Any]] | None = rows
        if not self._file:  # in one statement, as above
            columns: list[Any] = [sa.column(each.name) for each in table.c]
            records = sa.func.json_populate_recordset(
                sa.literal_column(f"NULL::{table.name}"),
                sa.cast(sa.literal(orjson.dumps(rows).decode(), sa.Text), sa.JSON),
            )
            insert = insert.from_select(table.c.keys(), sa.select(*columns).select_from(records))
            given = None
        connection.execute(_replacing(insert, table, summed), given)

    def exists(self) -> bool:
        """Return whether anything has ever been written. An older schema is upgraded first."""
        if self.is_current() or not self._schema_version:
            return bool(self._schema_version)
        if self._mode == "rwc":
            self.make_current()
        elif self._file:  # all of its processes are on this machine, and are upgraded together
            with closing(LiveDatabase(self._home, "", "rwc")) as writable:
                writable.make_current()
        else:
            raise DatabaseAwayError(
                "The live database is an earlier release's. Start its server first."
            )
        return True

    def is_current(self) -> bool:
        """Whether it has all of today's tables."""
        if self._schema_version < tables.SCHEMA_VERSION:
            self._read_schema_version()
        return self._schema_version == tables.SCHEMA_VERSION

    def make_current(self) -> None:
        """Create the tables that it lacks, and convert those of an earlier release."""
        if self.is_current():
            return
        with _failures_as_ours(), locked(self._home / ".live-lock"):
            if self.is_current():
                return
            with self._engine.begin() as connection:
                if self._file:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                tables.metadata.create_all(connection)
                connection.execute(sa.delete(tables.schema_version))
                if self._schema_version:
                    upgrade(connection)
                version = {"version": tables.SCHEMA_VERSION}
                connection.execute(sa.insert(tables.schema_version), version)
            if self._file and self._schema_version:  # its pages may hold ids that were erased
                with self.reading() as connection:
                    connection.exec_driver_sql("VACUUM")

    def _read_schema_version(self) -> int:
        """0 while it has no tables."""
        if self._file is None or self._file.exists():
            with self.reading() as connection:
                if sa.inspect(connection).has_table(tables.schema_version.name):
                    version = connection.scalar(sa.select(tables.schema_version)) or 0
                    _require_readable(version)
                    self._schema_version = version
        return self._schema_version

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Each statement sees what has been committed before it."""
        with _failures_as_ours(), self._engine.connect() as connection:
            yield connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction, which is on disk when the block has ended."""
        self.make_current()
        with _failures_as_ours(), self._turn, self._engine.begin() as connection:
            if not self._file:
                connection.exec_driver_sql(_POSTGRESQL_TIMEOUTS)
            yield connection

    def overwrite_deleted(self, seconds: float) -> bool:
        """Empty SQLite's write-ahead log, which holds old pages. PostgreSQL vacuums by itself.

        Return False if a reader still uses those pages after so many seconds.
        """
        if self._file is None or not self._file.exists():
            return True
        deadline = time.monotonic() + seconds
        self._has_remnants = False
        with self.reading() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_MILLISECONDS}")
            try:
                while connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                    if time.monotonic() >= deadline:
                        self._has_remnants = True
                        return False
                    time.sleep(2 * _CHECKPOINT_MILLISECONDS / 1000)
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")
        return True

    def overwrite_remnants(self) -> None:
        """Try again, if a reader was in the way the last time."""
        if self._has_remnants:
            self.overwrite_deleted(0)

    def close(self) -> None:
        self._engine.dispose()


def _replacing(insert: Any, table: sa.Table, summed: str | None = None) -> Any:
    changes = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    if summed:
        changes[summed] += table.c[summed]
    return insert.on_conflict_do_update(index_elements=table.primary_key.columns, set_=changes)


def _require_readable(version: int) -> None:
    if version > tables.SCHEMA_VERSION:
        raise ShardrecError(
            f"The live database has schema version {version}, but this shardrec reads up to "
            f"{tables.SCHEMA_VERSION}. Upgrade shardrec."
        )


@contextmanager
def _failures_as_ours() -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError) as error:
        # Only the driver's first line: the rest may quote a user's values.
        reason = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
        raise DatabaseAwayError(f"The live database cannot be used: {reason}.") from None


def _sqlite(file: Path, mode: Mode) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        uri = f"{file.absolute().as_uri()}?mode={mode}"
        connection = sqlite3.connect(uri, _BUSY_SECONDS, check_same_thread=False, uri=True)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool)


def _postgresql(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise InputError("should be postgresql://USER:PASSWORD@HOST/DATABASE.", URL_VARIABLE)
    password_file = os.environ.get(PASSWORD_FILE_VARIABLE)
    if password_file:
        try:
            url = url.set(password=Path(password_file).read_text().strip())
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}.", PASSWORD_FILE_VARIABLE) from None
    url = url.set(drivername="postgresql+psycopg", query=_LIBPQ_TIMEOUTS | dict(url.query))
    return sa.create_engine(url, pool_timeout=_BUSY_SECONDS)

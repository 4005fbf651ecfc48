"""Connections to a home's database. This module hides how SQLite and PostgreSQL differ."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import orjson
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from xxhash import xxh32_intdigest

from recommender.errors import InputError, ShardrecError
from recommender.files import locked, replacing
from service.home import DATABASE_VARIABLE, PASSWORD_FILE_VARIABLE, DatabaseAwayError, Home

Mode = Literal["ro", "rw", "rwc"]  # SQLite's modes: read-only, read-write, read-write-create
_BUSY_SECONDS = 8
_CHECKPOINT_MILLISECONDS = 50  # the longest that one checkpoint attempt may block writers
# Set for each write. Otherwise a client that disappears in mid-transaction would hold its model's
# lock forever.
_POSTGRESQL_TIMEOUTS = (
    "SET LOCAL lock_timeout = '4s'; SET LOCAL idle_in_transaction_session_timeout = '15s'"
)
# Set for `Database.lock`, which is held longer than a write. A frozen holder loses the lock.
_LOCK_TIMEOUTS = (
    "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '120s'"
)
_ROWS_AT_ONCE = 10_000
# Defaults that the URL can override. Without them, a call to a dead host hangs for 15 minutes.
_LIBPQ_TIMEOUTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


@dataclass(frozen=True)
class Schema:
    """A group of tables that are created and upgraded together.

    In SQLite each schema has its own file, so that writers of different schemas do not block each
    other.
    """

    title: str
    file: str
    version: int
    version_table: sa.Table
    upgrade: Callable[[sa.Connection, int], None]
    """Converts old data, given the stored schema version (0 for a new database).

    It runs in the transaction that has just created the current tables.
    """
    tables_to_copy: Callable[[sa.Connection, sa.Connection], list[sa.Table]]
    """Returns the tables to copy from a source to a target. Raises if they cannot be merged."""
    has_write_ahead_log: bool
    """Whether SQLite uses WAL mode, which allows reads during a write but needs a local disk."""


class Database:
    """One schema's database. Any failure raises `DatabaseAwayError`; the next call reconnects."""

    def __init__(self, home: Home, schema: Schema, mode: Mode) -> None:
        url = home.database_url
        self._home = home
        self.schema = schema
        self._file = None if url else home.path / schema.file
        self._engine = _postgresql(url) if url else _sqlite(home.path / schema.file, mode)
        self._mode = mode
        self._schema_version = 0
        self._has_remnants = True  # an earlier process may have exited just after an erasure
        # SQLite allows one writer at a time, and a blocked writer sleeps before it retries. Waiting
        # on a lock avoids that sleep.
        self._turn: AbstractContextManager[object] = nullcontext() if url else threading.Lock()

    def insert(self, table: sa.Table) -> Any:
        """Return an INSERT in this database's dialect, which supports `on_conflict_do_update`."""
        return sqlite.insert(table) if self._file else postgresql.insert(table)

    def upsert(self, table: sa.Table) -> Any:
        """Return an INSERT that replaces any existing row with the same primary key."""
        return _replacing(self.insert(table), table)

    def json_text(self, column: sa.ColumnElement, key: str) -> sa.ColumnElement:
        """Return an expression for the string at `key` in a text column of JSON objects."""
        if self._file:
            return sa.type_coerce(column, sa.JSON)[key].as_string()
        # PostgreSQL rejects a document that contains an escaped NUL under any key.
        return sa.cast(sa.func.replace(column, r"\u0000", r"\u0001"), sa.JSON)[key].as_string()

    def insert_new(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]
    ) -> int:
        """Insert rows in order, skipping duplicates of a unique key. Return the number added."""
        if self._file:
            return connection.execute(sqlite.insert(table).on_conflict_do_nothing(), rows).rowcount
        # One statement for all rows is several times faster than one per row.
        given = f"json_populate_recordset(NULL::{table.name}, %s)"
        names = ", ".join(f'"{name}"' for name in rows[0])
        statement = (
            f"INSERT INTO {table.name} ({names}) SELECT {names} FROM {given} ON CONFLICT DO NOTHING"
        )
        return connection.exec_driver_sql(statement, (orjson.dumps(rows).decode(),)).rowcount

    def insert_or_add(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], summed: str
    ) -> None:
        """Insert rows. For an existing key, add to the column `summed` and replace the rest."""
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
        elif self._file:  # safe: SQLite's clients share one machine and upgrade together
            with closing(Database(self._home, self.schema, "rwc")) as writable:
                writable.make_current()
        else:
            raise DatabaseAwayError(
                f"The {self.schema.title} has the schema of an earlier release. "
                "Start its server first, which upgrades it."
            )
        return True

    def is_current(self) -> bool:
        """Return whether the database has the current schema version."""
        if self._schema_version < self.schema.version and not self._is_absent():
            with self.reading() as connection:
                self._schema_version = self._stored_version(connection)
        return self._schema_version == self.schema.version

    def make_current(self) -> None:
        """Create any missing tables, and upgrade those of an earlier release."""
        if self.is_current():
            return
        schema = self.schema
        try:
            self._home.path.mkdir(parents=True, exist_ok=True)
            with self._failures_as_ours(), locked(self._home.path / ".schema-lock"):
                stored = self._upgrade()
        except OSError as error:
            raise DatabaseAwayError(
                f"The {schema.title} cannot be made: {error.strerror}."
            ) from None
        if 0 < stored < schema.version:
            self.compact()

    def _upgrade(self) -> int:
        """Create or upgrade the tables, and return the previous schema version."""
        schema = self.schema
        with self._engine.begin() as connection:
            if not self._file:  # servers on several machines may start at the same time
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_number("schema"))))
            elif schema.has_write_ahead_log:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            stored = self._stored_version(connection)
            if stored < schema.version:
                schema.version_table.metadata.create_all(connection)
                connection.execute(sa.delete(schema.version_table))
                schema.upgrade(connection, stored)
                connection.execute(sa.insert(schema.version_table), {"version": schema.version})
        return stored

    def _is_absent(self) -> bool:
        return self._file is not None and not self._file.exists()

    def _stored_version(self, connection: sa.Connection) -> int:
        """Return the stored schema version, or 0 if there are no tables yet."""
        schema = self.schema
        if not sa.inspect(connection).has_table(schema.version_table.name):
            return 0
        version: int = connection.scalar(sa.select(schema.version_table)) or 0
        if version > schema.version:
            raise ShardrecError(
                f"The {schema.title} has schema version {version}, but this shardrec reads up to "
                f"{schema.version}. Upgrade shardrec."
            )
        return version

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Yield an autocommit connection: each statement sees all earlier commits."""
        with self._failures_as_ours(), self._engine.connect() as connection:
            yield connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Yield a connection in one transaction, which is durable once the block ends."""
        self.make_current()
        with self._failures_as_ours(), self._turn, self._engine.begin() as connection:
            if not self._file:
                connection.exec_driver_sql(_POSTGRESQL_TIMEOUTS)
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Yield a connection that sees the database as of now. Writers are not blocked."""
        with self._failures_as_ours(), self._engine.connect() as connection:
            if self._file:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            # This starts the snapshot.
            connection.execute(sa.select(self.schema.version_table)).all()
            yield connection

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Take a named lock across all processes of the home, and yield whether it was taken.

        Processes that share the folder use a file lock. Across machines, a PostgreSQL advisory lock
        is taken too. It is scoped to a transaction, because PgBouncer shares sessions between
        clients.
        """
        self._home.local.mkdir(parents=True, exist_ok=True)
        with locked(self._home.local / f".{name}-lock", wait) as is_ours:
            if not (is_ours and self._home.bucket):
                yield is_ours
                return
            take = sa.func.pg_advisory_xact_lock if wait else sa.func.pg_try_advisory_xact_lock
            with self._failures_as_ours(), self._engine.begin() as connection:
                connection.exec_driver_sql(_LOCK_TIMEOUTS)
                yield connection.scalar(sa.select(take(_number(name)))) is not False

    def copy_rows(self, source: sa.Connection, target: sa.Connection, table: sa.Table) -> None:
        """Copy a table's rows from `source` to `target`, skipping keys that already exist."""
        counter = table.autoincrement_column  # the target renumbers the rows, in the same order
        query = sa.select(*(column for column in table.c if column is not counter)).order_by(
            counter
        )
        rows = source.execute(query, execution_options={"yield_per": _ROWS_AT_ONCE})
        names = list(map(str, rows.keys()))
        for some in rows.partitions():
            self.insert_new(target, table, [dict(zip(names, row, strict=True)) for row in some])

    def clone(self, source: sa.Connection) -> bool:
        """Create this SQLite file as a page-level copy of `source`, much faster than by rows.

        Do nothing and return False unless both databases are SQLite and this file does not exist.
        """
        if self._file is None or self._file.exists() or source.dialect.name != "sqlite":
            return False
        mode = "WAL" if self.schema.has_write_ahead_log else "DELETE"
        with replacing(self._file) as unfinished, closing(sqlite3.connect(unfinished)) as copy:
            try:
                cast(sqlite3.Connection, source.connection.driver_connection).backup(copy)
                copy.execute(f"PRAGMA journal_mode = {mode}")
            except sqlite3.Error as error:
                raise ShardrecError(f"The {self.schema.title} cannot be copied: {error}.") from None
        return True

    def compact(self) -> None:
        """Rewrite the SQLite file, whose unused space may still contain erased text."""
        if self._file:
            with self.reading() as connection:
                connection.exec_driver_sql("VACUUM")

    def overwrite_deleted(self, seconds: float) -> bool:
        """Truncate SQLite's write-ahead log, whose old pages may contain deleted data.

        Return False if a reader still uses those pages after `seconds`. PostgreSQL needs nothing,
        because it vacuums by itself.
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
        """Retry `overwrite_deleted` without waiting, unless its last run succeeded."""
        if self._has_remnants:
            self.overwrite_deleted(0)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _failures_as_ours(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            # Keep only the first line of the driver's message: the rest may quote user data.
            reason = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            raise DatabaseAwayError(f"The {self.schema.title} cannot be used: {reason}.") from None


def _replacing(insert: Any, table: sa.Table, summed: str | None = None) -> Any:
    changes = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    if summed:
        changes[summed] += table.c[summed]
    return insert.on_conflict_do_update(index_elements=table.primary_key.columns, set_=changes)


def _number(lock: str) -> sa.ColumnElement:
    return sa.cast(xxh32_intdigest(f"shardrec {lock}".encode()), sa.BigInteger)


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
        raise InputError("should be postgresql://USER:PASSWORD@HOST/DATABASE.", DATABASE_VARIABLE)
    password_file = os.environ.get(PASSWORD_FILE_VARIABLE)
    if password_file:
        try:
            url = url.set(password=Path(password_file).read_text().strip())
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}.", PASSWORD_FILE_VARIABLE) from None
    url = url.set(drivername="postgresql+psycopg", query=_LIBPQ_TIMEOUTS | dict(url.query))
    # Disable prepared statements: they belong to a session, which PgBouncer shares between clients.
    options = {"prepare_threshold": None, "client_encoding": "utf8"}
    engine = sa.create_engine(url, pool_timeout=_BUSY_SECONDS, connect_args=options)
    sa.event.listen(engine, "connect", _require_unicode, insert=True)
    return engine


def _require_unicode(connection: Any, _: object) -> None:
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        connection.close()
        raise ShardrecError(
            f"The database of {DATABASE_VARIABLE} has the encoding {encoding}, which cannot hold "
            "every id. Use one made by `CREATE DATABASE name ENCODING 'UTF8' TEMPLATE template0`."
        )

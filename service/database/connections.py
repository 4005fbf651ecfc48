"""Connections to a home's database. All that SQLite and PostgreSQL differ in is here."""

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

Mode = Literal["ro", "rw", "rwc"]  # as SQLite names them: read, also write, also create
_BUSY_SECONDS = 8
_CHECKPOINT_MILLISECONDS = 50  # for which one attempt may hold up writers
# For each write. A client that vanishes in mid-transaction would keep its model's lock for good.
_POSTGRESQL_TIMEOUTS = (
    "SET LOCAL lock_timeout = '4s'; SET LOCAL idle_in_transaction_session_timeout = '15s'"
)
# For a lock, which is held for longer than a write. A frozen holder loses it.
_LOCK_TIMEOUTS = (
    "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '120s'"
)
_ROWS_AT_ONCE = 10_000
# Unless the URL has its own. Without them, a host that vanishes is waited for a quarter of an hour.
_LIBPQ_TIMEOUTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


@dataclass(frozen=True)
class Schema:
    """Tables that are created and upgraded together.

    In SQLite each schema has a file, so that their writers do not wait for one another.
    """

    title: str
    file: str
    version: int
    version_table: sa.Table
    upgrade: Callable[[sa.Connection, int], None]
    """Is given today's tables and the version that was stored, or 0, within one transaction."""
    tables_to_copy: Callable[[sa.Connection, sa.Connection], list[sa.Table]]
    """Is given a source and a target. It raises if their rows cannot be put together."""
    has_write_ahead_log: bool
    """SQLite's lets readers go on beside a writer, but does not work on a network's disk."""


class Database:
    """Any failure of the database is a `DatabaseAwayError`, and the next call connects anew."""

    def __init__(self, home: Home, schema: Schema, mode: Mode) -> None:
        url = home.database_url
        self._home = home
        self.schema = schema
        self._file = None if url else home.path / schema.file
        self._engine = _postgresql(url) if url else _sqlite(home.path / schema.file, mode)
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

    def json_text(self, column: sa.ColumnElement, key: str) -> sa.ColumnElement:
        """Select a string from a text column that holds a JSON object."""
        if self._file:
            return sa.type_coerce(column, sa.JSON)[key].as_string()
        # PostgreSQL refuses a document that has an escaped NUL under any key.
        return sa.cast(sa.func.replace(column, r"\u0000", r"\u0001"), sa.JSON)[key].as_string()

    def insert_new(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]
    ) -> int:
        """Inserts the rows that no unique index refuses, in order, and returns how many."""
        if self._file:
            return connection.execute(sqlite.insert(table).on_conflict_do_nothing(), rows).rowcount
        # One statement for all of them takes a fraction of the time of one for each.
        given = f"json_populate_recordset(NULL::{table.name}, %s)"
        names = ", ".join(f'"{name}"' for name in rows[0])
        statement = (
            f"INSERT INTO {table.name} ({names}) SELECT {names} FROM {given} ON CONFLICT DO NOTHING"
        )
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
            with closing(Database(self._home, self.schema, "rwc")) as writable:
                writable.make_current()
        else:
            raise DatabaseAwayError(
                f"The {self.schema.title} is an earlier release's. Start its server first."
            )
        return True

    def is_current(self) -> bool:
        """Whether it has all of today's tables."""
        if self._schema_version < self.schema.version and not self._is_absent():
            with self.reading() as connection:
                self._schema_version = self._stored_version(connection)
        return self._schema_version == self.schema.version

    def make_current(self) -> None:
        """Create the tables that it lacks, and convert those of an earlier release."""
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
        """Return the version that it had."""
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
        """Return 0 while it has no tables."""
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
        """Each statement sees what has been committed before it."""
        with self._failures_as_ours(), self._engine.connect() as connection:
            yield connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction, which is on disk when the block has ended."""
        self.make_current()
        with self._failures_as_ours(), self._turn, self._engine.begin() as connection:
            if not self._file:
                connection.exec_driver_sql(_POSTGRESQL_TIMEOUTS)
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Every statement sees the database as it was when the block began. Writers go on."""
        with self._failures_as_ours(), self._engine.connect() as connection:
            if self._file:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            connection.execute(sa.select(self.schema.version_table)).all()  # its first read
            yield connection

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Lock out all other processes of the home, and yield whether the lock was taken.

        Those that share the folder meet at a file. Between machines it is PostgreSQL's lock of a
        transaction, since behind PgBouncer a session is not one client's.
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
        """Add another database's rows to this one's table, but for those whose key is here."""
        counter = table.autoincrement_column  # this database numbers the rows, in their order
        query = sa.select(*(column for column in table.c if column is not counter)).order_by(
            counter
        )
        rows = source.execute(query, execution_options={"yield_per": _ROWS_AT_ONCE})
        names = list(map(str, rows.keys()))
        for some in rows.partitions():
            self.insert_new(target, table, [dict(zip(names, row, strict=True)) for row in some])

    def clone(self, source: sa.Connection) -> bool:
        """Make a new SQLite file of another's pages, which is many times faster than by rows.

        Return False, having done nothing, unless both are SQLite and this file does not exist.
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
        """Rewrite SQLite's file, whose unused space may hold text that has been erased."""
        if self._file:
            with self.reading() as connection:
                connection.exec_driver_sql("VACUUM")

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

    @contextmanager
    def _failures_as_ours(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            # Only the driver's first line: the rest may quote a user's values.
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
    # A prepared statement belongs to a session, which PgBouncer hands from client to client.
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

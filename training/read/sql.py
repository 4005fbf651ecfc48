"""Copies a query's rows from PostgreSQL or SQLite to an Arrow file, a batch at a time.

A job reads its rows several times, and a database may return them in a different order each time.
Copying also keeps the transaction short: a long one would hold up the database's vacuum.
"""

import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from recommender.config.job import Query
from recommender.errors import InputError, ShardrecError, quoted, shortened
from recommender.files import is_disk_full
from training.read.chunk import require_few_columns
from training.read.compression import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION

_VARIABLE = "SHARDREC_CONNECTION_"
_POSTGRESQL = re.compile(r"postgres(ql)?(\+\w+)?://")
_SQLITE = "sqlite:///"
_SQLITE_BATCH_ROWS = 1 << 13
_SAMPLE_SECONDS = 120
_JOB_SECONDS = 6 * 3600
# SQLite runs in this process, so endless queries must be stopped. The limit grows with file size.
_SQLITE_SECONDS = 10
_SQLITE_BYTES_A_SECOND = 1 << 20
_SQLITE_STEPS = 10_000  # virtual machine steps between two checks of the deadline
_TOKEN = re.compile(r"""(?P<comment>--[^\n]*|/\*.*?(\*/|$))|'[^']*'|"[^"]*"|\S""", re.DOTALL)
# Connection failures are reported only with these texts. The driver's own message can quote parts
# of the URL, and in a malformed URL any part may be the password.
_CAUSES = {
    "password": "the user or the password is wrong",
    "pg_hba": "the server does not admit this user from here",
    "does not exist": "the database or the user does not exist",
    "refused": "nothing listens at its address",
    "timeout": "its server does not answer",
    "host name": "its host is not known",
    "ssl": "TLS could not be agreed on",
    "open": "its file cannot be opened",
}


class Snapshot:
    """One read-only transaction. All of its queries see the database as the first one did."""

    def __init__(self, name: str, key: str, row_limit: int | None) -> None:
        """Connect. A `row_limit` means that a user is waiting, so the timeout is shorter."""
        from adbc_driver_manager import Error

        self.taken_at = time.time()
        self._name = name
        self._row_limit = row_limit
        variable = _VARIABLE + name.upper().replace("-", "_")
        url = os.environ.get(variable, "").strip()
        if not url:
            raise InputError(f"the connection {quoted(name)} needs its URL in {variable}.", key)
        self._is_sqlite = url.startswith(_SQLITE)
        if not (self._is_sqlite or _POSTGRESQL.match(url)):
            raise InputError(f"{variable} should start with postgresql:// or {_SQLITE}.", key)
        try:
            self._connection = _connect_sqlite(url) if self._is_sqlite else _connect_postgresql(url)
        except (Error, sqlite3.Error) as error:
            causes = [cause for word, cause in _CAUSES.items() if word in str(error).lower()]
            cause = causes[0] if causes else "its URL is malformed, or its server failed"
            message = f"cannot connect to {quoted(name)}: {cause}. Check {variable}."
            raise InputError(message, key) from None
        self._seconds = _JOB_SECONDS if row_limit is None else _SAMPLE_SECONDS
        if self._is_sqlite:
            self._file_bytes = os.path.getsize(url.removeprefix(_SQLITE))
        else:
            _run(self._connection, f"SET statement_timeout = '{self._seconds}s'")

    def close(self) -> None:
        self._connection.close()

    def copy(self, query: Query, key: str, target: Path) -> None:
        """Write the query's rows to `target`, as floats or as the text of a CSV export."""
        from adbc_driver_manager import Error

        # The brackets allow only one query. The line breaks keep a final comment from hiding `)`.
        rows = f"(\n{_without_final_semicolon(query.sql)}\n)"
        try:
            if self._is_sqlite:
                return self._copy_sqlite(rows, key, target)
            with self._connection.cursor() as cursor:
                cursor.execute(f"SELECT * FROM {rows} AS shardrec_rows LIMIT 0")
                schema = cursor.fetch_arrow_table().schema
                require_few_columns(f"The query of {key}", len(schema))
                cursor.execute(self._as_text(rows, schema))
                batches = cursor.fetch_record_batch()
                _write(
                    batches, pa.schema(zip(schema.names, batches.schema.types, strict=True)), target
                )
        except (Error, sqlite3.Error, pa.ArrowException, OSError) as error:
            if is_disk_full(error):  # the driver's errors are OSErrors too
                raise
            raise self._failure(error, key) from None

    def _copy_sqlite(self, rows: str, key: str, target: Path) -> None:
        seconds = min(self._seconds, _SQLITE_SECONDS + self._file_bytes // _SQLITE_BYTES_A_SECOND)
        deadline = time.monotonic() + seconds
        self._connection.set_progress_handler(lambda: time.monotonic() > deadline, _SQLITE_STEPS)
        try:
            header = self._connection.execute(f"SELECT * FROM {rows} AS shardrec_rows LIMIT 0")
            schema = pa.schema([(column[0], pa.string()) for column in header.description])
            require_few_columns(f"The query of {key}", len(schema))
            cursor = self._connection.execute(self._as_text(rows, schema))
            _write(self._sqlite_batches(cursor, schema, key), schema, target)
        except sqlite3.OperationalError:
            if time.monotonic() <= deadline:
                raise
            raise InputError(f"the query has not ended after {seconds:,} seconds.", key) from None

    def _sqlite_batches(
        self, cursor: sqlite3.Cursor, schema: pa.Schema, key: str
    ) -> Iterator[pa.RecordBatch]:
        most = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * self._file_bytes)
        size = 0
        while rows := cursor.fetchmany(_SQLITE_BATCH_ROWS):
            batch = pa.record_batch(list(zip(*rows, strict=True)), schema=schema)
            size += batch.nbytes
            if size > most:
                raise InputError(f"the query gives over {most >> 20:,} MiB of rows.", key)
            yield batch

    def _as_text(self, rows: str, schema: pa.Schema) -> str:
        """Return SQL that selects the columns as text, by position to avoid quoting names."""
        names = [f"c{number}" for number in range(len(schema))]
        if self._is_sqlite:
            values = [_sqlite_value(name) for name in names]
        else:
            values = list(map(_postgresql_value, names, schema.types))
        limit = "" if self._row_limit is None else f" LIMIT {self._row_limit}"
        return (
            f"WITH shardrec_rows({', '.join(names)}) AS {rows} "
            f"SELECT {', '.join(values)} FROM shardrec_rows{limit}"
        )

    def _failure(self, error: Exception, key: str) -> ShardrecError:
        text = str(error)
        if re.search(
            "terminating connection|closed the connection|no connection|connection to", text
        ):
            return ShardrecError(f"The connection {quoted(self._name)} was lost during {key}.")
        reason = re.search(r"(?:ERROR: +|query: (?!ERROR))(.*)", text)
        line = (reason[1] if reason else text).strip().splitlines()[0]
        return InputError(f"the query failed: {shortened(line.rstrip('.'), 300)}.", key)


def _connect_postgresql(url: str) -> Any:
    from adbc_driver_postgresql import dbapi

    os.environ.setdefault("PGCONNECT_TIMEOUT", "10")
    connection = dbapi.connect(_POSTGRESQL.sub("postgresql://", url, count=1), autocommit=True)
    for statement in (
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        "SET DateStyle = ISO",
        "SET client_encoding = UTF8",
        # Otherwise a scan may join another one midway, and the row order would vary.
        "SET synchronize_seqscans = off",
    ):
        _run(connection, statement)
    return connection


def _connect_sqlite(url: str) -> Any:
    path = url.removeprefix(_SQLITE)
    if not os.path.isabs(path):  # a job runs in a different working folder than its command
        raise InputError(
            "A SQLite connection needs an absolute path, as in sqlite:////srv/shop.db."
        )
    connection = sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)
    connection.execute("BEGIN")
    return connection


def _run(connection: Any, statement: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(statement)


def _without_final_semicolon(sql: str) -> str:
    """Strip a semicolon that only comments follow. The database will reject any other."""
    ends = [token.start() for token in _TOKEN.finditer(sql) if not token["comment"]]
    return sql[: ends[-1]] if ends and sql[ends[-1]] == ";" else sql


def _postgresql_value(name: str, kind: pa.DataType) -> str:
    """Return the SQL expression that selects a column as text. Floats stay as they are.

    Without the cast, the driver would return a uuid as bytes and `money` as integer cents.
    """
    if pa.types.is_floating(kind):
        return name
    if pa.types.is_list(kind):
        return f"to_json({name})::text"
    return f"{name}::text"


def _sqlite_value(name: str) -> str:
    """Return the SQL expression that selects a column as text, since it may mix types."""
    return (
        f"CASE typeof({name}) WHEN 'null' THEN '' WHEN 'blob' THEN lower(hex({name})) "
        f"ELSE CAST({name} AS TEXT) END"
    )


def _write(batches: Iterable[pa.RecordBatch], schema: pa.Schema, target: Path) -> None:
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(str(target), schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch.rename_columns(schema.names))

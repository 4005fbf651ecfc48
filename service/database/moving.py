"""Moves a home's SQLite data to PostgreSQL when the home is first given a database URL."""

from contextlib import closing

import sqlalchemy as sa

from service.database.connections import Database
from service.home import POSTGRESQL_MARK, Home


def move_from_sqlite(home: Home, target: Database) -> None:
    """Copy the SQLite file's rows to `target` in one transaction, and then delete the file.

    A leftover file would keep the data of users who are erased later. An interrupted move is
    repeated on the next call. Rows that the target already has are not changed.
    """
    schema = target.schema
    file = home.path / schema.file
    if file.exists():
        home.require_no_server()
        with closing(Database(Home(home.path), schema, "rwc")) as source:
            source.make_current()
            with source.snapshot() as old, target.writing() as new:
                copy_tables(old, new, target)
    if home.path.exists() and not home.bucket:
        (home.path / POSTGRESQL_MARK).touch()
    for path in (file, *home.path.glob(f"{schema.file}-*")):
        path.unlink(missing_ok=True)


def copy_database(source: sa.Connection, target: Database) -> None:
    """Copy a snapshot to a database that is empty or holds part of an earlier copy."""
    if not target.clone(source):
        with target.writing() as connection:
            copy_tables(source, connection, target)


def copy_tables(source: sa.Connection, connection: sa.Connection, target: Database) -> None:
    for table in target.schema.tables_to_copy(source, connection):
        target.copy_rows(source, connection, table)

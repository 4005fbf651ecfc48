"""Takes a home's SQLite files along when it is first given PostgreSQL."""

from contextlib import closing

import sqlalchemy as sa

from service.database.connections import Database
from service.home import POSTGRESQL_MARK, Home


def move_from_sqlite(home: Home, target: Database) -> None:
    """Copy all in one transaction, and then remove the file, so that no erased user lingers.

    A move that was cut short is made again. Rows that the target has already stay as they are.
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
    """Copy a snapshot to a database that is empty, or that has a part of an earlier copy."""
    if not target.clone(source):
        with target.writing() as connection:
            copy_tables(source, connection, target)


def copy_tables(source: sa.Connection, connection: sa.Connection, target: Database) -> None:
    for table in target.schema.tables_to_copy(source, connection):
        target.copy_rows(source, connection, table)

"""Takes a home's live data along when its server is first given PostgreSQL."""

from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from recommender.errors import ShardrecError
from service.live import tables
from service.live.database import LiveDatabase
from service.live.settings import POSTGRESQL_MARK, SQLITE_FILE

_ROWS_AT_ONCE = 10_000


def move_from_sqlite(home: Path, target: LiveDatabase) -> None:
    """Copies all in one transaction, and then removes the file, so that no erased user lingers."""
    file = home / SQLITE_FILE
    with closing(LiveDatabase(home, "", "rwc")) as source:
        if source.exists():
            source.make_current()
            with source.reading() as old, target.writing() as new:
                _copy(old, new, target, file)
    (home / POSTGRESQL_MARK).touch()
    for path in (file, *home.glob(f"{SQLITE_FILE}-*")):
        path.unlink(missing_ok=True)


def _copy(old: sa.Connection, new: sa.Connection, target: LiveDatabase, file: Path) -> None:
    ours, theirs = (
        {row.model: row.serial for row in connection.execute(sa.select(tables.heads))}
        for connection in (old, new)
    )
    # An earlier start may have been cut short just after it had copied them.
    is_copied = ours.items() <= theirs.items()
    in_both = ours.keys() & theirs.keys()
    if in_both and not is_copied:
        raise ShardrecError(
            f"Both {file} and the database have live data for {min(in_both)}. To go on with the "
            "database's, move that file away."
        )
    counts = [tables.lists, tables.credits]  # a model that has only been asked has no head
    others = [tables.heads, tables.events, tables.erased_events, tables.people, tables.records]
    for table in counts if is_copied else [*others, *counts]:
        columns = [column for column in table.c if column is not tables.people.c.slot]
        for rows in old.execute(sa.select(*columns)).mappings().partitions(_ROWS_AT_ONCE):
            new.execute(target.insert(table).on_conflict_do_nothing(), [dict(row) for row in rows])

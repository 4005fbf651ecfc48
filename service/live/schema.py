"""The schema of the live log, and its upgrade from format 6."""

import sqlalchemy as sa

from embeddings.keys import id_key
from recommender.errors import ShardrecError
from service.database.connections import Schema
from service.live import people, tables
from service.live.records import NewEvent
from service.live.settings import SQLITE_FILE

_OLD_EVENTS = "shardrec_events"
_OLD_COLUMNS = ("user_id", "item_id", "time", "type", "basket", "event_id", "list_id")
_ROWS_AT_ONCE = 10_000


def _upgrade(connection: sa.Connection, stored: int) -> None:
    """Upgrade from schema version 2 (format 6), which kept user ids in events and records."""
    if not stored:
        return
    old = sa.Table(_OLD_EVENTS, sa.MetaData(), autoload_with=connection)
    for name in ("available_from", "available_until"):
        connection.execute(
            sa.text(f"ALTER TABLE {tables.records.name} ADD {name} DOUBLE PRECISION")
        )
    for model in connection.scalars(sa.select(tables.heads.c.model)).all():
        _convert_events(connection, old, model)
        _convert_users(connection, model)
    old.drop(connection)
    for table in (tables.lists, tables.credits):
        _add_scenario(connection, table)


def _add_scenario(connection: sa.Connection, table: sa.Table) -> None:
    """Rebuild a table with `scenario` in its primary key, which SQLite cannot alter in place."""
    connection.execute(sa.text(f"CREATE TABLE shardrec_copy AS SELECT * FROM {table.name}"))
    copy = sa.Table("shardrec_copy", sa.MetaData(), autoload_with=connection)
    table.drop(connection)
    table.create(connection)
    rows = sa.select(copy, sa.literal(""))
    connection.execute(sa.insert(table).from_select([*copy.c.keys(), "scenario"], rows))
    copy.drop(connection)


def _convert_events(connection: sa.Connection, old: sa.Table, model: str) -> None:
    page = sa.select(old.c.serial, *old.c[_OLD_COLUMNS]).filter_by(model=model)
    page = page.order_by(old.c.serial).limit(_ROWS_AT_ONCE)
    after = 0
    while rows := connection.execute(page.where(old.c.serial > after)).all():
        events = [NewEvent(*row[1:]).as_row(model, row.serial) for row in rows]
        connection.execute(sa.insert(tables.events), events)
        people.store(connection, model, {id_key(row.user_id): row.user_id for row in rows}, {})
        after = rows[-1].serial


def _convert_users(connection: sa.Connection, model: str) -> None:
    records = tables.records
    is_user = (records.c.model == model, records.c.subject == "user", records.c.id.is_not(None))
    rows = connection.execute(sa.select(records).where(*is_user)).all()
    ids = {row.key: row.id for row in rows}
    people.store(connection, model, ids, {row.key: row.fields for row in rows})
    connection.execute(sa.update(records).where(*is_user).values(id=None, fields="{}"))


def _tables_to_copy(source: sa.Connection, target: sa.Connection) -> list[sa.Table]:
    ours, theirs = (
        {row.model: row.serial for row in connection.execute(sa.select(tables.heads))}
        for connection in (source, target)
    )
    # Always copy the list counts: a model that has only served lists has counts but no head.
    counts = [tables.lists, tables.credits, tables.values]
    if ours.items() <= theirs.items():  # an earlier move was interrupted just after its copy
        return counts
    in_both = ours.keys() & theirs.keys()
    if in_both:
        raise ShardrecError(
            f"Both {SQLITE_FILE} and the database have live data for {min(in_both)}. To keep "
            "the database's data, move that file out of the home."
        )
    return [
        tables.heads,
        tables.events,
        tables.erased_events,
        tables.people,
        tables.records,
        tables.sign_ins,
        tables.scenarios,
        tables.keys,
        tables.token_secrets,
        *counts,
    ]


LIVE = Schema(
    title="live database",
    file=SQLITE_FILE,
    version=3,
    version_table=tables.schema_version,
    upgrade=_upgrade,
    tables_to_copy=_tables_to_copy,
    has_write_ahead_log=True,
)

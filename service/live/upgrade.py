"""Converts the live database of format 6, which had users' ids in its events and records."""

import sqlalchemy as sa

from embeddings.keys import id_key
from service.live import people, tables
from service.live.records import NewEvent

_OLD_EVENTS = "shardrec_events"
_OLD_COLUMNS = ("user_id", "item_id", "time", "type", "basket", "event_id", "list_id")
_ROWS_AT_ONCE = 10_000


def upgrade(connection: sa.Connection) -> None:
    """Today's tables must exist. It all happens in the caller's transaction."""
    old = sa.Table(_OLD_EVENTS, sa.MetaData(), autoload_with=connection)
    for name in ("available_from", "available_until"):
        connection.execute(
            sa.text(f"ALTER TABLE {tables.records.name} ADD {name} DOUBLE PRECISION")
        )
    for model in connection.scalars(sa.select(tables.heads.c.model)).all():
        _convert_events(connection, old, model)
        _convert_users(connection, model)
    old.drop(connection)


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

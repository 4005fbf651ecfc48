"""Stores users' ids and fields so that an erasure leaves no copy of them in the SQLite file.

SQLite moves rows between pages as a table grows and shrinks, and does not clear the space that they
leave. Only a VACUUM does, and it rewrites the whole log. So rows of this table are never deleted or
resized: they are appended, or overwritten in place with a row padded with spaces to the same size.
"""

from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from service.live.tables import people

_KEYS_AT_ONCE = 10_000
_OVERWRITE = sa.update(people).where(people.c.slot == sa.bindparam("place"))
# Ids are trimmed, so only a blanked row starts with a space.
IS_CURRENT = sa.func.substr(people.c.id, 1, 1) != " "


def column_of(name: str, model: sa.ColumnElement, key: sa.ColumnElement) -> sa.ScalarSelect:
    """Return a subquery for a user's `id` or `fields`, to use in a query of another table."""
    is_theirs = (people.c.model == model, people.c.key == key, IS_CURRENT)
    return sa.select(people.c[name]).where(*is_theirs).scalar_subquery()


def in_batches(keys: Sequence[int]) -> Iterator[Sequence[int]]:
    """Split keys into batches that fit within a statement's limit on parameters."""
    return (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))


def store(
    connection: sa.Connection, model: str, ids: Mapping[int, str], fields: Mapping[int, str]
) -> None:
    """Add the users that have no row yet, and set `fields` (JSON). Both map from user keys."""
    rows = rows_of(connection, model, list(ids))
    overwritten = []
    appended = []
    for key, id in ids.items():
        row = rows.get(key)
        if row and key not in fields:
            continue
        text = fields.get(key, "{}")
        if row and _size(text) <= _size(row.fields):
            overwritten.append(
                {"place": row.slot, "id": id, "fields": _padded(text, _size(row.fields))}
            )
            continue
        if row:  # double the size, so that all blanked rows total less than the current one
            overwritten.append(_blanked(row))
            text = _padded(text, 2 * _size(row.fields))
        appended.append({"model": model, "key": key, "id": id, "fields": text})
    if overwritten:
        connection.execute(_OVERWRITE, overwritten)
    if appended:
        connection.execute(sa.insert(people), appended)


def erase(connection: sa.Connection, model: str, keys: Sequence[int]) -> None:
    blanked = [_blanked(row) for row in rows_of(connection, model, keys).values()]
    if blanked:
        connection.execute(_OVERWRITE, blanked)


def rows_of(connection: sa.Connection, model: str, keys: Sequence[int]) -> dict[int, sa.Row]:
    query = sa.select(people).filter_by(model=model).where(IS_CURRENT)
    batches = (connection.execute(query.where(people.c.key.in_(some))) for some in in_batches(keys))
    return {row.key: row for rows in batches for row in rows}


def _blanked(row: sa.Row) -> dict[str, object]:
    return {"place": row.slot, "id": " " * _size(row.id), "fields": " " * _size(row.fields)}


def _padded(text: str, size: int) -> str:
    return text + " " * (size - _size(text))


def _size(text: str) -> int:
    return len(text.encode())

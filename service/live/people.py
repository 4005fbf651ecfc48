"""Keeps users' ids and fields where an erasure leaves no copy of them in SQLite's file.

SQLite moves rows between pages as a table grows and shrinks, and does not clear the places that
they leave. Only a VACUUM does, at the cost of the whole log. So this table is only appended to,
and a row is only ever overwritten in place, by one of the same size. Spaces fill the rest.
"""

from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from service.live.tables import people

_KEYS_AT_ONCE = 10_000
_OVERWRITE = sa.update(people).where(people.c.slot == sa.bindparam("place"))
IS_CURRENT = sa.func.substr(people.c.id, 1, 1) != " "  # an id is trimmed, so this one is blanked


def column_of(name: str, model: sa.ColumnElement, key: sa.ColumnElement) -> sa.ScalarSelect:
    """Return a user's `id` or `fields`, for a query of another table."""
    is_theirs = (people.c.model == model, people.c.key == key, IS_CURRENT)
    return sa.select(people.c[name]).where(*is_theirs).scalar_subquery()


def in_batches(keys: Sequence[int]) -> Iterator[Sequence[int]]:
    """Cut a list of keys to the number of parameters that a statement may have."""
    return (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))


def store(
    connection: sa.Connection, model: str, ids: Mapping[int, str], fields: Mapping[int, str]
) -> None:
    """Add the users who have no row yet, and set the `fields`, which are JSON. Both are by key."""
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
        if row:  # the room doubles, so that blanked rows never outweigh the current one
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

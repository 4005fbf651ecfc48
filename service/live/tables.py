"""The tables of the live log, a stored format. To change one, raise the version of `LIVE`."""

import time
from collections.abc import Sequence

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    select,
    text,
    tuple_,
)

metadata = MetaData()

schema_version = Table("shardrec_schema", metadata, Column("version", Integer, nullable=False))

# A writer holds its model's row until it commits. So serials become visible in order, which those
# of a database's own sequence do not, and a follower needs to remember only one number.
heads = Table(
    "shardrec_heads",
    metadata,
    Column("model", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False),
    Column("record_bytes", BigInteger, nullable=False),
)

_HAS_ID = text("event_id IS NOT NULL")
events = Table(
    "shardrec_recorded_events",
    metadata,
    Column("model", Text, primary_key=True),
    Column("serial", BigInteger, primary_key=True),
    Column("user_key", BigInteger, nullable=False),
    Column("item_id", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("type", Text),
    Column("basket", Text),
    Column("event_id", Text),  # see `NewEvent.identity`
    Column("list_id", Text),
    Column("value", Double),
    Column("position", Integer),
    Column("context", Text),  # JSON, {name: value}
    Index("shardrec_recorded_events_by_user", "model", "user_key", "serial"),
    Index(
        "shardrec_recorded_events_by_id",
        "model",
        "event_id",
        unique=True,
        sqlite_where=_HAS_ID,
        postgresql_where=_HAS_ID,
    ),
    sqlite_with_rowid=False,
)

# The identities of erased users' events, so that a retried batch does not bring them back.
erased_events = Table(
    "shardrec_erased_events",
    metadata,
    Column("model", Text, primary_key=True),
    Column("event_id", Text, primary_key=True),
)

# The only table that holds a user's id or fields as text: see `people.py`.
people = Table(
    "shardrec_people",
    metadata,
    Column("slot", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("model", Text, nullable=False),
    Column("key", BigInteger, nullable=False),
    Column("id", Text, nullable=False),
    Column("fields", Text, nullable=False),
    Index("shardrec_people_by_key", "model", "key"),
)

# One row for each item or user, with the serial of its last change: see `LiveRecord`.
# `fields` is JSON, {name: [value, the serial at which it was set]}. A user's are in `people`.
records = Table(
    "shardrec_records",
    metadata,
    Column("model", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("key", BigInteger, primary_key=True),
    Column("id", Text),
    Column("fields", Text, nullable=False),
    Column("hidden", Boolean, nullable=False),
    Column("forgotten", BigInteger, nullable=False),
    Column("serial", BigInteger, nullable=False),
    Column("available_from", Double),
    Column("available_until", Double),
    Index("shardrec_records_by_serial", "model", "serial"),
)


def _audience() -> list[Column]:
    """See `list_ids.Audience`."""
    return [
        Column("model", Text, primary_key=True),
        Column("version", BigInteger, primary_key=True),
        Column("user_key", BigInteger, primary_key=True),
        Column("split", BigInteger, primary_key=True),
        Column("scenario", Text, primary_key=True),
    ]


# How many lists each user has had, and the day of the last.
lists = Table(
    "shardrec_lists",
    metadata,
    *_audience(),
    Column("lists", BigInteger, nullable=False),
    Column("day", Integer, nullable=False),
    Index("shardrec_lists_by_user", "model", "user_key"),
    sqlite_with_rowid=False,
)

# One row for each list and type of event that it led to. An event without a type has "".
credits = Table(
    "shardrec_credits",
    metadata,
    *_audience(),
    Column("type", Text, primary_key=True),
    Column("list_serial", BigInteger, primary_key=True),
    Column("day", Integer, nullable=False),
    Index("shardrec_credits_by_user", "model", "user_key"),
    sqlite_with_rowid=False,
)

# One row for each event that has a `value` and names its list. `event` is equal for a retry.
values = Table(
    "shardrec_values",
    metadata,
    *_audience(),
    Column("type", Text, primary_key=True),
    Column("list_serial", BigInteger, primary_key=True),
    Column("event", BigInteger, primary_key=True),
    Column("value", Double, nullable=False),
    Column("day", Integer, nullable=False),
    Index("shardrec_values_by_user", "model", "user_key"),
    sqlite_with_rowid=False,
)

# See `SignIn`. A row is added only where it claims events, or the visitor's account changes.
sign_ins = Table(
    "shardrec_sign_ins",
    metadata,
    Column("model", Text, primary_key=True),
    Column("serial", BigInteger, primary_key=True),
    Column("visitor_key", BigInteger, nullable=False),
    Column("user_key", BigInteger, nullable=False),
    Column("time", Double, nullable=False),
    Index("shardrec_sign_ins_by_visitor", "model", "visitor_key"),
    Index("shardrec_sign_ins_by_user", "model", "user_key"),
    sqlite_with_rowid=False,
)

# The next three are small, and each process holds them whole: see `site.py`.
scenarios = Table(
    "shardrec_scenarios",
    metadata,
    Column("model", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("request", Text, nullable=False),  # JSON
)

keys = Table(
    "shardrec_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", Text, nullable=False),  # SHA-256 of the key
    Column("settings", Text, nullable=False),  # JSON: see `StoredKey`
)

token_secrets = Table("shardrec_token_secrets", metadata, Column("secret", Text, primary_key=True))


def of_user(
    table: Table, model: str, keys: Sequence[object], by: str = "user_key"
) -> ColumnElement:
    """Select some users' rows by way of the index. Asked directly, SQLite reads all rows."""
    own = table.alias()
    found = select(*(own.c[each.name] for each in table.primary_key))
    found = found.where(own.c.model == model, own.c[by].in_(keys))
    return tuple_(*table.primary_key).in_(found)


def today() -> int:
    """As a `day` column has it."""
    return int(time.time() // 86400)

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

# The latest serial of each model. A writer locks its model's row until it commits, so serials
# become visible in order, which a database sequence does not guarantee. A follower therefore needs
# to remember only one number.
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

# One row for each item or user, with the serial of its last change: see `LiveRecord`. `fields` is
# JSON, {name: [value, the serial at which it was set]}. Users' fields are stored in `people`.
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
    """Return the key columns: the model, and the fields of `list_ids.Audience`."""
    return [
        Column("model", Text, primary_key=True),
        Column("version", BigInteger, primary_key=True),
        Column("user_key", BigInteger, primary_key=True),
        Column("split", BigInteger, primary_key=True),
        Column("scenario", Text, primary_key=True),
    ]


# The number of lists served to each user, and the day of the latest one.
lists = Table(
    "shardrec_lists",
    metadata,
    *_audience(),
    Column("lists", BigInteger, nullable=False),
    Column("day", Integer, nullable=False),
    Index("shardrec_lists_by_user", "model", "user_key"),
    sqlite_with_rowid=False,
)

# One row for each list and each event type that it led to. The type is "" for an untyped event.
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

# One row for each event that has a `value` and names its list. `event` is a hash that is the same
# for a retry, so that retries are not counted twice.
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

# See `SignIn`. A row is added only if it claims events or changes the visitor's account.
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

# The next three tables are small, and each process keeps them in memory: see `site.py`.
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
    """Return a condition that selects the rows of the given user keys through the index.

    The subquery is needed because SQLite scans all rows for the direct condition.
    """
    own = table.alias()
    found = select(*(own.c[each.name] for each in table.primary_key))
    found = found.where(own.c.model == model, own.c[by].in_(keys))
    return tuple_(*table.primary_key).in_(found)


def today() -> int:
    """Return the number of days since 1970 (UTC), as the `day` columns store it."""
    return int(time.time() // 86400)

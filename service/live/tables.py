"""The tables of the live log, a stored format. To change one, raise the version of `LIVE`."""

import time

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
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


def today() -> int:
    """As a `day` column has it."""
    return int(time.time() // 86400)

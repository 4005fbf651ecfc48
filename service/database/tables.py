"""The tables of jobs, schedules and versions. To change one, raise the version of `JOBS`."""

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

from service.database.connections import Schema

metadata = MetaData()
_version = Table("shardrec_job_schema", metadata, Column("version", Integer, nullable=False))

# See `JobRow`. Times are in seconds since 1970, and `request`, `outcome` and `progress` are JSON.
jobs = Table(
    "shardrec_jobs",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("state", Text, nullable=False),
    Column("request", Text, nullable=False),
    Column("outcome", Text),
    Column("attempt", Integer, nullable=False),
    Column("ray_address", Text),
    Column("idempotency_key", Text, unique=True),
    Column("created", Double, nullable=False),
    Column("changed", Double, nullable=False),
    Column("machine", Text),
    Column("heartbeat", Double),
    Column("progress", Text),
    Column("takeovers", Integer, nullable=False, server_default="0"),
    Index("shardrec_jobs_by_state", "state"),
)

schedules = Table(
    "shardrec_schedules",
    metadata,
    Column("model", Text, primary_key=True),
    Column("schedule", Text, nullable=False),  # JSON: see `StoredSchedule`
)

# The tables below are only for a home in a bucket. Otherwise the models folder holds this state.

# This table has one row once the home is in a bucket.
buckets = Table("shardrec_buckets", metadata, Column("bucket", Text, primary_key=True))

models = Table(
    "shardrec_models",
    metadata,
    Column("model", Text, primary_key=True),
    Column("last", Integer, nullable=False),  # the highest version number so far
    Column("pointer", Text),  # JSON: see `Pointer`
    Column("revision", Text, nullable=False),  # changes with the model or any of its versions
)

# A row without a `number` stands for files that are being uploaded or are waiting to be removed.
versions = Table(
    "shardrec_versions",
    metadata,
    Column("location", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("number", Integer),
    Column("manifest", Text),
    Column("began", Double, nullable=False),
    Index("shardrec_versions_by_number", "model", "number", unique=True),
)


def _upgrade(connection: sa.Connection, stored: int) -> None:
    """Convert the jobs of format 6 and earlier, which were always in SQLite.

    Those releases kept the schema version in SQLite's `user_version`.
    """
    if connection.dialect.name != "sqlite":
        return
    if sa.inspect(connection).has_table("jobs"):
        kept = "number, id, state, outcome, attempt, ray_address, idempotency_key, created, changed"
        connection.exec_driver_sql(
            f"INSERT INTO {jobs.name} ({kept}, request) SELECT {kept}, job_order FROM jobs"
        )
        connection.exec_driver_sql("DROP TABLE jobs")
    connection.exec_driver_sql("PRAGMA user_version = 3")  # makes old releases reject the file


JOBS = Schema(
    title="job database",
    file="jobs.sqlite",
    version=3,
    version_table=_version,
    upgrade=_upgrade,
    tables_to_copy=lambda source, target: [jobs, schedules],
    has_write_ahead_log=False,
)

"""Counts 26 id columns, replaces the ids by their ranks, and writes 16 partitions."""

import sys

import duckdb

log, out = sys.argv[1:]
db = duckdb.connect(
    config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
)
db.read_parquet(log).create_view("log")
ids = [f"c{number}" for number in range(26)]
for name in ids:
    db.execute(
        f"CREATE TABLE v{name} AS SELECT {name} AS id, "
        f"(row_number() OVER (ORDER BY count(*) DESC, {name}))::INT AS row FROM log GROUP BY {name}"
    )
rows = ", ".join(f"v{name}.row AS {name}" for name in ids)
joins = " ".join(f"LEFT JOIN v{name} ON v{name}.id = log.{name}" for name in ids)
numbers = ", ".join(f"n{number}" for number in range(13))
db.sql(
    f"SELECT {rows}, {numbers}, label, hash(log.c0, log.c1, n0) % 16 AS part FROM log {joins}"
).write_parquet(out, partition_by=["part"], overwrite=True)

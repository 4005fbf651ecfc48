"""Opens DuckDB, which runs the joins, group-bys and sorts inside a task and can spill to disk.

No SQL text contains user input: columns have fixed names, and values are passed as parameters.
"""

import errno
import glob
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import duckdb
import pyarrow as pa

Connection: TypeAlias = duckdb.DuckDBPyConnection
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    # By default, DuckDB would download extensions.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # A task has one CPU, and a single thread makes floating-point sums reproducible.
    "threads": 1,
    "memory_limit": "1GB",
}


@contextmanager
def database(
    scratch: Path, **tables: pa.Table | Mapping[str, object] | Sequence[Path]
) -> Iterator[Connection]:
    """Yield a connection with one view per keyword argument.

    Each argument is an Arrow table, a mapping of column names to arrays, or a list of Parquet
    files.
    """
    with (
        tempfile.TemporaryDirectory(dir=scratch) as spill,
        duckdb.connect(config=_SETTINGS | {"temp_directory": spill}) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        for name, table in tables.items():
            if isinstance(table, Sequence):
                add_files(connection, name, table)
            else:
                connection.register(name, pa.table(table))
        try:
            yield connection
        except duckdb.IOException as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise


def add_files(connection: Connection, name: str, files: Sequence[Path]) -> None:
    """Create a view over Parquet files.

    The paths are taken literally: they may contain wildcards, or look like Hive partitions.
    """
    paths = [glob.escape(str(file)) for file in files]
    connection.read_parquet(paths, hive_partitioning=False).create_view(name)

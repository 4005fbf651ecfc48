"""Opens the source of an upload as a binary file, without importing a data frame library."""

import io
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol


class DataFrame(Protocol):
    """A pandas or Polars data frame."""

    @property
    def columns(self) -> Any: ...


Uploadable = str | os.PathLike[str] | bytes | DataFrame


def prepare_upload(source: Uploadable, path: str | None) -> tuple[str, Callable[[], IO[bytes]]]:
    """Return the path in the data root, and a function that opens the content."""
    if isinstance(source, str | os.PathLike):
        file = Path(source)
        return path or file.name, lambda: file.open("rb")
    if not path:
        raise ValueError("Give a `path` for the server to store this under, such as orders.csv.")
    if isinstance(source, bytes):
        return path, partial(io.BytesIO, source)
    return path, partial(_written, _frame_writer(source, PurePosixPath(path).suffix.lower()))


def _frame_writer(frame: Any, suffix: str) -> Callable[[IO[bytes]], object]:
    if suffix not in (".csv", ".parquet"):
        raise ValueError("The `path` of a data frame must end in .csv or .parquet.")
    if hasattr(type(frame), "write_csv"):
        return frame.write_csv if suffix == ".csv" else frame.write_parquet
    if not hasattr(type(frame), "to_csv"):
        raise TypeError("Upload a file's path, bytes, or a data frame of pandas or Polars.")
    named_levels = [name for name in frame.index.names if name and name not in frame.columns]
    if named_levels:  # keep an index of ids, but not an unnamed row counter
        frame = frame.reset_index(named_levels)
    return partial(frame.to_csv if suffix == ".csv" else frame.to_parquet, index=False)


def _written(write: Callable[[IO[bytes]], object]) -> IO[bytes]:
    """Write to a temporary file and return it, so that a large frame is not in memory twice."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        write(file)
    except BaseException:
        file.close()
        raise
    return file

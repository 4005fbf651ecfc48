"""Opens what is to be uploaded as a binary file. It imports no library of data frames."""

import io
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol


class DataFrame(Protocol):
    """Of pandas or Polars."""

    @property
    def columns(self) -> Any: ...


Uploadable = str | os.PathLike[str] | bytes | DataFrame


def prepare_upload(source: Uploadable, path: str | None) -> tuple[str, Callable[[], IO[bytes]]]:
    """The path in the data root, and what opens the content."""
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
    if named_levels:  # such as an index of ids, and unlike one that only counts the rows
        frame = frame.reset_index(named_levels)
    return partial(frame.to_csv if suffix == ".csv" else frame.to_parquet, index=False)


def _written(write: Callable[[IO[bytes]], object]) -> IO[bytes]:
    """On disk, so that a large frame is not in memory twice."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        write(file)
    except BaseException:
        file.close()
        raise
    return file

"""Converts a pandas, Polars or Arrow data frame to an Arrow table, for training and scoring."""

from collections import Counter
from typing import Any

import pyarrow as pa

from recommender.errors import InputError, quoted


def is_frame(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or type(value).__name__ == "LazyFrame"


def as_table(frame: Any, field: str) -> pa.Table:
    """Convert a data frame to an Arrow table. `field` names the frame in error messages."""
    library = type(frame).__module__.partition(".")[0]
    try:
        if library == "pandas":
            table = _from_pandas(frame, field)
        elif library == "polars":  # its Arrow stream has categorical types that Parquet rejects
            table = frame.lazy().collect().to_arrow()
        else:
            table = pa.table(frame)
    except (pa.ArrowException, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"this data frame cannot be read: {error}.", field) from None
    if not table.num_columns:
        raise InputError("this data frame has no columns.", field)
    return table


def _from_pandas(frame: Any, field: str) -> pa.Table:
    """Convert a pandas frame, in which a named index becomes a column.

    Intervals and periods become text, and so does a column of mixed values such as 7 and "A7".
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.reset_index(drop=True).rename(columns=str)
    for name, count in Counter(frame.columns).items():
        if count > 1:
            raise InputError(f"this data frame has two columns named {quoted(name)}.", field)
    for name, column in frame.items():
        values = column.cat.categories if column.dtype == "category" else column
        kinds = set(map(type, values.dropna())) if values.dtype == object else set()
        if values.dtype.name.startswith(("interval", "period")) or kinds > {str}:
            frame[name] = column.astype(object).astype("string")
    return pa.Table.from_pandas(frame, preserve_index=False)

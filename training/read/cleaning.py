"""Turns a file's markers of missing values into nulls, and its decimal commas into points."""

from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.values import decimal_mark, with_decimal_point, without_currency
from training.read.arrow_text import as_text


def without_markers(table: pa.Table, missing: Sequence[str]) -> pa.Table:
    if not missing:
        return table
    columns = [
        pc.if_else(pc.is_in(pc.utf8_trim_whitespace(as_text(each)), pa.array(missing)), None, each)
        for each in table.columns
    ]
    return pa.table(columns, table.column_names)


def written_numbers(table: pa.Table, numeric: Collection[str]) -> dict[str, pa.ChunkedArray]:
    """Return the `numeric` columns that are text. A typed number has no decimal mark."""
    names = [name for name in table.column_names if name in numeric]
    return {name: table[name] for name in names if table[name].type == pa.string()}


def has_ambiguous_number(columns: Iterable[pa.ChunkedArray]) -> bool:
    """Return whether any value looks like `1.234`, where the mark may be decimal or thousands."""
    pattern = r"(^|[^\d.,])[1-9]\d{0,2}[.,]\d{3}($|[^\d.,])"
    return any(pc.any(pc.match_substring_regex(each, pattern)).as_py() for each in columns)


def proven_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """Return the decimal mark that these numbers reveal, or None if they reveal none or both."""
    marks = set()
    for column in columns:
        marked = column.filter(pc.match_substring_regex(column, "[.,]")).unique()
        marks |= {decimal_mark(without_currency(text.strip())) for text in marked.to_pylist()}
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def with_decimal_points(column: pa.ChunkedArray, mark: str | None) -> pa.ChunkedArray | pa.Array:
    if mark != "," and not pc.any(pc.match_substring(column, ",")).as_py():
        return column
    encoded = column.combine_chunks().dictionary_encode()
    texts = [without_currency(text.strip()) for text in encoded.dictionary.to_pylist()]
    numbers = pa.array([with_decimal_point(text, mark) for text in texts], pa.string())
    return numbers.take(encoded.indices)

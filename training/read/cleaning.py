"""Turns a file's markers of missing values into nulls, and its decimal commas into points."""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.values import decimal_mark, with_decimal_point, without_currency


class ValueCleaner:
    """Cleans the chunks of one file, in order, and infers the file's decimal mark from them."""

    def __init__(
        self,
        missing: Sequence[str],
        numeric: Collection[str],
        decimal: str | None,
        usual_decimal: str | None = None,
    ) -> None:
        """`usual_decimal` applies while neither `decimal` nor the file's numbers give the mark."""
        self._missing = missing
        self._numeric = numeric
        self._decimal = decimal
        self._usual_decimal = usual_decimal

    def __call__(self, table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if self._missing:
            for name, column in columns.items():
                absent = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(self._missing))
                columns[name] = pc.if_else(absent, None, column)
        return pa.table(columns | self._with_decimal_points(columns))

    def _with_decimal_points(self, columns: dict[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        """The numeric columns, rewritten. The file's other numbers decide what `1,234` means."""
        numeric = {name: columns[name] for name in self._numeric if name in columns}
        if not any(map(_has_commas, numeric.values())) and self._decimal != ",":
            return {}
        # Dictionary encoding lets each distinct value be rewritten once.
        encoded = {
            name: column.combine_chunks().dictionary_encode() for name, column in numeric.items()
        }
        distinct = {
            name: [without_currency(text.strip()) for text in column.dictionary.to_pylist()]
            for name, column in encoded.items()
        }
        if self._decimal is None:
            marks = {decimal_mark(text) for texts in distinct.values() for text in texts} - {None}
            if len(marks) == 1:
                self._decimal = marks.pop()
        mark = self._decimal or self._usual_decimal
        rewritten = {}
        for name, texts in distinct.items():
            numbers = pa.array([with_decimal_point(text, mark) for text in texts], pa.string())
            rewritten[name] = numbers.take(encoded[name].indices)
        return rewritten


def _has_commas(column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring(column, ",")).as_py())

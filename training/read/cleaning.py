"""A file's text with its markers of missing values blanked, and its decimal commas made points."""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recommender.data.values import decimal_mark, with_decimal_point


class ValueCleaner:
    """For the chunks of one file, in order: it learns the file's decimal mark from them."""

    def __init__(
        self,
        missing: Sequence[str],
        numeric: Collection[str],
        decimal: str | None,
        usual_decimal: str | None = None,
    ) -> None:
        """`usual_decimal` stands where the file's own numbers do not show its decimal mark."""
        self._missing, self._numeric = missing, numeric
        self._decimal, self._usual_decimal = decimal, usual_decimal

    def __call__(self, table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if self._missing:
            for name, column in columns.items():
                absent = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(self._missing))
                columns[name] = pc.if_else(absent, None, column)
        return pa.table(columns | self._with_points(columns))

    def _with_points(self, columns: dict[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        """`1,234` and `1.234` are read by what the file's other numbers show of its habit."""
        numeric = {name: columns[name] for name in self._numeric if name in columns}
        commas = any(pc.any(pc.match_substring(c, ",")).as_py() for c in numeric.values())
        if not commas and self._decimal != ",":
            return {}
        coded = {
            name: column.combine_chunks().dictionary_encode() for name, column in numeric.items()
        }
        texts = {name: [t.strip() for t in c.dictionary.to_pylist()] for name, c in coded.items()}
        if self._decimal is None:
            marks = {decimal_mark(text) for own in texts.values() for text in own} - {None}
            self._decimal = marks.pop() if len(marks) == 1 else None
        mark = self._decimal or self._usual_decimal
        plain = {name: [with_decimal_point(t, mark) for t in texts[name]] for name in texts}
        return {
            name: pa.array(plain[name], pa.string()).take(coded[name].indices) for name in plain
        }

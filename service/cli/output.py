"""Writes rows as CSV, TSV, JSON Lines or Parquet. A file appears whole, or not at all."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.errors import InputError

_CODECS = {".gz": "gzip", ".zst": "zstd"}
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_TEMPTING = (
    r"(?i)^([\t\r']|\s*([=+\-@#]|[$€£(.]?\s*[0-9]|(true|false)\s*$)|[a-z]{3,9}[ \-/.]?[0-9]{1,4}$)"
)


def write_rows(tables: Iterable[pa.Table], path: Path | None, spreadsheet: bool) -> None:
    """There must be a table, even if it has no rows."""
    if path is None:
        return _delimited(tables, sys.stdout.buffer, ",", spreadsheet)
    codec = _CODECS.get(path.suffix.lower())
    kind = (Path(path.stem) if codec else path).suffix.lower()
    if spreadsheet and kind in (".parquet", ".jsonl"):
        raise InputError("applies only to CSV and TSV.", "--spreadsheet")
    if kind not in ("", ".csv", ".tsv", ".txt", ".jsonl", ".parquet") or (
        codec and kind == ".parquet"
    ):
        raise InputError("must be .csv, .tsv, .jsonl or .parquet.", "--output")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}.", "--output")
    is_device = path.exists() and not path.is_file()
    path = path if is_device else path.resolve()  # a link's target is what gets replaced
    partial = path if is_device else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as raw, pa.output_stream(raw, compression=codec) as file:
            if kind == ".parquet":
                _parquet(tables, file)
            elif kind == ".jsonl":
                for table in tables:
                    file.write(b"".join(orjson.dumps(row) + b"\n" for row in table.to_pylist()))
            else:
                _delimited(tables, file, "\t" if kind == ".tsv" else ",", spreadsheet)
        if not is_device:
            partial.replace(path)
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)


def _parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    with ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)


def _delimited(
    tables: Iterable[pa.Table], file: IO[bytes], separator: str, spreadsheet: bool
) -> None:
    for number, table in enumerate(tables):
        if not number:
            names = _cells(pa.array(table.column_names), spreadsheet).to_pylist()
            # Without the mark, Excel reads UTF-8 as its local code page.
            file.write(("\ufeff" * spreadsheet + separator.join(names) + "\n").encode())
        cells = [_cells(column, spreadsheet) for column in table.columns]
        lines = pc.binary_join_element_wise(*cells, separator).to_pylist()
        file.write("".join(f"{line}\n" for line in lines).encode())


def _cells(column: pa.Array | pa.ChunkedArray, spreadsheet: bool) -> pa.Array:
    text = column.cast(pa.string()).fill_null("")
    if not pa.types.is_string(column.type):
        return text
    if spreadsheet:
        marked = pc.binary_join_element_wise("'", text, "")
        text = pc.if_else(pc.match_substring_regex(text, _TEMPTING), marked, text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]|^\s|\s$'), quoted, text)

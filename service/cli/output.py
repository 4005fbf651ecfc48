"""Writes rows as CSV, TSV, JSON Lines or Parquet. Files are written atomically."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.errors import InputError, quoted
from recommender.files import replacing
from recommender.storage import s3
from training.read.paths import refuse_other_urls

_CODECS = {".gz": "gzip", ".zst": "zstd"}
# Text that a spreadsheet would evaluate, or convert to a number, a date or a boolean.
_SPREADSHEET_WOULD_CONVERT = (
    r"(?i)^([\t\r']|\s*([=+\-@#]|[$€£(.]?\s*[0-9]|(true|false)\s*$)|[a-z]{3,9}[ \-/.]?[0-9]{1,4}$)"
)


# Text that a spreadsheet would evaluate as a formula: anything that starts with `=`, and anything
# that starts with `+`, `-` or `@` unless it is a plain id or number (`_HARMLESS`).
_MAY_BE_FORMULA = r"^[\s\x00]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]"
_HARMLESS = r"^[+\-@][\pL\pN_.,@ \-]*$|^[+\-][0-9.]+[eE][+\-][0-9]+$"


def write_rows(tables: Iterable[pa.Table], output: str | None, spreadsheet: bool) -> None:
    """Write tables to a path or an s3:// address, or as CSV to standard output for None.

    `tables` must hold at least one table, even if it has no rows.
    """
    if output is None:
        return _delimited(tables, sys.stdout.buffer, ",", spreadsheet)
    path = Path(output)
    codec = _CODECS.get(path.suffix.lower())
    kind = _format_suffix(path, is_compressed=codec is not None, spreadsheet=spreadsheet)
    with (
        _uploading(output) if output.startswith(s3.SCHEME) else _replacing(output) as partial,
        partial.open("wb") as raw,
        pa.output_stream(raw, compression=codec) as file,
    ):
        if kind == ".parquet":
            _parquet(tables, file)
        elif kind == ".jsonl":
            _json_lines(tables, file)
        else:
            _delimited(tables, file, "\t" if kind == ".tsv" else ",", spreadsheet)


def _format_suffix(path: Path, is_compressed: bool, spreadsheet: bool) -> str:
    """Return the format's suffix, such as `.csv` for `rows.csv.gz`. Raise if it is unsupported."""
    uncompressed = Path(path.stem) if is_compressed else path
    suffix = uncompressed.suffix.lower()
    if spreadsheet and suffix in (".parquet", ".jsonl"):
        raise InputError("applies only to CSV and TSV.", "--spreadsheet")
    is_known = suffix in ("", ".csv", ".tsv", ".txt", ".jsonl", ".parquet")
    if not is_known or (is_compressed and suffix == ".parquet"):
        raise InputError("must be .csv, .tsv, .jsonl or .parquet.", "--output")
    return suffix


@contextmanager
def _uploading(url: str) -> Iterator[Path]:
    """Check the address, yield a local path to write to, and then upload that file."""
    path = s3.object_path(url, "--output")
    if "/" not in path or url.endswith("/"):
        raise InputError(f"{quoted(url)} is a folder. Name a file in it.", "--output")
    s3.require_bucket(path, "--output")
    with tempfile.TemporaryDirectory(prefix="shardrec-output-") as folder:
        partial = Path(folder) / "rows"
        yield partial
        rows = partial.open("rb")
    with rows:  # the file is already unlinked, so an interrupted upload leaves nothing behind
        s3.upload(rows, path)


@contextmanager
def _replacing(output: str) -> Iterator[Path]:
    """Yield a temporary path that replaces `output` if the `with` block succeeds."""
    refuse_other_urls(output, "--output")
    path = Path(output)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.", "--output")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}.", "--output")
    if path.exists() and not path.is_file():
        yield path  # a device or a pipe cannot be replaced
        return
    with replacing(path.resolve()) as unfinished:  # a link's target is what gets replaced
        yield unfinished


def _json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        file.write(b"".join(orjson.dumps(row) + b"\n" for row in table.to_pylist()))


def _parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    with ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)


def _delimited(
    tables: Iterable[pa.Table], file: IO[bytes], separator: str, spreadsheet: bool
) -> None:
    for number, table in enumerate(tables):
        if number == 0:
            names = _cells(pa.array(table.column_names), spreadsheet).to_pylist()
            # Without a byte order mark, Excel reads UTF-8 as its local code page.
            byte_order_mark = "\ufeff" if spreadsheet else ""
            file.write(f"{byte_order_mark}{separator.join(names)}\n".encode())
        cells = [_cells(column, spreadsheet) for column in table.columns]
        lines = pc.binary_join_element_wise(*cells, separator).to_pylist()
        file.write("".join(f"{line}\n" for line in lines).encode())


def _cells(column: pa.Array | pa.ChunkedArray, spreadsheet: bool) -> pa.Array:
    """Return the values as CSV cells. A leading `'` makes a spreadsheet keep text as text."""
    text = column.cast(pa.string()).fill_null("")
    if not pa.types.is_string(column.type):
        return text
    if spreadsheet:
        is_marked = pc.match_substring_regex(
            text, f"{_SPREADSHEET_WOULD_CONVERT}|{_MAY_BE_FORMULA}"
        )
    else:
        is_marked = pc.match_substring_regex(text, _MAY_BE_FORMULA)
        is_marked = pc.and_not(is_marked, pc.match_substring_regex(text, _HARMLESS))
    text = pc.if_else(is_marked, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]|^\s|\s$'), quoted, text)

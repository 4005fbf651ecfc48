"""Reads Excel and OpenDocument workbooks. Each sheet is exported as CSV, and read as that."""

import json
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from recommender.config.job import Format
from recommender.data.frame import fold
from recommender.errors import InputError, quoted, suggest
from training.read import sheet_export
from training.read.archives import DAMAGE, is_zip
from training.read.chunk import Chunk
from training.read.compression import (
    BLOCK_BYTES,
    decompressed,
    first_bytes,
    require_modest_expansion,
)
from training.read.datafile import DataFile
from training.read.delimited import DelimitedReader
from training.read.local import LocalFile

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"  # also the wrapper of a workbook that has a password
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}


def is_workbook(file: DataFile) -> bool:
    if not is_zip(file):
        return first_bytes(file).startswith(_OLD_EXCEL)
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as zipped:
            members = zipped.infolist()
    except (OSError, *DAMAGE):
        raise file.damaged() from None
    require_modest_expansion(file, sum(member.file_size for member in members))
    return any(member.filename in _WORKBOOK_PARTS for member in members)


def copy_sheets(workbook: DataFile, wanted: Sequence[str], folder: Path) -> list[DataFile]:
    """Export the `wanted` sheets, or by default all visible ones, as CSV files in `folder`."""
    path = folder / "workbook"
    with decompressed(workbook) as stream, path.open("wb") as copy:
        shutil.copyfileobj(stream, copy, BLOCK_BYTES)
    command = [sys.executable, "-P", "-m", sheet_export.__name__, str(path), str(folder), *wanted]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    path.unlink()
    if done.returncode:
        raise _failure(workbook, done.returncode)

    names: list[str] = json.loads(done.stdout)
    sheets: list[DataFile] = []
    for number, name in enumerate(names):
        if (folder / f"{number}.csv").exists():
            file = LocalFile.at(folder / f"{number}.csv", f"{workbook.name}/{name}")
            identity = (workbook.identity, name)
            sheets.append(replace(file, identity=identity, modified=workbook.modified, sheet=name))
    copied = {fold(str(sheet.sheet)) for sheet in sheets}
    for name in wanted:
        if fold(name) not in copied:
            raise InputError(f"{workbook.name} has no sheet {quoted(name)}. {suggest(name, names)}")
    return sheets


def _failure(workbook: DataFile, status: int) -> InputError:
    if status == sheet_export.HAS_PASSWORD:
        return InputError(f"{workbook.name} has a password. Save it without one.")
    if status == sheet_export.IS_TOO_LARGE or status < 0:
        return InputError(
            f"{workbook.name} has a sheet that spans more than 100 million cells, or needs more "
            f"than {sheet_export.MAX_MEMORY_BYTES >> 30} GiB of memory, or more disk space than is "
            "free. Save it as CSV."
        )
    return InputError(f"Cannot read {workbook.name}: it is damaged, or is not a workbook.")


def choose_sheets(sheets: list[DataFile], expected: Collection[str]) -> list[DataFile]:
    """Return the sheet with the most `expected` columns, or raise InputError on a tie.

    If no column is expected, return all non-empty sheets.
    """
    filled = [sheet for sheet in sheets if sheet.size]
    if len(filled) <= 1 or not expected:
        return filled or sheets[:1]
    names = set(map(fold, expected))
    counts = [
        len(names & set(map(fold, SheetReader(sheet, Format(), None, expected).columns)))
        for sheet in filled
    ]
    best = [sheet for sheet, count in zip(filled, counts, strict=True) if count == max(counts)]
    if len(best) > 1:
        listed = ", ".join(quoted(sheet.sheet) for sheet in best[:10])
        raise InputError(
            f"The rows could be on any of the sheets {listed}. Name one or several in "
            f"`format.sheet`, or write the path as {quoted(best[0].name)}."
        )
    return best


class SheetReader(DelimitedReader):
    """Reads a sheet's CSV copy. Titles, empty rows and repeated headers are handled as in CSV."""

    def __init__(
        self, file: DataFile, form: Format, columns: Sequence[str] | None, expected: Collection[str]
    ) -> None:
        form = form.model_copy(update={"separator": ",", "encoding": "utf-8"})
        super().__init__(file, form, columns, expected)

    def chunks(self) -> Iterator[Chunk]:
        for chunk in super().chunks():
            columns = [
                pc.replace_substring(column, sheet_export.LINE_BREAK, "\n")
                for column in chunk.table.columns
            ]
            yield replace(chunk, table=pa.table(columns, self.columns), unit="row")

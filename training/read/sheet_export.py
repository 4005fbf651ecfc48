"""A program that writes a workbook's sheets as CSV, one line per row.

    python -m training.read.sheet_export WORKBOOK FOLDER [SHEET ...]

calamine holds a whole sheet in memory, and a small file can describe a huge sheet. Running it in a
separate process lets us limit its memory, and keeps it from blocking a server's other threads.
"""

import csv
import json
import resource
import sys
from pathlib import Path

import python_calamine as calamine

MAX_MEMORY_BYTES = 4 << 30
LINE_BREAK = "\u2028"
"""Replaces a line break inside a cell, so that CSV line numbers equal the sheet's row numbers."""
HAS_PASSWORD = 3
IS_DAMAGED = 4
IS_TOO_LARGE = 5


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n").replace("\n", LINE_BREAK)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def export(path: Path, folder: Path, wanted: list[str]) -> list[str]:
    """Write each `wanted` sheet as `N.csv`, and return the names of all sheets.

    N is the sheet's index. If `wanted` is empty, every visible sheet is written.
    """
    with path.open("rb") as file:  # given a path, calamine would trust its suffix
        workbook = calamine.CalamineWorkbook.from_filelike(file)
    wanted = [name.strip().casefold() for name in wanted]
    for number, about in enumerate(workbook.sheets_metadata):
        is_chosen = about.visible == calamine.SheetVisibleEnum.Visible
        if wanted:
            is_chosen = about.name.strip().casefold() in wanted
        if not is_chosen or about.typ != calamine.SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_index(number)
        with (folder / f"{number}.csv").open("w", encoding="utf-8", newline="") as out:
            if sheet.height:
                rows = (map(_text, row) for row in sheet.iter_rows())
                csv.writer(out, lineterminator="\n").writerows(rows)
    return workbook.sheet_names


def main(path: str, folder: str, *wanted: str) -> int:
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or soft > MAX_MEMORY_BYTES:
            resource.setrlimit(kind, (MAX_MEMORY_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it is refused memory
    try:
        print(json.dumps(export(Path(path), Path(folder), list(wanted))))
    except calamine.PasswordError:
        return HAS_PASSWORD
    except calamine.CalamineError as error:
        return IS_TOO_LARGE if "limit" in str(error) else IS_DAMAGED
    except (MemoryError, OSError):
        return IS_TOO_LARGE
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

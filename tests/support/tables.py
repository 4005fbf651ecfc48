"""Reads rows as a job would, and writes them in the forms that need a library."""

import datetime
from pathlib import Path

import xlsxwriter

from recommender.config.job import Format
from training.read.paths import DataRoot
from training.read.source import FileSource, ReadOptions
from training.read.staging import Staging

CASES = Path(__file__).parents[1] / "fixtures" / "cases"


def read_chunks(folder, path, expected=(), columns=None, **form):
    reading = ReadOptions(Format(**form), columns, expected)
    with Staging(DataRoot(folder)) as staging:
        files = staging.files([path], "data.train", reading.format.sheet, expected)
        return [chunk for file in files for chunk in FileSource(file, reading).chunks()]


def read_rows(folder, path, expected=(), columns=None, **form):
    """Each a dict. With `expected`, of those columns alone."""
    chunks = read_chunks(folder, path, expected, columns, **form)
    assert not [bad for chunk in chunks for bad in chunk.bad_rows({})]
    tables = [chunk.table.select(expected) if expected else chunk.table for chunk in chunks]
    return [row for table in tables for row in table.to_pylist()]


def write_workbook(path, hidden=(), **sheets):
    """Each sheet is a list of rows. Values keep their types, and no text becomes a formula."""
    options = {"strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(path, options) as workbook:
        as_time = workbook.add_format({"num_format": "dd/mm/yy hh:mm"})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            if name in hidden:
                sheet.hide()
            for number, row in enumerate(rows):
                for place, value in enumerate(row):
                    style = as_time if isinstance(value, datetime.date) else None
                    sheet.write(number, place, value, style)


def with_header(frame):
    return [list(frame.columns), *frame.astype(object).values.tolist()]

"""The first rows of each table, as a job would read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from recommender.config.job import Query
from recommender.errors import InputError, shortened
from training.draft.document import Draft
from training.draft.log_choice import likeliest_log, with_log_first
from training.draft.tables import HeaderChoices, Table, open_tables
from training.read.paths import DataRoot
from training.read.staging import Staging

PREVIEW_ROWS = 10
MAX_CELL_LENGTH = 200
_QUERY_ROWS = 1000  # enough to tell a log from a side table


@dataclass(frozen=True)
class TablePreview:
    """A table's columns and first rows. Values are text, and long ones are cut short."""

    name: str
    paths: list[str | Query]
    """What names this table alone. For an archive or a workbook, they go into the file."""
    files: int
    has_header: bool
    likeliest_log: bool
    """Whether, of the tables that were given, this one looks most like a log of events."""
    columns: list[str]
    rows: list[list[str | None]]


def preview_tables(
    root: DataRoot, paths: Sequence[str | Query], headers: HeaderChoices
) -> list[TablePreview]:
    """Return the tables that a draft of these paths would have, in the same order."""
    with Staging(root, query_rows=_QUERY_ROWS) as staging:
        tables = with_log_first(open_tables(staging, paths, "path", headers, Draft()), len(paths))
        log = likeliest_log(tables)
        return [_preview(table, table is log) for table in tables]


def _preview(table: Table, is_log: bool) -> TablePreview:
    rows = table.first_rows(PREVIEW_ROWS)
    if rows is None:
        raise InputError(f"{table.name} has no rows.", "path")
    return TablePreview(
        name=table.name,
        paths=table.paths,
        files=len(table.sources),
        has_header=table.made_up_names is None,
        likeliest_log=is_log,
        columns=rows.column_names,
        rows=[[_cell(value) for value in row.values()] for row in rows.to_pylist()],
    )


def _cell(value: str | None) -> str | None:
    return value and shortened(value, MAX_CELL_LENGTH)

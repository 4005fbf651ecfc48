"""The first rows of each table, as a job would read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from recommender.config.job import Query
from recommender.errors import InputError, shortened
from training.draft.document import Draft
from training.draft.tables import Table, open_tables
from training.read.paths import DataRoot
from training.read.staging import Staging

PREVIEW_ROWS = 10
MAX_CELL_LENGTH = 200


@dataclass(frozen=True)
class TablePreview:
    """A table's columns and first rows. Values are text, and long ones are cut short."""

    name: str
    files: int
    columns: list[str]
    rows: list[list[str | None]]


def preview_tables(root: DataRoot, paths: Sequence[str | Query]) -> list[TablePreview]:
    """The log, and then the side tables: the tables that a draft of these paths would have."""
    with Staging(root, query_rows=PREVIEW_ROWS) as staging:
        return list(map(_preview, open_tables(staging, paths, "path", [], Draft())))


def _preview(table: Table) -> TablePreview:
    for source in table.sources:
        for chunk in source.chunks():
            if len(chunk.table):
                rows = chunk.table.slice(0, PREVIEW_ROWS).to_pylist()
                cells = [[_cell(value) for value in row.values()] for row in rows]
                return TablePreview(table.name, len(table.sources), chunk.table.column_names, cells)
    raise InputError(f"{table.name} has no rows.", "path")


def _cell(value: str | None) -> str | None:
    return value and shortened(value, MAX_CELL_LENGTH)

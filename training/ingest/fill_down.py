"""Implements `fill_down`, for exports that give an order's details only on its first line."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embeddings.keys import MISSING_KEY
from recommender.store.side_tables import KEY_COLUMN, SideTable
from recommender.tasks import Tasks
from training.read.arrow_column import frame_of
from training.read.arrow_text import as_text
from training.read.source import FileSource


def fill_down(
    tasks: Tasks, sources: Sequence[FileSource], group: str | None, own: Collection[str | None]
) -> None:
    """Make the sources fill each blank with the first value among the rows of its `group`.

    The `own` columns, such as the item, differ between a group's rows, and are not filled.
    """
    sources = [source for source in sources if group in source.columns]
    if group is None or not sources:
        return
    for source in sources:
        source.fill = None
    firsts = _firsts(tasks.map("fill down", partial(_firsts_in, group, own), sources))
    for source in sources:
        source.fill = partial(_filled, group, SideTable(firsts))


def _firsts_in(group: str, own: Collection[str | None], source: FileSource) -> pa.Table:
    tables = [pa.table({KEY_COLUMN: np.empty(0, np.int64)})]
    for chunk in source.chunks():
        names = [name for name in chunk.table.column_names if name != group and name not in own]
        keys = frame_of(chunk.table).keys(group)
        values = {name: _blanks_as_nulls(chunk.table[name]) for name in names}
        tables.append(_firsts([pa.table(values | {KEY_COLUMN: keys}).filter(keys != MISSING_KEY)]))
    return _firsts(tables)


def _firsts(tables: Iterable[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables, promote_options="default")
    names = [name for name in table.column_names if name != KEY_COLUMN]
    places = [str(place) for place in range(len(names))]  # Arrow reads a dot in a name as a path
    by_place = table.select([KEY_COLUMN, *names]).rename_columns(["key", *places])
    groups = by_place.group_by("key", use_threads=False)
    aggregated = groups.aggregate([(place, "first") for place in places])
    return aggregated.rename_columns([KEY_COLUMN, *names])


def _filled(group: str, firsts: SideTable, table: pa.Table) -> pa.Table:
    rows = firsts.find(frame_of(table).keys(group))
    for place, name in enumerate(table.column_names):
        if name in firsts.columns:
            values = firsts.table[name].take(pa.array(rows, mask=rows < 0))
            table = table.set_column(
                place, name, pc.coalesce(_blanks_as_nulls(table[name]), values)
            )
    return table


def _blanks_as_nulls(column: pa.ChunkedArray) -> pa.Array:
    texts = as_text(column)
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(texts), ""), None, texts)

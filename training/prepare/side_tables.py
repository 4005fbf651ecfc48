"""Reads the side tables whole."""

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, canonical_id
from recommender.config.job import Join
from recommender.data.frame import Frame
from recommender.errors import InputError, quoted
from recommender.store.side_tables import KEY_COLUMN, SideTable
from training.read.chunk import BadRow, Chunk
from training.read.source import FileSource

ID_COLUMN = "\x00id"


def read_side(
    join: Join, field: str, sources: list[FileSource], columns: list[str]
) -> tuple[SideTable, list[Chunk], list[BadRow]]:
    """The table, the chunks that it came from, and the rows that could not be read."""
    own_key = join.keys[1]
    chunks = [chunk for source in sources for chunk in source.chunks()]
    tables, bad = [], []
    for chunk in chunks:
        keys = Frame.of(chunk.table, [own_key]).keys(own_key)
        keyless = np.flatnonzero(keys == MISSING_KEY).tolist()
        bad += chunk.bad_rows(dict.fromkeys(keyless, (own_key, "the key is missing")))
        present, blank = chunk.table.column_names, pa.nulls(len(keys), pa.string())
        own = {name: chunk.table[name] if name in present else blank for name in columns}
        tables.append(pa.table(own | {ID_COLUMN: chunk.table[own_key], KEY_COLUMN: keys}))
    if not sum(map(len, tables)):
        raise InputError(bad[0].message if bad else f"{sources[0].file.name} has no rows.", field)
    table = pa.concat_tables(tables)
    keys = table[KEY_COLUMN].to_numpy()
    order = np.arange(len(keys))[:: -1 if join.duplicates == "last" else 1]
    distinct, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    repeated = distinct[(counts > 1) & (distinct != MISSING_KEY)]
    if len(repeated) and join.duplicates == "error":
        first = np.flatnonzero(np.isin(keys, repeated))[0]
        places = [chunk.place(line) for chunk in chunks for line in chunk.lines]
        one, other = (places[row] for row in np.flatnonzero(keys == keys[first])[:2])
        raise InputError(
            f"the key {quoted(canonical_id(table[ID_COLUMN][first].as_py()))} is in both {one} and "
            f"{other}. Set `duplicates: first` or `duplicates: last` to keep one.",
            field,
        )
    return SideTable(table.take(order[firsts[distinct != MISSING_KEY]])), chunks, bad


def over(new: pa.Table, old: pa.Table) -> pa.Table:
    """`new`, and the rows of `old` whose keys it lacks."""
    old = old.filter(~np.isin(old[KEY_COLUMN].to_numpy(), new[KEY_COLUMN].to_numpy()))
    both = pa.concat_tables([new, old], promote_options="default")
    return both.select(new.column_names)

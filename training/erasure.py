"""Removes erased users' ids from the files that go into a new version."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.data.frame import Column, Frame
from recommender.features.schema import Schema
from recommender.log.histories import HELD_OUT
from recommender.store import layout
from recommender.store.forgotten import ForgottenUsers


def erase_from_side_tables(folder: Path, schema: Schema, forgotten: ForgottenUsers) -> None:
    """Remove erased users from the side tables in `folder`.

    Rows that belong to such a user, such as their profile or orders, are dropped. Where a table of
    items only mentions the user, the row stays and the id is set to null.
    """
    user = str(schema.user)
    for number, info in enumerate(schema.sides):
        path = folder / layout.side(number)
        if not len(forgotten.keys) or user not in (info.key, *info.columns):
            continue
        table = pq.read_table(path)
        kept = forgotten.removed_from(table) if info.key == user else table
        if user in info.columns:
            is_theirs = _names_them(kept, user, forgotten)
            if user in info.shadowed:
                column = pc.if_else(is_theirs, None, kept[user])
                kept = kept.set_column(kept.column_names.index(user), user, column)
            else:
                kept = kept.filter(~is_theirs)
        if not kept.equals(table):
            path.unlink()  # it may be a hard link to a stored version's file
            pq.write_table(kept, path)


def erase_from_version(folder: Path, schema: Schema, forgotten: ForgottenUsers) -> None:
    """Remove erased users from a version's side tables, user list and held-out rows.

    This covers users who were erased after the job read its data. Their hashed ids stay in the
    other files, and serving hides them.
    """
    if not (schema.user and len(forgotten.keys)):
        return
    erase_from_side_tables(folder, schema, forgotten)
    held_out = [path for part in HELD_OUT for path in (folder / layout.held_out(part)).glob("*")]
    for path in [*folder.glob(layout.USERS), *held_out]:
        with pq.ParquetFile(path) as rows:
            path.unlink()
            with pq.ParquetWriter(path, rows.schema_arrow) as writer:
                for batch in rows.iter_batches():
                    writer.write_batch(batch.filter(~_names_them(batch, schema.user, forgotten)))


def _names_them(rows: pa.Table, user_column: str, forgotten: ForgottenUsers) -> np.ndarray:
    users = Frame(len(rows), {user_column: Column.of(rows[user_column])}).keys(user_column)
    return forgotten.had_rows(users, None)

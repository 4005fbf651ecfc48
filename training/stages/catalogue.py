"""Merges the partitions' counts into the item catalogue and the list of users."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recommender.features.encoder import slots_of
from recommender.features.schema import Schema
from recommender.files import replacing
from recommender.models.neural.batches import ItemRows
from recommender.store import layout
from recommender.store.catalogue import (
    CONFIDENCE,
    FIRST_PART,
    LISTED,
    PEOPLE,
    POPULARITY,
    TRAIN_COUNT,
    Catalogue,
    confidence_of,
)
from recommender.store.side_tables import COMPACT, KEY_COLUMN, SideTable, load_sides
from recommender.store.version_data import VersionData
from training.database import add_files, database
from training.ingest.live_fields import LiveFieldMerger
from training.ingest.partitions import write_table
from training.ingest.side_tables import ID_COLUMN, is_in_file
from training.parent import ParentVersion
from training.prepared import PreparedData
from training.read.arrow_column import canonical_ids
from training.stages.moments import Moments
from training.stages.split import SplitLog

_TELLING_ABSENCE = 3  # expected rows from which an item's absence is evidence: the rule of three
_USERS_AT_ONCE = 1 << 18

# An item from a side table or from the parent is known from the start: its first part is training.
_ITEMS = """
    SELECT key, min(id) AS id, min(part)::UTINYINT AS part, bool_or(is_todays) AS is_todays,
        coalesce(sum(COLUMNS(['train', 'popularity', 'past', 'people'])), 0)::BIGINT
    FROM (
        SELECT *, id IS NOT NULL AS is_todays FROM counted
        UNION ALL BY NAME SELECT *, 0 AS part FROM known
    )
    GROUP BY key ORDER BY key
"""
# Each item's most frequent value. Ties go to the smallest value, so row order does not matter.
_COMMONEST = """
    SELECT key, text FROM item_values GROUP BY key, text
    QUALIFY row_number() OVER (PARTITION BY key ORDER BY sum(rows) DESC, text) = 1
"""
_USERS = """
    SELECT id, key FROM todays
    UNION SELECT id, key FROM inherited SEMI JOIN remembered USING (key)
    ORDER BY id
"""


@dataclass(frozen=True)
class ItemCounts:
    """The catalogue figures that a job's data checks and statistics need."""

    new: int
    """The number of items in this job's rows that the parent does not have."""
    unlisted: int
    numbers: Moments | None = None
    """The moments of the items' numeric features. Only for a log without labels."""


def write_catalogue(
    log: SplitLog,
    tables: list[str],
    parent: ParentVersion | None,
    live: LiveFieldMerger,
    out: PreparedData,
) -> ItemCounts:
    """Write the catalogue: the items of the log, the item tables and the parent, with counts."""
    schema, item = log.schema, str(log.schema.item)
    sides = load_sides(out.kept, schema)
    item_tables = [side for info, side in zip(schema.sides, sides, strict=True) if info.key == item]
    known = [
        (side.keys, canonical_ids(side.table[ID_COLUMN].combine_chunks()), True)
        for side in item_tables
    ]
    if parent:
        known.append((parent.catalogue.keys, parent.catalogue.table.column(0), False))
    known_items = pa.concat_tables(
        pa.table({"key": keys, "id": ids, "is_todays": np.full(len(keys), is_todays)})
        for keys, ids, is_todays in [
            (np.empty(0, np.int64), pa.array([], pa.string()), False),
            *known,
        ]
    )
    with database(log.work, counted=_files(log, "items"), known=known_items) as db:
        totals = db.sql(_ITEMS).to_arrow_table()
        logged = db.execute("SELECT DISTINCT key FROM counted WHERE id IS NOT NULL").fetchnumpy()[
            "key"
        ]
        keys = np.asarray(totals["key"])
        columns = {item: totals["id"]}
        for place, name in enumerate(schema.item_columns):
            add_files(db, "item_values", _files(log, f"values-{place}"))
            commonest = db.sql(_COMMONEST).to_arrow_table()
            columns[name] = commonest["text"].take(pc.index_in(keys, commonest["key"]))
            # Items that are in neither this job's rows nor its side tables keep the parent's
            # values.
            if parent and name in parent.catalogue.columns:
                old = parent.catalogue.table[name].take(
                    pc.index_in(keys, pa.array(parent.catalogue.keys))
                )
                columns[name] = pc.if_else(totals["is_todays"], columns[name], old)

    table = pa.table(columns | {KEY_COLUMN: keys, FIRST_PART: totals["part"]})
    table = live.written_into(table, item, schema.item_columns)
    listed = [keys]
    if schema.listed_at is not None:
        listed = [side.keys[is_in_file(side)] for side in item_tables]
        listed.append(live.items_written_since(schema.listed_at))
    table = table.append_column(LISTED, pa.array(np.isin(keys, np.concatenate(listed))))

    todays_counts = np.asarray(totals["train"])
    train_counts, popularity = todays_counts.copy(), np.asarray(totals["popularity"]).copy()
    if parent:
        # An interaction that both jobs read counts once. One that has been removed does not count.
        positions = keys.searchsorted(parent.catalogue.keys)
        most = None if schema.has_label else np.asarray(totals["past"])[positions]
        train_counts[positions] += parent.catalogue.train_counts.clip(0, most)
        popularity[positions] += parent.catalogue.positive_rows.clip(0, most)
    counts = {
        TRAIN_COUNT: train_counts,
        POPULARITY: popularity,
        PEOPLE: np.asarray(totals["people"]),
    }
    for name, values in (counts | {CONFIDENCE: confidence_of(train_counts)}).items():
        table = table.append_column(name, pa.array(values))
    catalogue = Catalogue(table)
    with replacing(out.kept / layout.CATALOGUE, log.work) as unfinished:
        catalogue.save(unfinished)

    new = len(logged) if parent is None else int((parent.catalogue.find(logged) < 0).sum())
    if schema.has_label or not len(catalogue):
        return ItemCounts(new, len(catalogue.unlisted))
    items = _encode_items(schema, sides, catalogue, todays_counts)
    with replacing(log.items_file) as unfinished:
        items.save(unfinished)
    for place, slot in enumerate(slots_of(schema.item_features)):
        if slot.table in tables:
            bags = items.bags[slot.name]
            path = log.counts_folder(str(tables.index(slot.table))) / f"items-{place}.parquet"
            write_table(pa.table({"key": bags.ids, "count": todays_counts[bags.owners]}), path)
    return ItemCounts(new, len(catalogue.unlisted), Moments.of(items.numbers, todays_counts))


def _files(log: SplitLog, name: str) -> list[Path]:
    return sorted(log.counts_folder(name).glob("*.parquet"))


def _encode_items(
    schema: Schema, sides: list[SideTable], catalogue: Catalogue, todays_counts: np.ndarray
) -> ItemRows:
    """Return the items' encoded features, with the counts by which negatives are sampled.

    Only an item with a count above 0 is sampled as a negative. If all inherited counts were kept, a
    warm start on one week's rows would push down every item that is absent that week, and its
    recommendations would narrow week by week. So an absent item keeps its count only if at least 3
    rows of it were expected (the rule of three). Other absent items get 0, and stay as the parent
    trained them.
    """
    counts = catalogue.train_counts
    expected = counts * (todays_counts.sum() / max(1, counts.sum()))
    counts = np.where((todays_counts > 0) | (expected >= _TELLING_ABSENCE), counts, 0)
    items = VersionData(schema, sides, catalogue, None).encode_catalogue()
    return ItemRows(items.size, items.bags, items.numbers, counts, catalogue.first_parts)


def write_users(log: SplitLog, parent: ParentVersion | None, out: PreparedData) -> None:
    """Write the id and the key of each user who has a history, in the order of the ids."""
    stored = pa.schema({str(log.schema.user): pa.string(), KEY_COLUMN: pa.int64()})
    inherited = (
        pq.ParquetFile(parent.folder / layout.USERS).read() if parent else stored.empty_table()
    )
    with (
        database(
            log.work,
            todays=_files(log, "users"),
            inherited=inherited.rename_columns(["id", "key"]),
            remembered={"key": out.histories().users},
        ) as db,
        replacing(out.kept / layout.USERS, log.work) as unfinished,
        pq.ParquetWriter(unfinished, stored, **COMPACT) as writer,
    ):
        for users in db.sql(_USERS).to_arrow_reader(_USERS_AT_ONCE):
            writer.write_batch(users.rename_columns(stored.names))

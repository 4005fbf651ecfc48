"""Lists the items that a model can recommend."""

import numpy as np
import pyarrow as pa

from embeddings.keys import canonical_id
from recommender.features.schema import Schema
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
from recommender.store.side_tables import KEY_COLUMN, SideTable
from training.prepare.live_fields import LiveFieldMerger
from training.prepare.parent import ParentVersion
from training.prepare.side_tables import ID_COLUMN, is_in_file
from training.prepare.stats import DatasetStats


def list_items(
    schema: Schema,
    stats: DatasetStats,
    sides: list[SideTable],
    parent: ParentVersion | None,
    live: LiveFieldMerger,
) -> Catalogue:
    """The items of the log, of the item's side tables and of the parent. They have no counts yet.

    An item from a side table or the parent is known from the start: its first part is training.
    """
    assert schema.item is not None
    items = stats.items
    for name, values in stats.item_values.items():
        items.add(values.table(name))
    text_columns = [schema.item, *schema.item_columns]
    no_rows = {name: pa.array([], pa.string()) for name in text_columns}
    items.add(_known_from_the_start(np.empty(0, np.int64), no_rows))  # so that all columns exist

    for info, side in zip(schema.sides, sides, strict=True):
        if info.key == schema.item:
            ids = pa.array(map(canonical_id, side.table[ID_COLUMN].to_pylist()), pa.string())
            items.add(_known_from_the_start(side.keys, {schema.item: ids}))
    if parent:
        # Today's rows and side tables say what an item is like now. The parent fills in the rest.
        old = parent.catalogue
        is_only_old = ~np.isin(old.keys, items.table()[KEY_COLUMN].to_numpy())
        old_columns = [name for name in text_columns if name in old.columns]
        items.add(old.table.select([*old_columns, KEY_COLUMN]).filter(is_only_old))
        items.add(_known_from_the_start(old.keys, {}))
    table = items.table().select([*dict.fromkeys(text_columns), KEY_COLUMN, FIRST_PART])
    table = live.written_into(table.sort_by(KEY_COLUMN), schema.item, schema.item_columns)
    if schema.listed_at is not None:
        listed = [live.items_written_since(schema.listed_at)]
        for info, side in zip(schema.sides, sides, strict=True):
            if info.key == schema.item:
                listed.append(side.keys[is_in_file(side)])
        is_listed = np.isin(table[KEY_COLUMN].to_numpy(), np.concatenate(listed))
        table = table.append_column(LISTED, pa.array(is_listed))
    return Catalogue(table)


def _known_from_the_start(keys: np.ndarray, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(columns | {KEY_COLUMN: keys, FIRST_PART: np.zeros(len(keys), np.uint8)})


def with_counts(
    catalogue: Catalogue,
    train_counts: np.ndarray,
    popularity: np.ndarray,
    people: np.ndarray,
    parent: ParentVersion | None,
    past_counts: np.ndarray | None,
) -> Catalogue:
    """The counts are today's. The parent's are added to them, up to `past_counts` if given.

    So an event that both jobs have read counts once. `people` has the parent's users already.
    """
    train_counts = train_counts.copy()
    popularity = popularity.copy()
    if parent:
        positions = catalogue.find(parent.catalogue.keys)
        most = None if past_counts is None else past_counts[positions]
        train_counts[positions] += parent.catalogue.train_counts.clip(0, most)
        popularity[positions] += parent.catalogue.positive_rows.clip(0, most)
    table = catalogue.table.append_column(TRAIN_COUNT, pa.array(train_counts))
    table = table.append_column(POPULARITY, pa.array(popularity))
    table = table.append_column(PEOPLE, pa.array(people))
    return Catalogue(table.append_column(CONFIDENCE, pa.array(confidence_of(train_counts))))

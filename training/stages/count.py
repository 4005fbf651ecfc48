"""Splits each partition, and counts the inputs of the vocabularies, statistics and catalogue."""

import operator
from dataclasses import dataclass, fields
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.keys import MISSING_KEY, KeyIndex, is_among
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows
from recommender.features.encoder import slots_of
from recommender.features.positions import position_ramps
from recommender.features.schema import Schema
from recommender.files import replacing
from recommender.log.histories import HELD_OUT, SEEN_ONLY, HistoryBlock, SplitPart
from recommender.log.identity import EventKeys
from recommender.store import layout
from recommender.tasks import Tasks
from training.database import database
from training.ingest.log import TEXT, LogRows, held_out_columns
from training.ingest.partitions import as_rows, write_table
from training.stages.histories import entries_of
from training.stages.leaks import LeakSample
from training.stages.moments import Moments
from training.stages.split import SplitLog

# One partition's counts per item. `catalogue.py` adds them up.
_ITEMS = """
    SELECT item AS key, min(id) AS id, min(part) AS part FROM rows GROUP BY item
    UNION ALL BY NAME
    SELECT item AS key,
        count(*) FILTER (part = 0) AS train,
        count(*) FILTER (is_positive AND part <> 1) AS popularity,
        count(*) FILTER (part = 1) AS past,
        count(*) FILTER (is_positive AND user = -1) AS people
    FROM counted GROUP BY item
    UNION ALL BY NAME
    SELECT item AS key, count(DISTINCT user) AS people FROM liked GROUP BY item
"""
# Item features are never taken from test rows, which must not influence the model.
_ITEM_VALUES = """
    SELECT item AS key, text, count(*) AS rows FROM described
    WHERE part <> 3 AND text <> '' GROUP BY item, text
"""


@dataclass(frozen=True)
class Counts:
    """Counts and moments of the log under one split. Two partitions' counts can be added.

    All moments except `validation_times` cover only the training rows.
    """

    rows: np.ndarray
    """The number of rows in each `SplitPart`. For interactions, it counts history entries."""
    entries: list[int]
    """The number of history entries in each partition."""
    merged_rows: int
    unlisted_rows: int
    """The number of rows that were shown in no list, and so are not examples."""
    credited_rows: int
    """The number of clicks that became the labels of their impressions."""
    positions: Moments
    """The moments of the `position_ramps` of the rows' positions."""
    numbers: Moments
    labels: Moments
    weights: Moments
    validation_times: Moments
    validation_users: int
    strangers: int
    leak_sample: LeakSample | None

    def __add__(self, other: "Counts") -> "Counts":
        pairs = ((getattr(self, each.name), getattr(other, each.name)) for each in fields(self))
        return Counts(*(None if ours is None else ours + theirs for ours, theirs in pairs))  # type: ignore[arg-type]


def count(tasks: Tasks, log: SplitLog, tables: list[str], held_out: Path | None) -> Counts:
    """Count all partitions and return the totals.

    `tables` names the embedding tables. If `held_out` is given, the held-out rows are written below
    that folder.
    """
    counts = tasks.stream("count", partial(_count, log, tables, held_out), log.log.numbers)
    return reduce(operator.add, counts)


def _count(log: SplitLog, tables: list[str], held_out: Path | None, number: int) -> Counts:
    schema = log.schema
    table = log.log.partitions.read(number)
    rows = log.rows(table)
    if held_out:
        _hold_out(log, rows, held_out, number)
    block = _write_entries(log, table, rows, number) if schema.has_catalogue else None

    rows = rows.as_examples()
    merged_rows = 0
    leak_sample = None
    positions = np.empty(0)
    if rows.label is not None:  # labelled rows are trained on as they are
        parts = rows.part[rows.is_example]
        training = rows.examples(SplitPart.TRAIN)
        examples = EncodedRows(rows.size, rows.bags, rows.numbers).take(training)
        labels = rows.label[training]
        weights = training_weights(log.spec, rows)
        weights = np.empty(0) if weights is None else weights[training]
        if rows.position is not None:
            positions = rows.position[training]
        leak_sample = LeakSample.of(schema.features, rows, training)
    else:
        assert block is not None
        parts = block.parts
        training = np.flatnonzero(parts == SplitPart.TRAIN)
        examples = block.context(training) if rows.size else rows
        labels = np.empty((0, 0))
        weights = block.weights[training]
        weights = weights[weights != SEEN_ONLY]
        identity = (rows.time, rows.type) if schema.events.keeps_repeats else ()
        merged_rows = rows.size - len(
            pc.unique(EventKeys(rows.user, rows.item, *identity).hashes())
        )
    slots = [slot for slot in slots_of(schema.features) if slot.name in examples.bags]
    for place, name in enumerate(tables):
        keys = [examples.bags[slot.name].ids for slot in slots if slot.table == name]
        counted = pc.value_counts(pa.chunked_array(keys, pa.int64())).flatten()
        write_table(
            pa.table(counted, ["key", "count"]), log.counts_folder(str(place)) / f"{number}.parquet"
        )

    validated = known = np.empty(0, np.int64)
    if block is not None:
        validated = np.unique(block.users[block.parts == SplitPart.VALID])
        known = block.users[block.parts <= SplitPart.PAST]
    times = np.empty(0) if rows.time is None else rows.time[rows.part == SplitPart.VALID]
    return Counts(
        rows=np.bincount(parts, minlength=len(SplitPart)),
        entries=[0 if block is None else block.size],
        merged_rows=merged_rows,
        unlisted_rows=int((~rows.is_listed).sum()),
        credited_rows=int((rows.is_listed & ~rows.is_example).sum()),
        positions=Moments.of(position_ramps(positions)),
        numbers=Moments.of(examples.numbers),
        labels=Moments.of(labels),
        weights=Moments.of(weights[:, None]),
        validation_times=Moments.of(times[:, None]),
        validation_users=len(validated),
        strangers=int((~is_among(validated, known)).sum()),
        leak_sample=leak_sample,
    )


def training_weights(spec: JobSpec, rows: LogRows) -> np.ndarray | None:
    """Return each labelled row's weight in the loss, or None if rows have no weights."""
    if rows.weight is not None and spec.weight and spec.weight.transform:
        return np.asarray(np.log1p(rows.weight))
    return rows.weight


def _hold_out(log: SplitLog, rows: LogRows, folder: Path, number: int) -> None:
    texts = log.log.originals.read(number)
    # `place` is ascending in both tables. A row that `reconcile` dropped still has an original,
    # which is not held out.
    found = KeyIndex.of_rising(rows.place, np.arange(rows.size)).find(np.asarray(texts["place"]))
    parts = np.append(np.where(rows.is_example, rows.part, SplitPart.TRAIN), SplitPart.TRAIN)[found]
    texts = _as_examples(log.schema, rows, found, texts)
    for name, part in HELD_OUT.items():
        if (parts == part).any():
            path = folder / layout.held_out(name) / f"{number:03}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            # A half-written file must not be left among those of the version.
            with replacing(path, folder.parent) as unfinished:
                pq.write_table(texts.filter(parts == part), unfinished)


def _as_examples(schema: Schema, rows: LogRows, found: np.ndarray, originals: pa.Table) -> pa.Table:
    """Return the original rows with the labels and times that click attribution gave them.

    `found` has each original's index in `rows`, or -1.
    """
    by_place = KeyIndex.of_rising(np.asarray(originals["place"]), np.arange(len(originals)))
    texts = dict(
        zip(held_out_columns(schema), originals.drop_columns("place").columns, strict=True)
    )
    sources = dict.fromkeys(schema.label_columns, rows.label_place)
    for name, places in (sources | {str(schema.events.order_column): rows.time_place}).items():
        if places is not None and name in texts:
            source = by_place.find(np.append(places, -1)[found])
            texts[name] = pc.coalesce(
                texts[name].take(pa.array(source, mask=source < 0)), texts[name]
            )
    if rows.list is not None and schema.list_column in texts:  # a recorded event may have no id
        keys = pa.array(np.append(rows.list, MISSING_KEY)[found]).cast(pa.string())
        texts[schema.list_column] = pc.coalesce(texts[schema.list_column], keys)
    return pa.table(texts)


def _write_entries(log: SplitLog, table: pa.Table, rows: LogRows, number: int) -> HistoryBlock:
    """Write the partition's histories, its user ids, and its item counts and item values."""
    schema = log.schema
    has_item = rows.item != MISSING_KEY
    is_pair = has_item & (rows.user != MISSING_KEY)
    narrow = rows.without_features(but=schema.events.context_columns) if schema.has_label else rows
    past = (
        narrow.slice(0, 0)
        if log.past is None
        else as_rows(log.past.read(number), LogRows, schema.events.context_columns)
    )
    pairs = narrow if is_pair.all() else narrow.take(np.flatnonzero(is_pair))
    block = entries_of(log.spec, schema, pairs, past, log.oldest, log.work)
    with replacing(log.block_file(number)) as unfinished:
        block.save(unfinished)

    entries = {"user": block.users, "item": block.items, "part": block.parts}
    liked = pa.table(entries | {"is_positive": np.ones(block.size, bool)}).filter(
        block.weights != SEEN_ONLY
    )
    columns = {"user": rows.user, "item": rows.item, "part": rows.part}
    named = pa.table(columns | {"id": table[f"{TEXT}_item"], "user_id": table[f"{TEXT}_user"]})
    counted = liked  # merged interactions count once, but every labelled row counts
    if rows.label is not None:
        is_positive = (rows.label[:, 0] > 0) | (schema.task != "binary")
        counted = pa.table(columns | {"is_positive": is_positive}).filter(has_item)
    with database(log.work, rows=named.filter(has_item), counted=counted, liked=liked) as db:

        def save(name: str, query: str) -> None:
            write_table(
                db.sql(query).to_arrow_table(), log.counts_folder(name) / f"{number}.parquet"
            )

        save("items", _ITEMS)
        save("users", "SELECT DISTINCT user_id AS id, user AS key FROM rows WHERE user <> -1")
        for place in range(len(schema.item_columns)):
            texts = table[f"{TEXT}{place}"]
            db.register("described", pa.table(columns | {"text": texts}).filter(has_item))
            save(f"values-{place}", _ITEM_VALUES)
    return block

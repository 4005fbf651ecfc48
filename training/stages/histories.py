"""Builds the users' histories: first for each partition, and then as one file.

A history entry merges the rows that have the same user and item. If repeats are kept, they must
also have the same timestamp and event type. An entry belongs to the earliest part of the split in
which it occurs, so nothing is both trained on and held out.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, mix
from embeddings.tensorfile import TensorFile
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows, no_numbers
from recommender.features.schema import Schema
from recommender.files import replacing
from recommender.log.coded_array import Dictionary, values_name
from recommender.log.histories import SEEN_ONLY, HistoryBlock, SplitPart, starts_run
from recommender.log.window_counts import POINT_PARTS, points_name
from recommender.store import layout
from training.database import Connection, add_files, database
from training.ingest.log import LogRows
from training.ingest.recorded_events import has_default_types, has_event_types, has_label_types
from training.parent import ParentVersion
from training.prepared import PreparedData
from training.stages.split import SplitLog

# Marks an entry that the parent held out. It sorts after every part, so the entry becomes past
# history only if this job's own rows do not contain it.
PAST_HELD_OUT = SplitPart.TEST + 1

# Each entry's first row, in stored order. The weight is NULL if none of the entry's rows is
# positive.
_ENTRIES = """
    SELECT row, sum(weight) OVER (PARTITION BY user, item, moment, kind, summed_part) AS weight
    FROM rows
    QUALIFY row_number() OVER (PARTITION BY user, item, moment, kind ORDER BY part, turn, row) = 1
    ORDER BY user, stored_part, context, time, place, item, moment, kind
"""
_POINTS_AT_ONCE = 1 << 20
_CHRONOLOGY = "SELECT entry FROM entries ORDER BY user, time, place, entry"


def entries_of(
    spec: JobSpec, schema: Schema, rows: LogRows, past: LogRows, oldest: float, scratch: Path
) -> HistoryBlock:
    """Merge a partition's rows, which all have a user and an item, with the parent's entries.

    `oldest` is this job's earliest timestamp. The parent's entries get it if they have none.
    """

    def both(name: str, otherwise: float) -> np.ndarray:
        columns = [(getattr(each, name), each.size) for each in (rows, past)]
        return np.concatenate(
            [np.full(size, otherwise) if got is None else got for got, size in columns]
        )

    events = schema.events
    weights = both("weight", 1.0)
    labels = rows.label
    if labels is not None:  # here weights only mark positives, for popularity and co-occurrence
        is_positive = (labels[:, 0] > 0) | (schema.task != "binary")
        weights[: rows.size] = np.where(is_positive, 1, SEEN_ONLY)
    users, items, parts, types = (
        both(name, MISSING_KEY) for name in ("user", "item", "part", "type")
    )
    times = np.nan_to_num(both("time", np.nan), nan=oldest if events.is_ordered else 0)
    stored_parts = np.where(parts == PAST_HELD_OUT, SplitPart.PAST, parts).astype(np.uint8)
    contexts = np.zeros(len(users), np.uint64)
    if labels is None:
        contexts[: rows.size] = _context_hashes(rows)
    zeros = np.zeros(len(users), np.uint8)
    places = both("place", 0)
    table = {
        "row": np.arange(len(users)),
        "user": users,
        "item": items,
        "moment": times if events.keeps_repeats else zeros,
        "kind": types if events.keeps_repeats else zeros,
        "part": parts,
        "stored_part": stored_parts,
        # With labels and no repeats, no model reads the histories. The weights are then summed over
        # all parts, because recommendation lists need every positive row.
        "summed_part": zeros if schema.has_label and not events.keeps_repeats else parts,
        # In an unordered log, the context hash breaks ties, so that file order does not matter.
        "turn": times if events.is_ordered else contexts,
        "context": contexts,
        "time": times if events.is_ordered else zeros,
        "place": places if events.is_ordered else zeros,
        "weight": pa.array(weights, mask=weights == SEEN_ONLY),
    }
    with database(scratch, rows=table) as db:
        merged = db.sql(_ENTRIES).to_arrow_table()
        first = np.asarray(merged["row"])
        chronology = None
        if events.is_ordered:
            ordered = {"user": users[first], "time": times[first], "place": places[first]}
            db.register("entries", pa.table(ordered | {"entry": np.arange(len(first))}))
            chronology = db.execute(_CHRONOLOGY).fetchnumpy()["entry"]

    summed = np.asarray(merged["weight"].fill_null(SEEN_ONLY)).copy()
    if spec.weight and spec.weight.transform and not schema.has_label:
        is_todays_positive = (first < rows.size) & (summed != SEEN_ONLY)
        summed[is_todays_positive] = np.log1p(summed[is_todays_positive])
    if has_default_types(spec) and not spec.weight:
        summed = summed.clip(max=1)  # a repeated row adds no weight, as in a job without events

    context_keys = [
        np.append(rows.bags[name].ids, past.bags[name].ids)[first]
        for name in events.context_columns
    ]
    # The parent's entries get arbitrary features here. They are not examples, so nothing reads
    # them.
    context = EncodedRows(len(first), {}, no_numbers(len(first)))
    if rows.size:
        context = EncodedRows(rows.size, rows.bags, rows.numbers).take(
            np.minimum(first, rows.size - 1)
        )
    return HistoryBlock(
        len(first),
        context.bags,
        context.numbers,
        users=users[first],
        items=items[first],
        parts=stored_parts[first],
        weights=summed.astype(np.float32),
        contexts=contexts[first],
        chronology=chronology,
        times=times[first],
        types=types[first],
        baskets=both("basket", MISSING_KEY)[first] if spec.basket else None,
        event_ids=both("event_id", MISSING_KEY)[first] if spec.event_id else None,
        positions=both("position", np.nan)[first].astype(np.float32)
        if spec.keeps_positions
        else None,
        labels=_main_labels(rows, past)[first] if schema.task == "regression" else None,
        context_keys=np.stack(context_keys, axis=1) if context_keys else None,
    )


def _main_labels(*parts: LogRows) -> np.ndarray:
    """Return the main label, float32 [total rows]. It is NaN where a parent stored no labels."""
    columns = [
        np.full(each.size, np.nan) if each.label is None else each.label[:, 0] for each in parts
    ]
    return np.concatenate(columns).astype(np.float32)


def _context_hashes(rows: EncodedRows) -> np.ndarray:
    """Return uint64 [rows]: a sum of the hashes of a row's ids, their weights and its numbers."""
    hashes = np.zeros(rows.size, np.uint64)
    for salt, bags in enumerate(rows.bags.values()):
        weight_bits = bags.weights_or_ones.view(np.uint32).astype(np.uint64)
        np.add.at(hashes, bags.owners, mix(mix(bags.ids, salt) + weight_bits))
    for number, column in enumerate(rows.numbers.T):
        hashes += mix(np.nan_to_num(column, nan=np.inf).astype(np.float64), -number - 1)
    return hashes


def write_histories(log: SplitLog, parent: ParentVersion | None, out: PreparedData) -> None:
    """Concatenate the partitions' entries, one at a time, into the file that `Histories` reads."""
    spec, schema = log.spec, log.schema
    blocks = list(map(log.block_file, log.log.numbers))
    catalogue = out.catalogue()
    has_types = has_event_types(spec) or has_label_types(spec)
    has_weights = spec.weight or has_types or (parent and parent.histories.weights is not None)
    if parent and not parent.schema.events.weights:
        has_types = has_types or parent.histories.types is not None
    optional: dict[str, tuple[type[np.generic], object]] = {
        "times": (np.float64, schema.events.is_ordered),
        "weights": (np.float32, schema.task == "binary" if schema.has_label else has_weights),
        "types": (np.int64, has_types),
        "baskets": (np.int64, spec.basket),
        "event_ids": (np.int64, spec.event_id),
        "positions": (np.float32, spec.keeps_positions),
        "labels": (np.float32, schema.task == "regression"),
        "context_keys": (np.int64, schema.events.context_columns),
    }
    dtypes: dict[str, type[np.generic]] = {"items": np.int32, "parts": np.uint8}
    dtypes |= {name: dtype for name, (dtype, is_stored) in optional.items() if is_stored}

    users = entries = 0
    newest = np.full(len(SplitPart), -np.inf)
    dictionaries = {name: Dictionary(dtype) for name, dtype in dtypes.items()}
    is_chronological = True

    def columns(block: HistoryBlock) -> dict[str, np.ndarray]:
        return block.arrays() | {"items": catalogue.find(block.items)}

    for block in map(HistoryBlock.load, blocks):
        users += int(starts_run(block.users).sum())
        entries += block.size
        np.maximum.at(newest, block.parts, block.times)
        arrays = columns(block)
        for name, dictionary in dictionaries.items():
            dictionary.add(arrays[name])
        if block.chronology is not None:
            is_chronological &= bool((np.diff(block.chronology) == 1).all())
    code_types = {name: each.code_type(entries) for name, each in dictionaries.items()}
    values = {name: dictionaries[name].values for name, dtype in code_types.items() if dtype}
    dtypes = {name: code_types[name] or dtype for name, dtype in dtypes.items()}
    if not is_chronological:
        dtypes["chronology"] = np.int32 if entries < 1 << 31 else np.int64

    notes = None
    if schema.events.has_clock:
        notes = {
            "newest": [time if np.isfinite(time) else None for time in newest.tolist()],
            "recorded": spec.data.events or bool(parent and parent.histories.has_recorded_events),
        }

    widths = {"context_keys": (len(schema.events.context_columns),)}
    shapes = {name: (dtype, (entries, *widths.get(name, ()))) for name, dtype in dtypes.items()}
    shapes |= {"users": (np.int64, (users,)), "offsets": (np.int64, (users + 1,))}
    shapes |= {values_name(name): (each.dtype.type, each.shape) for name, each in values.items()}
    with (
        database(log.work) as db,
        replacing(out.kept / layout.HISTORIES, log.work) as unfinished,
    ):
        queries = _point_queries(db, log)
        for name, query in queries.items():
            ((size,),) = db.execute(f"SELECT count(*) FROM ({query})").fetchall()
            shapes[name] = (np.float64, (size, 2))
        file = TensorFile.create(unfinished, shapes, notes)
        for name, each in values.items():
            file[values_name(name)][:] = each
        for name, query in queries.items():
            done = 0
            for batch in db.sql(f"{query} ORDER BY key, time").to_arrow_reader(_POINTS_AT_ONCE):
                points = TensorFile(unfinished, writable=True)[name]
                points[done:][: len(batch)] = np.stack(batch.columns, axis=1)
                done += len(batch)

        user = entry = 0
        for block in map(HistoryBlock.load, blocks):
            # Map the file again, so that the previous block's pages are released.
            file = TensorFile(unfinished, writable=True)
            keys, lengths = np.unique(block.users, return_counts=True)
            file["users"][user:][: len(keys)] = keys
            file["offsets"][user + 1 :][: len(keys)] = entry + lengths.cumsum()
            arrays = columns(block)
            arrays |= {name: each.searchsorted(arrays[name]) for name, each in values.items()}
            if block.chronology is not None:
                arrays["chronology"] = entry + block.chronology
            for name in dtypes:
                file[name][entry:][: block.size] = arrays[name]
            user += len(keys)
            entry += block.size


def _point_queries(db: Connection, log: SplitLog) -> dict[str, str]:
    """Return a query for each tensor of (key, time) points that `count` features read."""
    queries = {}
    for series in set(log.schema.count_series.values()):
        files = list(log.counts_folder(f"points-{series}").glob("*.parquet"))
        add_files(db, f"points{series}", files)
        for part in POINT_PARTS:
            query = f"SELECT key, time FROM points{series} WHERE part = {part}"
            queries[points_name(series, part)] = query
    return queries

"""Decides which ids get table rows. `recommender/store/vocabulary.py` reads the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embeddings.keys import MISSING_KEY, KeyIndex
from embeddings.tensorfile import TensorFile, chunks
from recommender.config.job import FeatureOptions, JobSpec
from recommender.data.rows import RowsType
from recommender.files import replacing
from recommender.models.neural.family import NeuralFamily
from recommender.store.vocabulary import Vocabulary
from recommender.tasks import Tasks, in_shares
from training.database import Connection, add_files, database
from training.prepared import PreparedData, PreparedSummary
from training.stages.split import SplitLog

_IDS_AT_ONCE = 1 << 20

_TOTALS = """
    CREATE OR REPLACE TABLE totals AS
    SELECT key, sum(count)::BIGINT AS count, bool_or(is_inherited) AS is_inherited
    FROM (
        SELECT key, count, false AS is_inherited FROM counted
        UNION ALL SELECT key, count, true FROM inherited WHERE key <> -1
    )
    GROUP BY key
"""
# All of a parent's ids keep a row. New ids get one in descending order of count, up to `max_rows`.
_KEPT = """
    CREATE OR REPLACE TABLE kept AS
    SELECT key, count FROM (
        SELECT key, count FROM totals WHERE is_inherited
        UNION ALL (
            SELECT key, count FROM totals WHERE NOT is_inherited AND key <> -1 AND count >= $least
            {limit}
        )
    )
    ORDER BY count DESC, key
"""
_LIMIT = "ORDER BY count DESC, key LIMIT {room:d}"
# The fallback row's count is the total count of the ids without a row, plus the Good-Turing
# estimate for unseen ids: the number of kept ids that were seen once.
_SIZES = """
    SELECT count(*), (SELECT coalesce(sum(count), 0) FROM totals)
        - coalesce(sum(count) FILTER (count <> 1), 0)
    FROM kept
"""


class RowFinder:
    """Replaces the keys in bags by table rows. A key without a row gets the fallback row, 0."""

    def __init__(self, log: SplitLog, family: NeuralFamily) -> None:
        self._log = log
        tables = list(family.table_dims)
        self._table_of_slot = {slot.name: tables.index(slot.table) for slot in family.slots}

    def __call__(self, rows: RowsType) -> RowsType:
        bags = {}
        for name, keys in rows.bags.items():
            encoded = pa.array(keys.ids).dictionary_encode()
            found = _index(self._log, self._table_of_slot[name]).find(
                np.asarray(encoded.dictionary)
            )
            bags[name] = keys.with_ids(
                np.maximum(found, 0).astype(np.int32)[np.asarray(encoded.indices)]
            )
        return replace(rows, bags=bags)


def write_vocabulary(
    tasks: Tasks,
    log: SplitLog,
    options: Mapping[str, FeatureOptions],
    parent: Vocabulary | None,
    start: Vocabulary | None,
    out: PreparedData,
) -> None:
    """Choose the ids of each table, and write the vocabulary file.

    `start` is the vocabulary of the weights that training starts from, if there are any.
    """
    tables = list(enumerate(options.items()))
    shares = in_shares(tables, tasks.slots)
    tasks.map("vocabulary", partial(_rank_tables, log, parent, start), shares)
    tasks.run("join vocabulary", partial(_join, log, list(options), start is not None, out))


def _table_file(log: SplitLog, place: int) -> Path:
    return log.work / f"table-{place}.safetensors"


def _index(log: SplitLog, place: int) -> KeyIndex:
    file = TensorFile(_table_file(log, place))
    return KeyIndex.of_rising(file["sorted_keys"], file["sorted_rows"])


def _rank_tables(
    log: SplitLog,
    parent: Vocabulary | None,
    start: Vocabulary | None,
    tables: Sequence[tuple[int, tuple[str, FeatureOptions]]],
) -> None:
    with database(log.work) as db:
        for place, (name, options) in tables:
            add_files(db, "counted", list(log.counts_folder(str(place)).glob("*.parquet")))
            keys, counts = np.empty((2, 0), np.int64)
            if parent:
                keys, counts = parent.keys(name), parent.counts(name)
            db.register("inherited", pa.table({"key": keys, "count": counts}))
            db.execute(_TOTALS)
            limit = ""
            if options.max_rows is not None:
                room = max(0, options.max_rows - int((keys != MISSING_KEY).sum()))
                limit = _LIMIT.format(room=min(room, 1 << 31))
            db.execute(_KEPT.format(limit=limit), {"least": min(options.min_count, 1 << 62)})
            with replacing(_table_file(log, place)) as unfinished:
                _save_table(db, name, start, unfinished)


def _save_table(db: Connection, name: str, start: Vocabulary | None, path: Path) -> None:
    """Save the SQL table `kept` to a file, with an index by key and each id's row in `start`."""
    ((ids, fallback_count),) = db.execute(_SIZES).fetchall()
    shapes: dict[str, tuple[type[np.generic], tuple[int]]] = {
        **dict.fromkeys(["keys", "counts", "start_rows"], (np.int64, (1 + ids,))),
        "sorted_keys": (np.int64, (ids,)),
        "sorted_rows": (np.int32, (ids,)),
    }
    file = TensorFile.create(path, shapes)
    file["keys"][0], file["counts"][0] = MISSING_KEY, fallback_count
    targets = {
        "SELECT key, count FROM kept ORDER BY rowid": (file["keys"][1:], file["counts"][1:]),
        "SELECT key, rowid + 1 FROM kept ORDER BY key": (file["sorted_keys"], file["sorted_rows"]),
    }
    for query, arrays in targets.items():
        done = 0
        for batch in db.sql(query).to_arrow_reader(_IDS_AT_ONCE):
            for array, column in zip(arrays, batch.columns, strict=True):
                array[done:][: len(batch)] = column
            done += len(batch)
    if start:
        index = KeyIndex.of_rising(file["sorted_keys"], file["sorted_rows"])
        file["start_rows"][1:] = -1
        for chunk in chunks(len(start.counts(name)), 8):
            rows = index.find(start.keys(name, chunk))
            file["start_rows"][rows[rows > 0]] = chunk.start + np.flatnonzero(rows > 0)


def _join(log: SplitLog, tables: list[str], has_start: bool, out: PreparedData) -> None:
    # The source of each tensor, per output file. A table's file is mapped only while it is copied.
    files = {
        out.vocabulary_file: {
            f"{kind}/{name}": (kind, place)
            for place, name in enumerate(tables)
            for kind in ("keys", "counts")
        }
    }
    if has_start:
        files[out.parent_rows_file] = {
            name: ("start_rows", place) for place, name in enumerate(tables)
        }
    sizes = [TensorFile(_table_file(log, place))["keys"].shape for place in range(len(tables))]
    for path, sources in files.items():
        path.parent.mkdir(exist_ok=True)
        with replacing(path, log.work) as unfinished:
            shapes = {name: (np.int64, sizes[place]) for name, (_, place) in sources.items()}
            joined = TensorFile.create(unfinished, shapes)
            for name, (kind, place) in sources.items():
                joined[name][:] = TensorFile(_table_file(log, place))[kind]


def with_table_sizes(
    spec: JobSpec, family: NeuralFamily, summary: PreparedSummary, vocabulary: Vocabulary
) -> PreparedSummary:
    """Return the summary with the table sizes for the planner, assuming one example per row."""
    rows = summary.rows.train
    table_rows = {table: len(vocabulary.keys(table)) for table in family.table_dims}
    reads = {table: float(vocabulary.counts(table).sum()) for table in table_rows}
    if family.history_slot:
        reads[family.history_slot.table] += rows * family.history_length
    sizes = {
        "table_rows": table_rows,
        "ids_per_example": {table: max(1.0, count / rows) for table, count in reads.items()},
        "examples_a_batch": family.hyperparameters(spec, summary.rows_ever, table_rows).batch_size,
    }
    return summary.model_copy(update=sizes)

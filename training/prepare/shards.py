"""The last stage, for a family with tables: vocabularies, and the shards that workers read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from embeddings.keys import KeyIndex
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows, LabelledRows, RowsType
from recommender.features.encoder import number_count
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.family import NeuralFamily
from recommender.store.vocabulary import Vocabulary
from training.prepare.external_sort import SortedRuns
from training.prepare.prepared import PreparedData, PreparedSummary
from training.prepare.stats import DatasetStats
from training.prepare.table_options import table_options
from training.prepare.vocabulary import write_parent_rows, write_vocabulary

_SHARD_BYTES = 16 << 20


def write_training_files(
    spec: JobSpec,
    family: NeuralFamily,
    summary: PreparedSummary,
    stats: DatasetStats,
    items: ItemRows | None,
    out: PreparedData,
    old_vocabulary: Vocabulary | None,
    first_vocabulary: Vocabulary | None,
) -> PreparedSummary:
    """Returns the summary with the sizes of the tables and of the shards.

    `old_vocabulary` is a warm start's parent's. `first_vocabulary` is that of the weights which
    training starts from: the parent's too, or in a refit those of the validated model.
    """
    tables = list(family.table_dims)
    options = table_options(spec, family)
    indexes = write_vocabulary(out.vocabulary_file, stats.keys, options, old_vocabulary, out.runs)
    vocabulary = Vocabulary(out.vocabulary_file)
    if first_vocabulary:
        write_parent_rows(out.parent_rows_file, vocabulary, indexes, first_vocabulary)
    to_table_rows = _KeysToTableRows(family, indexes)
    if items:
        to_table_rows(items).save(out.items_file)

    valid_type: type[EncodedRows] = LabelledRows if family.schema.has_label else ValidationUsers
    runs = {
        "train": SortedRuns(out.runs / "train", family.example_type),
        "valid": SortedRuns(out.runs / "valid", valid_type),
    }
    rows = summary.rows.train
    table_rows = {table: len(vocabulary.keys(table)) for table in tables}
    batch_size = family.hyperparameters(spec, summary.rows_ever, table_rows).batch_size
    examples_a_batch = max(1, round(batch_size * runs["train"].row_count / rows))
    shard_size = _shard_size(family, examples_a_batch)
    shards = {
        part: _write_shards(out, part, map(to_table_rows, part_runs.merged()), shard_size)
        for part, part_runs in runs.items()
    }

    reads = {table: float(vocabulary.counts(table).sum()) for table in tables}
    if family.history_slot:
        reads[family.history_slot.table] += rows * family.history_length
    sizes = {
        "table_rows": table_rows,
        "ids_per_example": {table: max(1.0, reads[table] / rows) for table in tables},
        "examples_a_batch": examples_a_batch,
        "shards": shards,
    }
    return summary.model_copy(update=sizes)


class _KeysToTableRows:
    """Replaces the keys in bags by row numbers. A key without a row gets the fallback row, 0."""

    def __init__(self, family: NeuralFamily, indexes: Mapping[str, KeyIndex]) -> None:
        self._index_of_slot = {slot.name: indexes[slot.table] for slot in family.slots}

    def __call__(self, rows: RowsType) -> RowsType:
        bags = {}
        for name, keys in rows.bags.items():
            table_rows = self._index_of_slot[name].find(keys.ids)
            bags[name] = keys.with_ids(np.maximum(table_rows, 0).astype(np.int32))
        return replace(rows, bags=bags)


def _shard_size(family: NeuralFamily, examples_a_batch: int) -> int:
    """Whole batches. The order of training depends on it, so no measured size goes into it."""
    inputs = len(family.slots) + number_count(family.schema.features)
    example_bytes = 8 * (inputs + 2)
    return examples_a_batch * max(1, _SHARD_BYTES // example_bytes // examples_a_batch)


def _write_shards(
    out: PreparedData, part: str, pieces: Iterable[EncodedRows], shard_size: int
) -> list[int]:
    """Returns the shards' sizes. Only the last may be smaller than `shard_size`."""
    out.shard_file(part, 0).parent.mkdir()
    sizes: list[int] = []

    def save(rows: EncodedRows) -> None:
        rows.save(out.shard_file(part, len(sizes)))
        sizes.append(rows.size)

    waiting: list[EncodedRows] = []
    for piece in pieces:
        waiting.append(piece)
        if sum(rows.size for rows in waiting) >= shard_size:
            rows = EncodedRows.concat(waiting)
            in_whole_shards = rows.size // shard_size * shard_size
            for start in range(0, in_whole_shards, shard_size):
                save(rows.slice(start, start + shard_size))
            waiting = [rows.slice(in_whole_shards, rows.size)]
    if any(rows.size for rows in waiting):
        save(EncodedRows.concat(waiting))
    return sizes

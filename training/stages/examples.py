"""Makes a network's examples from each partition, shuffles them, and writes the workers' shards."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from recommender.data.rows import EncodedRows, LabelledRows
from recommender.features.encoder import number_count, slots_of
from recommender.features.positions import position_ramps
from recommender.files import replacing
from recommender.log.histories import HistoryBlock, SplitPart
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.family import NeuralFamily
from recommender.tasks import Tasks
from training.ingest.log import LogRows, shuffle_keys
from training.ingest.partitions import (
    MAX_PARTITIONS,
    Partitions,
    PartitionWriter,
    as_rows,
    as_table,
)
from training.prepared import PreparedData, PreparedSummary
from training.stages.count import Counts, training_weights
from training.stages.moments import Moments
from training.stages.split import SplitLog
from training.stages.vocabulary import RowFinder
from training.stages.window_counts import with_counts

_SHARD_BYTES = 16 << 20
_SHARDS_A_PARTITION = 8
_ALIKE_TOGETHER = 16
_KEY = "shuffle_key"


def write_shards(
    tasks: Tasks,
    log: SplitLog,
    family: NeuralFamily,
    summary: PreparedSummary,
    counts: Counts,
    out: PreparedData,
) -> PreparedSummary:
    """Write the shuffled training and validation shards, and return the summary with their sizes.

    Shard sizes determine the order of training, so they come from an estimate of an example's bytes
    and never from a measured size.
    """
    example_bytes = 8 * (len(family.slots) + number_count(family.schema.features) + 2)
    examples_a_shard = max(1, _SHARD_BYTES // example_bytes)
    rows = {"train": summary.rows.train, "valid": summary.rows.valid}
    shuffled = {
        part: Partitions(
            log.work / part,
            min(MAX_PARTITIONS, 1 + size // (_SHARDS_A_PARTITION * examples_a_shard)),
        )
        for part, size in rows.items()
    }
    starts = list(enumerate(accumulate([0, *counts.entries[:-1]])))
    written = tasks.map(
        "examples", partial(_shuffle, log, family, counts.positions, out, shuffled), starts
    )
    sizes = {part: np.sum([each[part] for each in written], axis=0) for part in shuffled}

    batch_size = family.hyperparameters(log.spec, summary.rows_ever, summary.table_rows).batch_size
    examples_a_batch = max(1, round(batch_size * int(sizes["train"].sum()) / rows["train"]))
    shard_size = examples_a_batch * max(1, examples_a_shard // examples_a_batch)
    shards: dict[str, list[int]] = {part: [] for part in shuffled}
    cuts = []
    for part, partitions in shuffled.items():
        for number, size in enumerate(sizes[part].tolist()):
            if size:
                cuts.append(_Cut(part, partitions, number, len(shards[part]), shard_size))
                shards[part] += [
                    min(shard_size, size - start) for start in range(0, size, shard_size)
                ]
    tasks.map("shards", partial(_cut, family, out), cuts)
    if not family.schema.has_label:
        RowFinder(log, family)(ItemRows.load(log.items_file)).save(out.items_file)

    return summary.model_copy(update={"examples_a_batch": examples_a_batch, "shards": shards})


def _shuffle(
    log: SplitLog,
    family: NeuralFamily,
    positions: Moments,
    out: PreparedData,
    shuffled: dict[str, Partitions],
    start: tuple[int, int],
) -> dict[str, np.ndarray]:
    """Build one log partition's examples, and distribute them among the shuffled partitions.

    Return the number of examples written to each shuffled partition, for "train" and "valid".
    """
    number, first_entry = start
    find_rows = RowFinder(log, family)
    examples: dict[str, tuple[EncodedRows, np.ndarray]] = {}
    if family.schema.has_label:
        logged = with_counts(log, out, log.examples(number))
        examples |= _labelled(log, family, find_rows(logged), positions)
    elif ((block := HistoryBlock.load(log.block_file(number))).parts != SplitPart.PAST).any():
        made = family.retrieval_examples(block, first_entry, log.spec.train.seed)
        users = ValidationUsers.of(block)
        examples = {
            "train": (find_rows(made.rows), made.shuffle_keys),
            "valid": (find_rows(users), users.user),
        }
    sizes = {}
    for part, partitions in shuffled.items():
        with PartitionWriter(partitions, number) as writer:
            if part in examples:
                rows, keys = examples[part]
                writer.add(as_table(rows).append_column(_KEY, pa.array(keys)), keys)
        sizes[part] = writer.rows
    return sizes


def _labelled(
    log: SplitLog, family: NeuralFamily, rows: LogRows, positions: Moments
) -> dict[str, tuple[EncodedRows, np.ndarray]]:
    assert rows.label is not None and rows.hash is not None
    examples = LabelledRows(rows.size, rows.bags, rows.numbers, rows.label)
    if family.history_length:
        examples = replace(examples, user=rows.user, item=rows.item, time=rows.time)
    if rows.position is not None:
        means = np.array([column.mean for column in positions.statistics()], np.float32)
        examples = replace(examples, position=np.nan_to_num(position_ramps(rows.position) - means))
    keys = _spread_keys(rows.hash, log.spec.train.seed)
    training, validation = rows.examples(SplitPart.TRAIN), rows.examples(SplitPart.VALID)
    weighted = replace(examples, weight=training_weights(log.spec, rows))
    return {
        "train": (weighted.take(training), keys[training]),
        "valid": (replace(examples, lists=rows.list).take(validation), keys[validation]),
    }


def _spread_keys(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Return a shuffle key for each row.

    Identical rows have the same hash, and could fill a whole batch if they stayed together. So each
    group of 16 gets a different key.
    """
    order = np.argsort(hashes)
    rising = hashes[order]
    rank_among_equals = np.arange(len(hashes)) - rising.searchsorted(rising)
    group = np.empty(len(hashes), np.uint64)
    group[order] = rank_among_equals // _ALIKE_TOGETHER
    return shuffle_keys(hashes, seed, group)


@dataclass(frozen=True)
class _Cut:
    """One shuffled partition to cut into shards. All but its last shard hold whole batches."""

    part: str
    partitions: Partitions
    number: int
    first_shard: int
    shard_size: int


def _cut(family: NeuralFamily, out: PreparedData, cut: _Cut) -> None:
    schema = family.schema
    rows_type = family.example_type if schema.has_label or cut.part == "train" else ValidationUsers
    slots = slots_of(schema.features if schema.has_label else schema.context_features)
    table = cut.partitions.read(cut.number)
    rows = as_rows(table, rows_type, [slot.name for slot in slots])
    order = np.argsort(np.asarray(table[_KEY]), kind="stable")
    for shard, start in enumerate(range(0, rows.size, cut.shard_size), cut.first_shard):
        path = out.shard_file(cut.part, shard)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as unfinished:
            rows.take(order[start : start + cut.shard_size]).save(unfinished)

"""The stage after the scan, for a job with a user and an item: who has had what."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embeddings.keys import keys_of
from recommender.config.job import JobSpec
from recommender.features.encoder import slots_of
from recommender.features.schema import Schema
from recommender.models.family import AnyFamily
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.neural.family import NeuralFamily
from recommender.store import layout
from recommender.store.catalogue import Catalogue
from recommender.store.histories import SEEN_ONLY, HistoryBlock, SplitPart
from recommender.store.side_tables import SideTable
from recommender.store.version_data import VersionData
from training.prepare.catalogue import list_items, with_counts
from training.prepare.external_sort import RunWriter
from training.prepare.histories import HistoryWriter, write_past_pairs
from training.prepare.live_fields import LiveFieldMerger
from training.prepare.parent import ParentVersion
from training.prepare.prepared import PreparedData
from training.prepare.stats import DatasetStats

_TELLING_ABSENCE = 3


def write_interactions(
    spec: JobSpec,
    family: AnyFamily,
    sides: list[SideTable],
    stats: DatasetStats,
    out: PreparedData,
    parent: ParentVersion | None,
    live: LiveFieldMerger,
) -> ItemRows | None:
    """Writes the users, the catalogue and the histories.

    Without a label the histories are also what is trained on. Then this counts them into `stats`,
    has the family make its examples, and returns the encoded catalogue.
    """
    schema = family.schema
    if parent:
        placeholders = keys_of(sorted(stats.checks.placeholders))
        write_past_pairs(parent, spec, schema.events, placeholders, out.runs / "past")
        for users in pq.ParquetFile(parent.folder / layout.USERS).iter_batches():
            stats.users.add(parent.forgotten.removed_from(pa.Table.from_batches([users])))
    elif stats.items.is_empty:  # no row was kept
        return None
    stats.users.write(out.kept / layout.USERS, str(schema.user))

    catalogue = list_items(schema, stats, sides, parent, live)
    oldest = min((times.least for times in stats.times.values()), default=0.0)
    writer = HistoryWriter(spec, schema, catalogue, oldest, parent)
    blocks = writer.write(out.runs / "pairs", out.runs / "past", out.kept / layout.HISTORIES)
    if schema.has_label:
        for block in blocks:
            stats.checks.count_strangers(block)
    else:
        _use_for_training(blocks, spec, family, stats, out)
        stats.merged_rows = writer.merged_rows
    past_counts = None if schema.has_label else writer.past_counts
    catalogue = with_counts(
        catalogue, writer.train_counts, writer.popularity, writer.people, parent, past_counts
    )
    catalogue.save(out.kept / layout.CATALOGUE)
    stats.unlisted_items = len(catalogue.unlisted)
    if schema.has_label or not len(catalogue):
        return None

    items = _encode_items(schema, sides, catalogue, writer.train_counts)
    for slot in slots_of(schema.item_features):
        bags = items.bags[slot.name]
        stats.keys.add(slot.table, bags.ids, writer.train_counts[bags.owners])
    stats.item_numbers.add(items.numbers, writer.train_counts)
    return items


def _use_for_training(
    blocks: Iterator[HistoryBlock],
    spec: JobSpec,
    family: AnyFamily,
    stats: DatasetStats,
    out: PreparedData,
) -> None:
    context_slots = slots_of(family.schema.context_features)
    with ExitStack() as stack:
        train = stack.enter_context(RunWriter(out.runs / "train", "examples"))
        valid = stack.enter_context(RunWriter(out.runs / "valid", "examples"))
        for block in blocks:
            stats.count_rows(block.parts)
            stats.checks.count_strangers(block)
            is_training = block.parts == SplitPart.TRAIN
            stats.weights.add(block.weights[is_training & (block.weights != SEEN_ONLY), None])
            if not block.log_rows.size:  # these users are all from the parent
                continue
            stats.count_features(context_slots, block.log_rows.take(block.source_rows[is_training]))
            if isinstance(family, NeuralFamily):
                examples = family.retrieval_examples(block, spec.train.seed)
                train.add(examples.rows, examples.shuffle_keys)
                validated = ValidationUsers.of(block)
                valid.add(validated, validated.user)


def _encode_items(
    schema: Schema, sides: list[SideTable], catalogue: Catalogue, todays_counts: np.ndarray
) -> ItemRows:
    """An item with a count is drawn as a negative.

    A warm start on one week's rows would so push down every item that the week lacks, and its
    lists would narrow week by week. By the rule of three, an absence is evidence only where three
    rows were to be expected. The other absent items are left as the parent has them.
    """
    counts = catalogue.train_counts
    expected = counts * (todays_counts.sum() / max(1, counts.sum()))
    counts = np.where((todays_counts > 0) | (expected >= _TELLING_ABSENCE), counts, 0)
    items = VersionData(schema, sides, catalogue, None).encode_catalogue()
    return ItemRows(items.size, items.bags, items.numbers, counts, catalogue.first_parts)

"""One pass over some of the log's files. Many of these may run at once.

It splits the rows, counts what vocabularies and statistics need, stores the held-out rows as text,
and leaves the others in sorted runs on disk.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.keys import MISSING_KEY, canonical_id, mix
from recommender.config.job import JobSpec
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows, LabelledRows, no_numbers
from recommender.features.encoder import slots_of
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.catalogue import FIRST_PART
from recommender.store.forgotten import ForgottenUsers
from recommender.store.histories import HELD_OUT, SEEN_ONLY, SplitPart
from recommender.store.side_tables import KEY_COLUMN, load_sides
from training.prepare.chunk_encoder import ChunkEncoder, EncodedChunk
from training.prepare.external_sort import RunWriter
from training.prepare.fingerprint import fingerprints
from training.prepare.histories import PairRows
from training.prepare.lineage import hashing_of
from training.prepare.prepared import PreparedData
from training.prepare.recorded_events import LogSource
from training.prepare.split import SplitRule
from training.prepare.stats import DatasetStats
from training.read.chunk import Chunk
from training.read.cleaning import ValueCleaner

_ALIKE_TOGETHER = 16
_NO_PART = 255


@dataclass(frozen=True)
class LogFile:
    """A file, and the key of `data` that names it: train, valid or test."""

    part: str
    source: LogSource
    number: int
    """Its place among the job's files."""


@dataclass(frozen=True)
class Scan:
    """All that a pass needs to know. It travels to Ray tasks."""

    spec: JobSpec
    schema: Schema
    split: SplitRule
    out: PreparedData
    forgotten: ForgottenUsers
    trains_on_validation: bool = False
    """For a refit."""
    learnt_until: float | None = None
    """Rows up to this time are not validated on, because the parent's refit has learnt them."""
    reads_histories: bool = False
    """Whether a labelled row keeps its user, its item and its time, for the model to find them."""

    def __call__(self, name: str, files: list[LogFile]) -> DatasetStats:
        """`name` keeps this pass's outputs apart. Stops early once too many rows are bad."""
        sides = load_sides(self.out.kept, self.schema)
        encode = ChunkEncoder(self.spec, self.schema, sides, self.forgotten)
        with _ScanWriter(self, name) as writer:
            stats = writer.stats
            for file in files:
                cleaner = self._cleaner_for_hashing()  # it learns each file's decimal mark
                for chunk in file.source.chunks():
                    encoded = encode(chunk, file.number, is_train=file.part == "train")
                    stats.checks.dropped += encoded.dropped
                    stats.checks.placeholders |= encoded.placeholders
                    if chunk.is_recorded:
                        stats.recorded_rows += int(encoded.is_kept.sum())
                    stats.bad += encoded.bad
                    if len(stats.bad) > self.spec.data.max_bad_rows:
                        return stats
                    if encoded.is_kept.any():
                        stats.checks.add(self.spec, self.schema, sides, encoded, chunk.is_recorded)
                        hashes = self._row_hashes(chunk, encoded, cleaner)
                        writer.add(chunk, encoded, self._parts(file, encoded, hashes), hashes)
        return stats

    def _cleaner_for_hashing(self) -> ValueCleaner | None:
        """Only where the split began with other markers or numbers than this job reads."""
        inherited = self.schema.row_hashing
        assert inherited is not None
        todays = hashing_of(self.spec, self.schema)
        settings = (inherited.missing, inherited.numeric, inherited.decimal)
        if settings == (todays.missing, todays.numeric, todays.decimal):
            return None
        return ValueCleaner(*settings)

    def _row_hashes(
        self, chunk: Chunk, encoded: EncodedChunk, cleaner: ValueCleaner | None
    ) -> np.ndarray:
        if not self.schema.has_label:  # by the pair, so that its repeats fall on one side
            return mix(mix(encoded.users) + encoded.items.view(np.uint64))
        assert self.schema.row_hashing is not None and chunk.original is not None
        frame = encoded.logged
        if cleaner:
            frame = Frame.of(cleaner(chunk.original.rename_columns(chunk.table.column_names)))
        return fingerprints(self.schema.row_hashing.columns, frame)

    def _parts(self, file: LogFile, encoded: EncodedChunk, hashes: np.ndarray) -> np.ndarray:
        if file.part == "train":
            parts = self.split.parts(encoded, hashes)
        else:
            parts = np.full(encoded.rows.size, HELD_OUT[file.part], np.uint8)
        if self.learnt_until is not None and encoded.events.times is not None:
            parts[(parts == SplitPart.VALID) & (encoded.events.times <= self.learnt_until)] = (
                SplitPart.TRAIN
            )
        if self.trains_on_validation:
            parts[parts == SplitPart.VALID] = SplitPart.TRAIN
        return parts


def scan_here(scan: Scan, files: list[LogFile]) -> Iterable[DatasetStats]:
    return [scan("0", files)]


class _ScanWriter(ExitStack):
    """The outputs of one pass."""

    def __init__(self, scan: Scan, name: str) -> None:
        super().__init__()
        self.stats = DatasetStats.spilling_into(scan.out.runs, name)
        self._scan = scan
        self._schema = scan.schema
        self._name = name
        self._held_out: dict[str, pq.ParquetWriter] = {}
        self._train = self.enter_context(RunWriter(scan.out.runs / "train", name))
        self._valid = self.enter_context(RunWriter(scan.out.runs / "valid", name))
        self._pairs = self.enter_context(RunWriter(scan.out.runs / "pairs", name))

    def add(
        self, chunk: Chunk, encoded: EncodedChunk, parts: np.ndarray, hashes: np.ndarray
    ) -> None:
        for name, part in HELD_OUT.items():
            self._hold_out(name, chunk, encoded, encoded.is_kept & (parts == part))
        if encoded.events.times is not None:
            self.stats.add_times(encoded.events.times[encoded.is_kept], parts[encoded.is_kept])
        if self._schema.has_catalogue:
            self._count_users_and_items(chunk, encoded, parts)
            self._add_pairs(encoded, parts)
        if encoded.labels is not None:
            self._add_labelled_rows(encoded, encoded.labels, parts, hashes)

    def _hold_out(
        self, part: str, chunk: Chunk, encoded: EncodedChunk, is_held: np.ndarray
    ) -> None:
        """As text, so that any version can be scored on these rows by its own encoders."""
        if not is_held.any():
            return
        schema = self._schema
        blank = pa.nulls(len(chunk.table), pa.string())
        present = set(chunk.table.column_names)
        columns = {name: chunk.table[name] if name in present else blank for name in schema.columns}
        # Evaluation finds a row by its user and item, which a table of orders may have given.
        for name in (schema.user, schema.item):
            if name in schema.joined_columns or (name and encoded.placeholders):
                columns[name] = pa.array(encoded.joined.texts(name), pa.string())
        table = pa.table(columns).filter(is_held)
        if part not in self._held_out:
            folder = self._scan.out.kept / layout.held_out(part)
            folder.mkdir(parents=True, exist_ok=True)
            writer = pq.ParquetWriter(folder / f"{self._name}.parquet", table.schema)
            self._held_out[part] = self.enter_context(writer)
        self._held_out[part].write_table(table)

    def _add_labelled_rows(
        self, encoded: EncodedChunk, labels: np.ndarray, parts: np.ndarray, hashes: np.ndarray
    ) -> None:
        spec = self._scan.spec
        weights = encoded.events.weights
        if weights is not None and spec.weight and spec.weight.transform:
            weights = np.log1p(weights)
        features = encoded.rows
        rows = LabelledRows(features.size, features.bags, features.numbers, labels, weights)
        if self._scan.reads_histories:
            rows = replace(rows, user=encoded.users, item=encoded.items, time=encoded.events.times)
        keys = _shuffle_keys(hashes, spec.train.seed)
        self.stats.count_rows(parts[encoded.is_kept])

        in_training = np.flatnonzero(encoded.is_kept & (parts == SplitPart.TRAIN))
        training_rows = rows.take(in_training)
        self.stats.count_features(slots_of(self._schema.features), training_rows)
        places = encoded.events.places[in_training]
        self.stats.checks.leak_sample.add(self._schema.features, training_rows, places)
        self.stats.add_labels(training_rows.labels)
        if training_rows.weight is not None:
            self.stats.weights.add(training_rows.weight[:, None])
        self._train.add(training_rows, keys[in_training])

        in_validation = np.flatnonzero(encoded.is_kept & (parts == SplitPart.VALID))
        self._valid.add(replace(rows, weight=None).take(in_validation), keys[in_validation])

    def _count_users_and_items(
        self, chunk: Chunk, encoded: EncodedChunk, parts: np.ndarray
    ) -> None:
        schema = self._schema
        has_item = encoded.is_kept & (encoded.items != MISSING_KEY)
        is_pair = has_item & (encoded.users != MISSING_KEY)
        self.stats.users.add(_distinct_ids(encoded.joined, str(schema.user), is_pair))
        self.stats.items.add(_distinct_ids(encoded.joined, str(schema.item), has_item, parts))

        # Test rows describe no item, or they would have a say in the model.
        describes_item = has_item & (parts != SplitPart.TEST)
        for name in schema.item_columns:
            if name in chunk.table.column_names:
                texts = chunk.table[name].filter(describes_item)
                texts = pc.if_else(pc.equal(texts, ""), None, texts)
                self.stats.item_values[name].add(encoded.items[describes_item], texts)

    def _add_pairs(self, encoded: EncodedChunk, parts: np.ndarray) -> None:
        """Sorted by user, so that each user's rows meet when the runs are merged."""
        size = encoded.rows.size
        context = encoded.rows
        events = encoded.events
        is_ordered = self._schema.events.is_ordered
        weights = events.weights
        main_labels = None
        if encoded.labels is not None:  # such rows are trained on as they are, and not as pairs
            main_labels = encoded.labels[:, 0]
            context = EncodedRows(size, {}, no_numbers(size))
            weights = None
            if self._schema.task == "binary":  # for what is popular, and what goes together
                weights = np.where(main_labels > 0, 1, SEEN_ONLY).astype(np.float32)
        pairs = PairRows(
            size,
            context.bags,
            context.numbers,
            user=encoded.users,
            item=encoded.items,
            part=parts,
            label=main_labels,
            weight=weights,
            time=events.times if is_ordered else None,
            place=events.places if is_ordered else None,
            type=events.types,
            basket=events.baskets,
        )
        # Rows without a user count towards popularity. Their keys are spread like any other's.
        spread_keys = mix(np.arange(size)).view(np.int64)
        keys = np.where(encoded.users == MISSING_KEY, spread_keys, encoded.users)
        with_item = np.flatnonzero(encoded.is_kept & (encoded.items != MISSING_KEY))
        self._pairs.add(pairs.take(with_item), keys[with_item])


def _distinct_ids(
    frame: Frame, name: str, is_used: np.ndarray, parts: np.ndarray | None = None
) -> pa.Table:
    """The ids and keys in the used rows of a column, and with `parts` the first that each is in."""
    column = frame.column(name)
    value_of_row = column.positions(frame.size)[is_used]
    first_parts = np.full(len(column.values), _NO_PART, np.uint8)
    np.minimum.at(first_parts, value_of_row, np.uint8(0) if parts is None else parts[is_used])
    used_values = np.flatnonzero(first_parts != _NO_PART)
    ids = [canonical_id(column.values[place]) for place in used_values.tolist()]
    columns = {name: pa.array(ids, pa.string()), KEY_COLUMN: frame.value_keys(name)[used_values]}
    if parts is not None:
        columns[FIRST_PART] = first_parts[used_values]
    return pa.table(columns)


def _shuffle_keys(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Sorting by these shuffles the rows, in a way that the files' order has no part in.

    Equal rows have equal hashes. They get a new key every so often, or they would fill a batch.
    """
    order = np.argsort(hashes)
    rising = hashes[order]
    rank_among_equals = np.arange(len(hashes)) - rising.searchsorted(rising)
    group = np.empty(len(hashes), np.uint64)
    group[order] = rank_among_equals // _ALIKE_TOGETHER
    return mix(mix(hashes, seed + 1) + group).view(np.int64)

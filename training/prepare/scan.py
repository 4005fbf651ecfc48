"""One pass over some of the log's files. Many of these may run at once."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embeddings.keys import MISSING_KEY, canonical_id, mix
from recommender.config.job import JobSpec
from recommender.data.frame import Frame
from recommender.data.rows import EncodedRows
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.catalogue import FIRST_PART, HELD_OUT, SplitPart
from recommender.store.side_tables import KEY_COLUMN, SideTable
from training.prepare.chunk_encoder import Sieve, Sifted
from training.prepare.external_sort import RunWriter
from training.prepare.fingerprint import fingerprints
from training.prepare.lineage import own_hashing
from training.prepare.split import SplitRule
from training.prepare.stats import DatasetStats
from training.read.chunk import Chunk
from training.read.cleaning import ValueCleaner
from training.read.source import FileSource

_ALIKE_TOGETHER = 16


@dataclass(frozen=True)
class Scan:
    spec: JobSpec
    schema: Schema
    cut: SplitRule
    kept: Path
    """Where the files that the version will keep go."""
    runs: Path

    def __call__(self, name: str, sources: list[tuple[str, FileSource]]) -> DatasetStats:
        """`sources` are (part, file). Stops early once there are too many bad rows."""
        sides = [SideTable.load(self.kept / layout.side(n)) for n in range(len(self.schema.sides))]
        sieve, tally = Sieve(self.spec, self.schema, sides), DatasetStats()
        with _Outputs(self, name) as outputs:
            for part, source in sources:
                cleaner = self._cleaner_for_hashing()
                for chunk in source.chunks():
                    sifted = sieve(chunk, is_train=part == "train")
                    tally.rows["filtered"] += sifted.filtered
                    tally.bad += sifted.bad
                    if len(tally.bad) > self.spec.data.max_bad_rows:
                        return tally
                    if sifted.kept.any():
                        prints = self._fingerprints(chunk, sifted, cleaner)
                        self._take(part, chunk, sifted, prints, tally, outputs)
        return tally

    def _cleaner_for_hashing(self) -> ValueCleaner | None:
        """Only where the split began with other markers or numbers than this job reads."""
        hashing, own = self.schema.row_hashing, own_hashing(self.spec, self.schema)
        assert hashing is not None
        reading = (hashing.missing, hashing.numeric, hashing.decimal)
        return (
            None if reading == (own.missing, own.numeric, own.decimal) else ValueCleaner(*reading)
        )

    def _fingerprints(
        self, chunk: Chunk, sifted: Sifted, cleaner: ValueCleaner | None
    ) -> np.ndarray:
        if self.schema.task == "retrieval":  # so that a pair's repeats fall on one side
            return mix(mix(sifted.rows["user"]) + sifted.rows["item"].view(np.uint64))
        assert self.schema.row_hashing is not None and chunk.original is not None
        frame = sifted.logged
        if cleaner:
            frame = Frame.of(cleaner(chunk.original.rename_columns(chunk.table.column_names)))
        return fingerprints(self.schema.row_hashing.columns, frame)

    def _take(
        self,
        part: str,
        chunk: Chunk,
        sifted: Sifted,
        prints: np.ndarray,
        tally: DatasetStats,
        out: "_Outputs",
    ) -> None:
        schema, rows, kept = self.schema, sifted.rows, sifted.kept
        if part == "train":
            parts = self.cut.parts(rows, prints)
        else:
            parts = np.full(rows.size, HELD_OUT[part], np.uint8)
        for name, number in HELD_OUT.items():
            out.hold_out(name, chunk.table.filter(kept & (parts == number)))
        rows = rows.without("time").adding(part=parts)
        if schema.recommends:
            self._note_pairs(chunk, sifted, rows, tally, out)
        if schema.task == "retrieval":
            return
        rows = rows.without("user", "item", "part")
        rows = rows.adding(order=_shuffle_order(prints, self.spec.train.seed))
        if self.spec.weight and self.spec.weight.transform and "weight" in rows.arrays:
            rows = rows.adding(weight=np.log1p(rows["weight"]))
        for name, number in {"train": SplitPart.TRAIN, **HELD_OUT}.items():
            index = np.flatnonzero(kept & (parts == number))
            tally.rows[name] += len(index)
            if name == "train" and len(index):
                tally.count(schema.slots, taken := rows.take(index))
                out.runs["train"].add(taken)
            elif name == "valid":
                out.runs["valid"].add(rows.without("weight").take(index))

    def _note_pairs(
        self, chunk: Chunk, sifted: Sifted, rows: EncodedRows, tally: DatasetStats, out: "_Outputs"
    ) -> None:
        schema, frame = self.schema, sifted.frame
        assert schema.user and schema.item
        with_item = sifted.kept & (rows["item"] != MISSING_KEY)
        paired = with_item & (rows["user"] != MISSING_KEY)
        tally.users.add(_ids(frame, schema.user, paired))
        tally.items.add(_ids(frame, schema.item, with_item, rows["part"]))
        # Test rows describe no item, or they would have a say in the model.
        telling = with_item & (rows["part"] != SplitPart.TEST)
        for name in (name for name in schema.item_columns if name in chunk.table.column_names):
            texts = chunk.table[name].filter(telling)
            texts = pc.if_else(pc.equal(texts, ""), None, texts)
            tally.described[name].add(rows["item"][telling], texts)
        if schema.task != "retrieval":
            rows = EncodedRows(
                rows.size, {}, {k: rows[k] for k in ("user", "item", "part", "label")}
            )
        index = np.flatnonzero(with_item)
        # Rows without a user count towards popularity. Their order is spread like any other's.
        order = np.where(paired, rows["user"], mix(np.arange(rows.size)).view(np.int64))
        out.runs["pairs"].add(rows.adding(order=order).take(index))


def _ids(frame: Frame, name: str, used: np.ndarray, parts: np.ndarray | None = None) -> pa.Table:
    """The distinct ids of the used rows, and the first part that each is in."""
    column = frame.column(name)
    places = column.positions(frame.size)[used]
    first = np.full(len(column.values), 255, np.uint8)
    np.minimum.at(first, places, np.uint8(0) if parts is None else parts[used])
    present = np.flatnonzero(first != 255)
    ids = pa.array([canonical_id(column.values[place]) for place in present.tolist()], pa.string())
    columns = {name: ids, KEY_COLUMN: frame.value_keys(name)[present]}
    return pa.table(columns if parts is None else columns | {FIRST_PART: first[present]})


def _shuffle_order(prints: np.ndarray, seed: int) -> np.ndarray:
    """A hash, so that the files' order does not matter. Many equal rows are still spread out."""
    by_print = np.argsort(prints)
    ranked = prints[by_print]
    repeat = np.empty(len(prints), np.uint64)
    repeat[by_print] = (np.arange(len(prints)) - ranked.searchsorted(ranked)) // _ALIKE_TOGETHER
    return mix(mix(prints, seed + 1) + repeat).view(np.int64)


class _Outputs(ExitStack):
    def __init__(self, scan: Scan, name: str) -> None:
        super().__init__()
        self._scan, self._name = scan, name
        self._writers: dict[str, pq.ParquetWriter] = {}
        self.runs = {
            kind: RunWriter(scan.runs / kind, name) for kind in ("train", "valid", "pairs")
        }
        for writer in self.runs.values():
            self.callback(writer.flush)

    def hold_out(self, part: str, table: pa.Table) -> None:
        """As text, so that any version can be scored on these rows by its own encoder."""
        if not len(table):
            return
        blank, names = pa.nulls(len(table), pa.string()), self._scan.schema.columns
        table = pa.table({n: table[n] if n in table.column_names else blank for n in names})
        if part not in self._writers:
            folder = self._scan.kept / layout.held_out(part)
            folder.mkdir(parents=True, exist_ok=True)
            writer = pq.ParquetWriter(folder / f"{self._name}.parquet", table.schema)
            self._writers[part] = self.enter_context(writer)
        self._writers[part].write_table(table)

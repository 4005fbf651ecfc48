"""Preparation, stage by stage. No stage holds more than a chunk of the log."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from embeddings.tensorfile import chunks
from recommender.config.job import JobSpec
from recommender.data.rows import EncodedRows
from recommender.errors import InputError
from recommender.features.encoding import encode
from recommender.features.schema import Schema, numbers_of, slots_of
from recommender.files import write_atomically
from recommender.models.two_tower.retrieval_examples import VisitWriter
from recommender.store import layout
from recommender.store.catalogue import FIRST_PART, TRAIN_COUNT, Catalogue
from recommender.store.record import TrainingRecord
from recommender.store.result import RowCounts
from recommender.store.side_tables import SideJoiner, SideTable
from training.prepare import prepared
from training.prepare.chunk_encoder import Sieve
from training.prepare.external_sort import merged
from training.prepare.histories import HistoryWriter, add_past, list_items
from training.prepare.infer_schema import Survey, survey, too_many
from training.prepare.inputs import JobInputs
from training.prepare.joins import join_notes
from training.prepare.lineage import SplitBasis, split_basis
from training.prepare.parent import ParentVersion
from training.prepare.prepared import Prepared
from training.prepare.scan import Scan
from training.prepare.shards import RowFinder, write_shards
from training.prepare.split import SplitRule
from training.prepare.stats import DatasetStats
from training.prepare.vocabulary import Vocabulary, write_sources, write_vocabulary
from training.read.source import FileSource
from training.settings import Recipe, table_options

Files = list[tuple[str, FileSource]]
Scanner = Callable[[Scan, Files], Iterable[DatasetStats]]
_BAD_ROWS_SHOWN = 10


def scan_here(scan: Scan, files: Files) -> Iterable[DatasetStats]:
    return [scan("0", files)]


def prepare(
    spec: JobSpec,
    inputs: JobInputs,
    folder: Path,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path] = (),
    scanner: Scanner = scan_here,
) -> Prepared:
    """`earlier_versions` are the model's, first the one whose split should be kept."""
    kept, runs = folder / prepared.KEPT, folder / "runs"
    shutil.rmtree(folder, ignore_errors=True)
    kept.mkdir(parents=True)
    found = survey(spec, inputs, parent)
    if parent:
        earlier_versions = [parent.folder, *earlier_versions]
    basis = split_basis(spec, found.schema, earlier_versions)
    schema = found.schema.but(row_hashing=basis.hashing)
    for number, side in enumerate(found.sides):
        side.save(kept / layout.side(number))
    scan = Scan(spec, schema, _cut(spec, inputs, found, folder), kept, runs)
    tally = _scan(scan, inputs, found, scanner)
    items = _pair_up(spec, found, tally, folder, parent) if schema.recommends else None
    _require_rows(spec, tally)
    schema = schema if parent else _with_statistics(schema, tally)

    old = Vocabulary(parent.folder / layout.VOCABULARY) if parent else None
    write_vocabulary(kept / layout.VOCABULARY, tally.keys, table_options(spec, schema), old)
    tally.keys.clear()
    vocabulary, tables = Vocabulary(kept / layout.VOCABULARY), list(schema.table_dims)
    if old:
        write_sources(folder / prepared.SOURCES, vocabulary, old, tables)

    find_rows = RowFinder(schema, vocabulary)
    if items:
        find_rows(items).save(folder / prepared.ITEMS)
    rows = tally.rows["train"]
    rows_ever = rows + (TrainingRecord.read(parent.folder).rows_ever if parent else 0)
    examples = sum(EncodedRows.load(path).size for path in (runs / "train").iterdir())
    batch = max(1, round(Recipe.of(spec, rows_ever).batch_size * examples / rows))
    width = len(schema.slots) + len(numbers_of(schema.features))
    shards = {
        part: write_shards(folder / part, map(find_rows, merged(runs / part)), batch, width)
        for part in ("train", "valid")
    }
    shutil.rmtree(runs)
    result = Prepared(
        model=schema,
        rows=RowCounts(**tally.rows, bad=len(tally.bad)),
        rows_ever=rows_ever,
        table_rows={table: len(vocabulary.keys(table)) for table in tables},
        ids_per_example={t: max(1.0, float(vocabulary.counts(t).sum()) / rows) for t in tables},
        examples_a_batch=batch,
        shards=shards,
        weight_mean=tally.moments["weight"].statistics()[0][0] if spec.weight else 1.0,
        notes=[*_notes(schema, tally), *join_notes(schema), *_split_notes(spec, basis, tally)],
    )
    if not result.weight_mean:
        raise InputError("is zero in every training row.", "weight")
    write_atomically(folder / prepared.SUMMARY, result.model_dump_json())
    return result


def _cut(spec: JobSpec, inputs: JobInputs, found: Survey, scratch: Path) -> SplitRule:
    if spec.data.split.by == "random":
        return SplitRule.at_random(spec.data)
    sieve = Sieve(spec, found.schema, found.sides)
    sifted = (sieve(chunk, True) for source in inputs.logs["train"] for chunk in source.chunks())
    return SplitRule.by_time(spec.data, (own.rows["time"][own.kept] for own in sifted), scratch)


def _scan(scan: Scan, inputs: JobInputs, found: Survey, scanner: Scanner) -> DatasetStats:
    tally, limit = DatasetStats(bad=list(found.bad)), scan.spec.data.max_bad_rows
    for own in scanner(scan, [(part, s) for part, sources in inputs.logs.items() for s in sources]):
        tally.absorb(own)
        if len(tally.bad) > limit:
            raise too_many(tally.bad, limit)
    return tally


def _pair_up(
    spec: JobSpec, found: Survey, tally: DatasetStats, folder: Path, parent: ParentVersion | None
) -> EncodedRows | None:
    """Write the catalogue and histories. For retrieval, also the visits; returns its items."""
    schema, kept, runs = found.schema, folder / prepared.KEPT, folder / "runs"
    if parent:
        add_past(parent, runs / "past")
        tally.users.add(pq.ParquetFile(parent.folder / layout.USERS).read())
    if (users := tally.users.table()) is None:
        return None
    pq.write_table(users.sort_by(schema.user), kept / layout.USERS)
    for name, texts in tally.described.items():
        tally.items.add(texts.table(name))
    log1p = bool(spec.weight and spec.weight.transform)
    writer = HistoryWriter(schema, list_items(schema, tally.items, found.sides, parent), log1p)
    with ExitStack() as stack:
        path = folder / prepared.PAIR_WEIGHTS
        weights = stack.enter_context(path.open("wb")) if spec.weight else None
        visits = VisitWriter(schema, tally, runs, spec.train.seed, weights)
        for pairs in writer.write(runs / "pairs", runs / "past", kept / layout.HISTORIES):
            if schema.task == "retrieval":
                visits.add(pairs)
        visits.flush()
    catalogue = writer.counted(parent)
    catalogue.save(kept / layout.CATALOGUE)
    if schema.task != "retrieval" or not len(catalogue):
        return None
    items = _encode_items(schema, catalogue, found.sides)
    for slot in slots_of(schema.item_features):
        bags = items.bags[slot.name]
        tally.keys[slot.table].add(bags.ids, writer.train_counts[bags.owners])
    tally.moments["item numbers"].add(items["numbers"], writer.train_counts)
    counts = {prepared.ITEM_COUNTS: TRAIN_COUNT, prepared.ITEM_PARTS: FIRST_PART}
    return items.adding(**{name: catalogue.counts(column) for name, column in counts.items()})


def _encode_items(schema: Schema, catalogue: Catalogue, sides: list[SideTable]) -> EncodedRows:
    join = SideJoiner(schema, sides, schema.feature_columns)
    frames = (catalogue.frame(np.arange(p.start, p.stop)) for p in chunks(len(catalogue), 16))
    return EncodedRows.concat(
        [encode(schema, schema.item_features, join(f)).filled_out() for f in frames]
    )


def _require_rows(spec: JobSpec, tally: DatasetStats) -> None:
    if tally.rows["train"]:
        return
    if tally.rows["valid"] + tally.rows["test"] and not (spec.data.valid or spec.data.test):
        raise InputError("leaves no rows to train on; set `valid: 0`.", "data.split")
    if tally.rows["filtered"]:
        raise InputError(f"all {tally.rows['filtered']:,} rows were filtered out.", "data.train")
    raise InputError("has no rows.", "data.train")


def _with_statistics(schema: Schema, tally: DatasetStats) -> Schema:
    found: dict[str, tuple[float, float]] = {}
    for name, features in (
        ("numbers", schema.row_features),
        ("item numbers", schema.item_features),
    ):
        if name in tally.moments:
            names = [feature.name for feature in numbers_of(features)]
            found |= dict(zip(names, tally.moments[name].statistics(), strict=True))
    features = [
        f.but(mean=found[f.name][0], deviation=found[f.name][1]) if f.name in found else f
        for f in schema.features
    ]
    if schema.task == "retrieval":
        return schema.but(features=features)
    mean, deviation = tally.moments["label"].statistics()[0]
    deviation = deviation if schema.task == "regression" else 1.0
    return schema.but(features=features, label_mean=mean, label_deviation=deviation)


def _split_notes(spec: JobSpec, basis: SplitBasis, tally: DatasetStats) -> Iterator[str]:
    """Equal rows, or rows of one moment, stay together, which can upset the shares."""
    if basis.note:
        yield basis.note
    shares = dict(zip(("valid", "test"), spec.data.shares, strict=True))
    total = tally.rows["train"] + sum(tally.rows[part] for part in shares if shares[part])
    for part, share in shares.items() if spec.task != "retrieval" else ():
        wanted = share * total
        if share and abs(tally.rows[part] - wanted) > 0.1 * wanted + 4 * wanted**0.5:
            cause = "share a time. Tell them apart"
            if spec.data.split.by == "random":
                cause = (
                    "are equal in every column that it uses. Tell them apart and change "
                    "`split.seed`, which takes new columns in"
                )
            yield (
                f"`split.{part}` took {tally.rows[part] / total:.1%} of the rows, not {share:.1%}, "
                f"because many rows {cause}, or give `data.{part}` files."
            )


def _notes(schema: Schema, tally: DatasetStats) -> Iterator[str]:
    for row in tally.bad[:_BAD_ROWS_SHOWN]:
        yield f"Bad row: {row.message}"
    if len(tally.bad) > _BAD_ROWS_SHOWN:
        yield f"The job's log lists the other {len(tally.bad) - _BAD_ROWS_SHOWN:,} bad rows."
        print(*(f"Bad row: {row.message}" for row in tally.bad), sep="\n")
    if tally.rows["merged"]:
        yield f"{tally.rows['merged']:,} rows repeated a user and item pair, and were merged."
    if schema.recommends and schema.item_columns:
        yield f"Taken to describe the item: {', '.join(schema.item_columns)}."
    if schema.task == "binary" and schema.label_mean in (0, 1):
        yield f"Every training label is {schema.label_mean:.0f}. Check `label`."

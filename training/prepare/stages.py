"""Preparation, stage by stage. No stage holds more than a chunk of the log."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.models.neural.family import NeuralFamily
from recommender.store import layout
from recommender.store.formats import StoredSchema
from recommender.store.record import TrainingRecord
from training.prepare.chunk_encoder import ChunkEncoder
from training.prepare.infer_schema import InferredSchema, infer_schema, too_many_bad_rows
from training.prepare.inputs import JobInputs
from training.prepare.interactions import write_interactions
from training.prepare.lineage import split_basis
from training.prepare.notes import data_notes
from training.prepare.parent import ParentVersion
from training.prepare.prepared import PreparedData, PreparedSummary
from training.prepare.scan import LogFile, Scan, scan_here
from training.prepare.shards import write_training_files
from training.prepare.split import SplitRule
from training.prepare.stats import DatasetStats, Moments

Scanner = Callable[[Scan, list[LogFile]], Iterable[DatasetStats]]


def prepare(
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path] = (),
    scanner: Scanner = scan_here,
) -> None:
    """`earlier_versions` are the model's, first the one whose split should be kept."""
    shutil.rmtree(out.path, ignore_errors=True)
    out.kept.mkdir(parents=True)

    inferred = infer_schema(spec, inputs, parent)
    for number, side in enumerate(inferred.sides):
        side.save(out.kept / layout.side(number))
    if parent:
        earlier_versions = [parent.folder, *earlier_versions]
    basis = split_basis(spec, inferred.schema, earlier_versions)
    family = inputs.family.with_schema(replace(inferred.schema, row_hashing=basis.hashing))

    scan = Scan(spec, family.schema, _split_rule(spec, inputs, inferred, out.path), out)
    stats = _scan_log(scan, inputs, inferred, scanner)
    items = None
    if family.schema.has_catalogue:
        items = write_interactions(spec, family, inferred.sides, stats, out, parent)
    _require_rows(spec, stats)
    if not parent:
        family = family.with_schema(_with_statistics(family.schema, stats))

    earlier_rows = TrainingRecord.read(parent.folder).rows_ever if parent else 0
    summary = PreparedSummary(
        data=StoredSchema.of(family.schema),
        components=[family.component()],
        rows=stats.row_counts(),
        rows_ever=stats.rows["train"] + earlier_rows,
        weight_mean=_weight_mean(spec, stats),
        notes=data_notes(spec, family.schema, stats, basis),
    )
    if isinstance(family, NeuralFamily):
        summary = write_training_files(spec, family, summary, stats, items, out, parent)
    shutil.rmtree(out.runs)
    out.complete(summary)


def _split_rule(
    spec: JobSpec, inputs: JobInputs, inferred: InferredSchema, scratch: Path
) -> SplitRule:
    if spec.data.split.by == "random":
        return SplitRule.at_random(spec.data)
    encode = ChunkEncoder(spec, inferred.schema, inferred.sides)
    times = (encode(chunk, is_train=True).kept_times for chunk in inputs.chunks("train"))
    return SplitRule.by_time(spec.data, times, scratch)


def _scan_log(
    scan: Scan, inputs: JobInputs, inferred: InferredSchema, scanner: Scanner
) -> DatasetStats:
    files = [LogFile(part, source) for part, sources in inputs.logs.items() for source in sources]
    stats = DatasetStats(bad=list(inferred.bad))
    limit = scan.spec.data.max_bad_rows
    for partial_stats in scanner(scan, files):
        stats.absorb(partial_stats)
        if len(stats.bad) > limit:
            raise too_many_bad_rows(stats.bad, limit)
    return stats


def _require_rows(spec: JobSpec, stats: DatasetStats) -> None:
    if stats.rows["train"]:
        return
    if stats.rows["valid"] + stats.rows["test"] and not (spec.data.valid or spec.data.test):
        raise InputError("leaves no rows to train on; set `valid: 0`.", "data.split")
    if stats.filtered_rows:
        raise InputError(f"all {stats.filtered_rows:,} rows were filtered out.", "data.train")
    raise InputError("has no rows.", "data.train")


def _weight_mean(spec: JobSpec, stats: DatasetStats) -> float:
    if not spec.weight:
        return 1.0
    (weights,) = stats.weights.statistics()
    if not weights.mean:
        raise InputError("is zero in every training row.", "weight")
    return weights.mean


def _with_statistics(schema: Schema, stats: DatasetStats) -> Schema:
    """With the means and deviations that standardise the numbers and the label."""
    if not schema.has_label:
        measured = _measured(schema.context_features, stats.numbers)
        measured |= _measured(schema.item_features, stats.item_numbers)
        return replace(schema, features=[measured[feature.name] for feature in schema.features])
    (label,) = stats.labels.statistics()
    return replace(
        schema,
        features=list(_measured(schema.features, stats.numbers).values()),
        label_mean=label.mean,
        label_deviation=label.deviation if schema.task == "regression" else 1.0,
    )


def _measured(features: list[Feature], moments: Moments) -> dict[str, Feature]:
    """`moments` has the number columns of these features, side by side."""
    columns = iter(moments.statistics())
    measured = {}
    for feature in features:
        statistics = [next(columns) for _ in feature.statistics]
        measured[feature.name] = feature.with_statistics(statistics)
    return measured

"""Preparation, stage by stage. No stage holds more than a chunk of the log."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recommender.config.job import JobSpec
from recommender.data.dominance import placeholder_users
from recommender.errors import InputError, counted
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import components_of
from recommender.store import layout
from recommender.store.checks import DataChecks
from recommender.store.formats import StoredSchema
from recommender.store.histories import SplitPart
from recommender.store.record import TrainingRecord
from recommender.store.result import SplitReport
from recommender.store.vocabulary import Vocabulary
from training.prepare.chunk_encoder import ChunkEncoder, EncodedChunk
from training.prepare.erasure import erase_from_side_tables
from training.prepare.findings import require_sound_data
from training.prepare.fixed_weights import narrow_table_notes, write_fixed_weights
from training.prepare.infer_schema import InferredSchema, infer_schema, too_many_bad_rows
from training.prepare.inputs import JobInputs
from training.prepare.interactions import write_interactions
from training.prepare.lineage import SplitBasis, split_basis
from training.prepare.live_fields import LiveFieldMerger
from training.prepare.notes import check_notes, data_notes
from training.prepare.parent import ParentVersion
from training.prepare.prepared import PreparedData, PreparedSummary
from training.prepare.recorded_events import RecordedEvents
from training.prepare.repeated_events import repeated_rows
from training.prepare.scan import LogFile, Scan, scan_here
from training.prepare.shards import write_training_files
from training.prepare.split import SplitRule, split_rule
from training.prepare.stats import DatasetStats, Moments

Scanner = Callable[[Scan, list[LogFile]], Iterable[DatasetStats]]


def prepare(
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path] = (),
    scanner: Scanner = scan_here,
    placeholders: Sequence[str] = (),
) -> None:
    """`earlier_versions` are the model's, first the one whose split should be kept.

    A log that turns out to have a placeholder for a user is read again, with it in `placeholders`.
    """
    shutil.rmtree(out.path, ignore_errors=True)
    out.kept.mkdir(parents=True)

    records = [*inputs.live.records, *inputs.live.erased] if inputs.live else []
    live = LiveFieldMerger(inputs.family.schema, records)
    inferred = infer_schema(spec, inputs, parent, live)
    for number, side in enumerate(inferred.sides):
        side.save(out.kept / layout.side(number))
    basis = split_basis(
        spec, inferred.schema, [*([parent.folder] if parent else []), *earlier_versions]
    )
    schema = replace(inferred.schema, row_hashing=basis.hashing)
    if schema.placeholders:
        inherited = parent.schema.placeholders if parent else []
        schema = replace(
            schema, placeholders=sorted({*schema.placeholders, *inherited, *placeholders})
        )
    logs = [(part, source) for part, sources in inputs.logs.items() for source in sources]
    files = [LogFile(part, source, number) for number, (part, source) in enumerate(logs)]
    encode = ChunkEncoder(spec, schema, inferred.sides, live.forgotten)
    *others, last = inputs.logs["train"]
    if isinstance(last, RecordedEvents) and spec.has_time_or_order and not placeholders:
        last.repeated_rows = repeated_rows(encode, last, others if spec.time else [])
    split = split_rule(spec, _training_chunks(encode, files), out.path)
    log = _LogPreparer(spec, inputs.family, inferred, basis, files, split, parent, scanner, live)
    stats = log.scan(out, schema)
    users = stats.checks.ids[str(spec.user)]
    # With the parent's rows, or one large order would be a crowd in a day's rows.
    rows = users.rows + (len(parent.histories.items) if parent and schema.has_catalogue else 0)
    found = [id.casefold() for id in placeholder_users(users.counts, rows)]
    if found and schema.placeholders:
        return prepare(
            spec, inputs, out, parent, earlier_versions, scanner, [*placeholders, *found]
        )

    summary = log.write(out, schema, stats)
    if summary.split.refit:
        out.refit.kept.mkdir(parents=True)
        for number, side in enumerate(inferred.sides):
            side.save(out.refit.kept / layout.side(number))
        schema = summary.data.load()
        stats = log.scan(out.refit, schema, is_refit=True)
        out.refit.complete(log.write(out.refit, schema, stats, (out, summary)))
    # Only now, because the scan finds an erased user's order lines through their orders.
    erase_from_side_tables(out.kept, schema, live.forgotten)
    out.complete(summary)


def _training_chunks(encode: ChunkEncoder, files: list[LogFile]) -> Iterator[EncodedChunk]:
    for file in files:
        if file.part == "train":
            for chunk in file.source.chunks():
                yield encode(chunk, file.number, is_train=True)


@dataclass(frozen=True)
class _LogPreparer:
    """The stages that read the whole log. They run once, and for a refit a second time."""

    spec: JobSpec
    family: AnyFamily
    inferred: InferredSchema
    basis: SplitBasis
    files: list[LogFile]
    split: SplitRule
    parent: ParentVersion | None
    scanner: Scanner
    live: LiveFieldMerger

    def write(
        self,
        out: PreparedData,
        schema: Schema,
        stats: DatasetStats,
        validated: tuple[PreparedData, PreparedSummary] | None = None,
    ) -> PreparedSummary:
        """With `validated`, the first run's result, this one trains on the validation rows too."""
        spec = self.spec
        parent = self.parent
        family = self.family.with_schema(schema)
        checks = stats.checks.report(spec, schema, self.inferred.sides)
        if not validated:
            stats.checks.require_matches(spec, self.inferred.sides)
            require_sound_data(spec, stats, checks, parent)

        items = None
        if schema.has_catalogue:
            items = write_interactions(
                spec, family, self.inferred.sides, stats, out, parent, self.live
            )
        _require_rows(spec, stats)

        # Weights that go on training keep the statistics and the batch size that they began with.
        if not (parent or validated):
            _require_labels(spec, stats)
            schema = _with_statistics(schema, stats)
        family = family.with_schema(_with_label_ranges(schema, stats, parent))
        old_vocabulary = parent.vocabulary if parent else None
        first_vocabulary = old_vocabulary
        rows_ever = stats.rows["train"]
        if parent:
            rows_ever += TrainingRecord.read(parent.folder).rows_ever
        if validated:
            validated_data, validated_summary = validated
            rows_ever = validated_summary.rows_ever
            if isinstance(family, NeuralFamily):
                first_vocabulary = Vocabulary(validated_data.vocabulary_file)

        checks.strangers = stats.checks.stranger_share
        if checks.files:
            checks.files.rows = max(0, checks.files.rows - stats.merged_rows)
        summary = PreparedSummary(
            data=StoredSchema.of(family.schema),
            components=components_of(spec, family),
            split=_split_report(spec, stats),
            rows=stats.row_counts(),
            rows_ever=rows_ever,
            weight_mean=_weight_mean(spec, stats),
            checks=checks,
            notes=[] if validated else self._notes(family, stats, checks),
        )
        if isinstance(family, NeuralFamily):
            summary = write_training_files(
                spec, family, summary, stats, items, out, old_vocabulary, first_vocabulary
            )
            first_fit = validated[0] if validated else None
            write_fixed_weights(family, summary, out, parent, first_fit)
        shutil.rmtree(out.runs)
        return summary

    @property
    def _learnt_until(self) -> float | None:
        """Only for labelled rows. What a parent has learnt of interactions is in its histories."""
        spec = self.spec
        if self.parent and spec.label_conditions and spec.time and spec.split_by == "time":
            split = self.parent.manifest.result.split
            return split.valid_until if split.refit and split.by == "time" else None
        return None

    def _notes(self, family: AnyFamily, stats: DatasetStats, checks: DataChecks) -> list[str]:
        schema = family.schema
        notes = [*check_notes(self.spec, checks), *data_notes(self.spec, schema, stats, self.basis)]
        notes += narrow_table_notes(family)
        sources = [file.source for file in self.files]
        notes += [
            source.note(stats.recorded_rows)
            for source in sources
            if isinstance(source, RecordedEvents)
        ]
        if self.live.superseded:
            fields = counted(self.live.superseded, "live field")
            notes.append(f"Newer values in the side tables take the place of {fields}.")
        parent = self.parent.manifest.result if self.parent else None
        if parent and parent.split.refit and schema.has_label and self._learnt_until is None:
            notes.append(
                f"Version {parent.version} was refitted on its validation rows. Where today's are "
                "the same rows, the validation metrics are too good."
            )
        return notes

    def scan(self, out: PreparedData, schema: Schema, is_refit: bool = False) -> DatasetStats:
        scan = Scan(
            self.spec,
            schema,
            self.split,
            out,
            self.live.forgotten,
            is_refit,
            self._learnt_until,
            reads_histories=self.family.history_length > 0,
        )
        stats = DatasetStats.spilling_into(scan.out.runs, "all")
        stats.bad += self.inferred.bad
        limit = self.spec.data.max_bad_rows
        for partial_stats in self.scanner(scan, self.files):
            stats.absorb(partial_stats)
            if len(stats.bad) > limit:
                raise too_many_bad_rows(stats.bad, limit)
        return stats


def _split_report(spec: JobSpec, stats: DatasetStats) -> SplitReport:
    report = SplitReport(
        by="files" if spec.data.valid else spec.split_by,
        refit=spec.refits and stats.rows["valid"] > 0,
    )
    if spec.time and SplitPart.VALID in stats.times:
        report.valid_from = stats.times[SplitPart.VALID].least
        report.valid_until = stats.times[SplitPart.VALID].most
    return report


def _with_label_ranges(schema: Schema, stats: DatasetStats, parent: ParentVersion | None) -> Schema:
    targets = []
    for number, target in enumerate(schema.targets):
        seen = replace(stats.label_ranges[number])
        if parent:
            seen.add(np.array(parent.schema.targets[number].range or ()))
        if target.task == "regression" and seen.least <= seen.most:
            target = replace(target, range=(seen.least, seen.most))
        targets.append(target)
    return replace(schema, targets=targets)


def _require_labels(spec: JobSpec, stats: DatasetStats) -> None:
    for number, key in enumerate(spec.label_conditions):
        seen = stats.label_ranges[number]
        if seen.least > seen.most:
            raise InputError("is blank in every training row.", key)


def _require_rows(spec: JobSpec, stats: DatasetStats) -> None:
    if stats.rows["train"]:
        return
    if stats.rows["valid"] + stats.rows["test"] and not (spec.data.valid or spec.data.test):
        raise InputError("leaves no rows to train on; set `valid: 0`.", "data.split")
    if not spec.data.train:
        raise InputError("no event that this job can use has been recorded yet.", "data.events")
    if stats.filtered_rows:
        ((reason, _),) = stats.checks.dropped.most_common(1)
        message = f"all {stats.filtered_rows:,} rows were filtered out, most because {reason}."
        raise InputError(message, "data.train")
    raise InputError("has no rows.", "data.train")


def _weight_mean(spec: JobSpec, stats: DatasetStats) -> float:
    if not (spec.weight or spec.event):
        return 1.0
    (weights,) = stats.weights.statistics()
    if not weights.mean:
        if spec.event:
            raise InputError("no training row has a weight above 0.", "event.weights")
        raise InputError("is zero in every training row.", "weight")
    return weights.mean


def _with_statistics(schema: Schema, stats: DatasetStats) -> Schema:
    """With the means and deviations that standardise the numbers and the label."""
    if not schema.has_label:
        measured = _measured(schema.context_features, stats.numbers)
        measured |= _measured(schema.item_features, stats.item_numbers)
        return replace(schema, features=[measured[feature.name] for feature in schema.features])
    targets = []
    for target, label in zip(schema.targets, stats.labels.statistics(), strict=True):
        deviation = label.deviation if target.task == "regression" else 1.0
        targets.append(replace(target, mean=label.mean, deviation=deviation))
    features = list(_measured(schema.features, stats.numbers).values())
    return replace(schema, features=features, targets=targets)


def _measured(features: list[Feature], moments: Moments) -> dict[str, Feature]:
    """`moments` has the number columns of these features, side by side."""
    columns = iter(moments.statistics())
    measured = {}
    for feature in features:
        statistics = [next(columns) for _ in feature.statistics]
        measured[feature.name] = feature.with_statistics(statistics)
    return measured

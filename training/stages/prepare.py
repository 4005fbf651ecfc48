"""The stages from a job's sources to what training reads. `prepare` calls them in order."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from embeddings.keys import keys_of
from recommender.config.job import JobSpec
from recommender.data.dominance import placeholder_users
from recommender.data.values import parse_duration
from recommender.errors import counted
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.files import replacing
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.fixed_weights import FixedInputs, FixedWeights
from recommender.models.registry import components_of
from recommender.store import layout
from recommender.store.checks import DataChecks
from recommender.store.formats import StoredSchema
from recommender.store.record import TrainingRecord
from recommender.store.result import RowCounts, SplitReport
from recommender.store.side_tables import SideTable
from recommender.store.vocabulary import Vocabulary
from recommender.tasks import Tasks
from training.erasure import erase_from_side_tables
from training.ingest.checks import CheckTotals
from training.ingest.infer_schema import infer_schema
from training.ingest.inputs import JobInputs
from training.ingest.lineage import split_basis
from training.ingest.live_fields import LiveFieldMerger
from training.ingest.log import IngestedLog
from training.ingest.partitions import Partitions
from training.ingest.recorded_events import RecordedEvents
from training.ingest.run import PieceReader, ingest
from training.parent import ParentVersion
from training.prepared import PreparedData, PreparedSummary
from training.stages.catalogue import ItemCounts, write_catalogue, write_users
from training.stages.count import Counts, count
from training.stages.examples import write_shards
from training.stages.findings import no_rows_error, require_present_times, require_sound_data
from training.stages.histories import write_histories
from training.stages.moments import Moments
from training.stages.notes import job_notes
from training.stages.reconcile import REPEATED_EVENT, Reconciler
from training.stages.split import Split, SplitLog, choose_split
from training.stages.vocabulary import write_vocabulary
from training.table_options import table_options


@dataclass(frozen=True)
class _Ingested:
    """The log before it is split, and what reading it has found."""

    family: AnyFamily
    log: IngestedLog
    past: Partitions | None
    totals: CheckTotals
    repeated_events: int
    sides: list[SideTable]
    live: LiveFieldMerger
    split_note: str | None


def prepare(
    tasks: Tasks,
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path] = (),
) -> None:
    """`earlier_versions` are the model's, first the one whose split should be kept."""
    shutil.rmtree(out.path, ignore_errors=True)
    out.kept.mkdir(parents=True)
    out.work.mkdir()
    data = _read_log(tasks, spec, inputs, out, parent, earlier_versions)
    split = choose_split(tasks, spec, data.log, parent, out.work)
    log = SplitLog(
        spec, data.family.schema, data.log, data.past, split, data.totals.oldest, out.work
    )

    counts, items = _count(tasks, log, data, parent, out, held_out=out.kept)
    checks = _checked(spec, data, counts, items, parent)
    family = data.family.with_schema(_with_statistics(data.family.schema, counts, items, parent))
    summary = _summary(spec, family, data, counts, parent)
    summary.checks = checks
    summary.notes = job_notes(
        spec, family, summary, data.totals.bad, counts.merged_rows, items.unlisted
    )
    summary.notes += _source_notes(spec, inputs, data, split, parent)
    summary = _write_examples(tasks, log, family, summary, counts, parent, None, out)

    if summary.split.refit:  # the same stages, with the validation rows among the training rows
        out.refit.work.mkdir(parents=True)
        shutil.copytree(out.kept, out.refit.kept, ignore=_all_but_side_tables)
        log = replace(log, split=replace(split, trains_on_validation=True), work=out.refit.work)
        counts, _ = _count(tasks, log, data, parent, out.refit, held_out=None)
        # Weights that go on training keep the statistics and the batch size that they began with.
        family = family.with_schema(_with_label_ranges(family.schema, counts, parent))
        second = _summary(spec, family, data, counts, parent)
        second.rows_ever = summary.rows_ever
        out.refit.complete(
            _write_examples(tasks, log, family, second, counts, parent, out, out.refit)
        )
        shutil.rmtree(out.refit.work)

    # Only now, because ingestion finds an erased user's order lines through their orders.
    erase_from_side_tables(out.kept, family.schema, data.live.forgotten)
    shutil.rmtree(out.work, ignore_errors=True)
    out.complete(summary)


def _all_but_side_tables(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not fnmatch(name, layout.SIDES)]


def _read_log(
    tasks: Tasks,
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path],
) -> _Ingested:
    """Decide how the sources are read, ingest them, and reconcile their events."""
    records = [*inputs.live.records, *inputs.live.erased] if inputs.live else []
    live = LiveFieldMerger(inputs.family.schema, records)
    inferred = infer_schema(tasks, spec, inputs, parent, live)
    for number, side in enumerate(inferred.sides):
        side.save(out.kept / layout.side(number))
    basis = split_basis(
        spec, inferred.schema, [*([parent.folder] if parent else []), *earlier_versions]
    )
    schema = replace(inferred.schema, row_hashing=basis.hashing)
    has_past = parent is not None and schema.has_catalogue
    keeps_filtered = bool(spec.event_id or (spec.time and (has_past or spec.data.events)))

    # A log that turns out to have a placeholder for a user is read again.
    found = parent.schema.placeholders if parent else []
    while True:
        if schema.placeholders:
            schema = replace(schema, placeholders=sorted({*schema.placeholders, *found}))
        reader = PieceReader(
            spec, schema, out.kept, out.work, live.forgotten, inferred.bad, keeps_filtered
        )
        log, totals = ingest(tasks, inputs, reader)
        users = totals.ids[str(spec.user)]
        # With the parent's rows, or one large order would be a crowd in a day's rows.
        rows = users.rows + (len(parent.histories.items) if parent and has_past else 0)
        found = [id.casefold() for id in placeholder_users(users.counts, rows)]
        if not (found and schema.placeholders):
            break
        shutil.rmtree(log.partitions.folder.parent)
    require_present_times(totals)
    if not totals.kept:
        raise no_rows_error(spec, totals, held_out=0)

    past = Partitions(out.work / "past", log.partitions.count)
    repeated_events = 0
    if has_past or spec.data.events or spec.event_id or spec.data.window:
        ingested, log = log, replace(log, partitions=replace(past, folder=out.work / "reconciled"))
        start = totals.newest - parse_duration(spec.data.window) if spec.data.window else -np.inf
        placeholders = keys_of(sorted(totals.placeholders))
        dropped = Reconciler(
            spec, schema, ingested, log, past, parent, placeholders, start, out.work
        ).run(tasks)
        repeated_events = dropped.pop(REPEATED_EVENT, 0)
        totals.dropped += dropped
        shutil.rmtree(ingested.partitions.folder)
    family = inputs.family.with_schema(schema)
    return _Ingested(
        family,
        log,
        past if has_past else None,
        totals,
        repeated_events,
        inferred.sides,
        live,
        basis.note,
    )


def _count(
    tasks: Tasks,
    log: SplitLog,
    data: _Ingested,
    parent: ParentVersion | None,
    out: PreparedData,
    held_out: Path | None,
) -> tuple[Counts, ItemCounts]:
    """Count each partition, and reduce the counts to the catalogue, histories and users."""
    tables = list(data.family.table_dims)
    counts = count(tasks, log, tables, held_out)
    if not log.schema.has_catalogue:
        return counts, ItemCounts(0 if parent else data.totals.kept, 0)
    items = tasks.run("catalogue", partial(write_catalogue, log, tables, parent, data.live, out))
    tasks.run("histories", partial(write_histories, log, parent, out))
    if held_out:
        tasks.run("users", partial(write_users, log, parent, out))
    return counts, items


def _write_examples(
    tasks: Tasks,
    log: SplitLog,
    family: AnyFamily,
    summary: PreparedSummary,
    counts: Counts,
    parent: ParentVersion | None,
    earlier: PreparedData | None,
    out: PreparedData,
) -> PreparedSummary:
    """Write what a network trains on. It goes on from the `earlier` split's, or the parent's."""
    if not isinstance(family, NeuralFamily):
        return summary
    inherited = parent.vocabulary if parent else None
    start = Vocabulary(earlier.vocabulary_file) if earlier else inherited
    write_vocabulary(tasks, log, table_options(log.spec, family), inherited, start, out)
    summary = write_shards(tasks, log, family, summary, counts.entries, out)
    if family.has_fixed_weights:
        tasks.run("fit linear", partial(_fit_linear_part, family, summary, parent, earlier, out))
    return summary


def _fit_linear_part(
    family: NeuralFamily,
    summary: PreparedSummary,
    parent: ParentVersion | None,
    earlier: PreparedData | None,
    out: PreparedData,
) -> None:
    inputs = FixedInputs(
        training_shards=out.shard_files("train", summary),
        validation_shards=out.shard_files("valid", summary),
        vocabulary=Vocabulary(out.vocabulary_file),
        weight_mean=summary.weight_mean,
        parent=FixedWeights(parent.component_folder / layout.FIXED_WEIGHTS) if parent else None,
        parent_vocabulary=parent.vocabulary if parent else None,
        validated=FixedWeights(earlier.fixed_weights_file) if earlier else None,
    )
    with replacing(out.fixed_weights_file) as unfinished:
        family.solve_fixed_weights(inputs, unfinished)


def _checked(
    spec: JobSpec, data: _Ingested, counts: Counts, items: ItemCounts, parent: ParentVersion | None
) -> DataChecks:
    """Return the report's checks, unless they stop the job."""
    schema = data.family.schema
    checks = data.totals.report(spec, data.sides)
    if counts.leak_sample:
        checks.leaks = counts.leak_sample.leaks(schema.features, schema.targets)
    if counts.validation_users:
        checks.strangers = counts.strangers / counts.validation_users
    if checks.files:
        checks.files.rows = max(0, checks.files.rows - counts.merged_rows)
    data.totals.require_matches(spec, data.sides)
    require_sound_data(spec, data.totals, counts, items.new, checks, parent)
    return checks


def _summary(
    spec: JobSpec, family: AnyFamily, data: _Ingested, counts: Counts, parent: ParentVersion | None
) -> PreparedSummary:
    train, _, valid, test = counts.rows.tolist()
    split = SplitReport(
        by="files" if spec.data.valid else spec.split_by, refit=spec.refits and valid > 0
    )
    times = counts.validation_times
    if spec.time and times.count[0]:
        split.valid_from, split.valid_until = times.least.item(), times.most.item()
    totals = data.totals
    return PreparedSummary(
        data=StoredSchema.of(family.schema),
        components=components_of(spec, family),
        split=split,
        rows=RowCounts(
            train=train,
            valid=valid,
            test=test,
            filtered=totals.dropped.total(),
            bad=len(totals.bad),
        ),
        rows_ever=train + (TrainingRecord.read(parent.folder).rows_ever if parent else 0),
        weight_mean=counts.weights.statistics()[0].mean if spec.weight or spec.event else 1.0,
        notes=[],
        partitions=data.log.partitions.count,
    )


def _source_notes(
    spec: JobSpec, inputs: JobInputs, data: _Ingested, split: Split, parent: ParentVersion | None
) -> Iterator[str]:
    if data.split_note:
        yield data.split_note
    for source in inputs.logs["train"]:
        if isinstance(source, RecordedEvents):
            yield source.note(data.totals.recorded - data.repeated_events, data.repeated_events)
    if data.live.superseded:
        fields = counted(data.live.superseded, "live field")
        yield f"Newer values in the side tables take the place of {fields}."
    if (
        parent
        and parent.manifest.result.split.refit
        and spec.label_conditions
        and split.learnt_until == -np.inf
    ):
        yield (
            f"Version {parent.manifest.result.version} was refitted on its validation rows. Where "
            "today's are the same rows, the validation metrics are too good."
        )


def _with_statistics(
    schema: Schema, counts: Counts, items: ItemCounts, parent: ParentVersion | None
) -> Schema:
    """Add the means and deviations that standardise numbers and labels. A warm start has them."""
    schema = _with_label_ranges(schema, counts, parent)
    if parent:
        return schema
    if items.numbers:
        measured = _measured(schema.context_features, counts.numbers)
        measured |= _measured(schema.item_features, items.numbers)
    else:
        measured = _measured(schema.features, counts.numbers)
    targets = []
    for target, label in zip(schema.targets, counts.labels.statistics(), strict=True):
        deviation = label.deviation if target.task == "regression" else 1.0
        targets.append(replace(target, mean=label.mean, deviation=deviation))
    return replace(
        schema, features=[measured[each.name] for each in schema.features], targets=targets
    )


def _measured(features: list[Feature], moments: Moments) -> dict[str, Feature]:
    """`moments` has the number columns of these features, side by side."""
    columns = iter(moments.statistics())
    return {
        each.name: each.with_statistics([next(columns) for _ in each.statistics])
        for each in features
    }


def _with_label_ranges(schema: Schema, counts: Counts, parent: ParentVersion | None) -> Schema:
    targets = []
    for number, target in enumerate(schema.targets):
        inherited = parent.schema.targets[number].range if parent else None
        least = min([counts.labels.least[number].item(), *(inherited or ())])
        most = max([counts.labels.most[number].item(), *(inherited or ())])
        has_range = target.task == "regression" and least <= most
        targets.append(replace(target, range=(least, most)) if has_range else target)
    return replace(schema, targets=targets)

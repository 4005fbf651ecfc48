"""The stages that turn a job's sources into training data. `prepare` calls them in order."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from recommender.config.job import JobSpec
from recommender.errors import InputError, counted, quoted
from recommender.features.encoder import Feature
from recommender.features.schema import Schema
from recommender.files import replacing
from recommender.log.histories import SplitPart
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.fixed_weights import FixedInputs, FixedWeights
from recommender.models.registry import components_of, sized_for
from recommender.store import layout
from recommender.store.checks import DataChecks
from recommender.store.formats import StoredSchema
from recommender.store.result import RowCounts, SplitReport
from recommender.store.vocabulary import Vocabulary
from recommender.tasks import Tasks
from training.erasure import erase_from_side_tables
from training.ingest.inputs import JobInputs
from training.ingest.recorded_events import RecordedEvents
from training.parent import ParentVersion
from training.prepared import PreparedData, PreparedSummary
from training.stages.catalogue import ItemCounts, write_catalogue, write_users
from training.stages.count import Counts, count
from training.stages.examples import write_shards
from training.stages.findings import require_sound_data
from training.stages.histories import write_histories
from training.stages.ingest import Ingested, ingest
from training.stages.moments import Moments
from training.stages.notes import job_notes
from training.stages.reconcile import reconcile
from training.stages.split import Split, SplitLog, choose_split
from training.stages.vocabulary import with_table_sizes, write_vocabulary
from training.stages.window_counts import measure_counts, require_counted_events, write_points
from training.table_options import table_options


def prepare(
    tasks: Tasks,
    spec: JobSpec,
    inputs: JobInputs,
    out: PreparedData,
    parent: ParentVersion | None,
    earlier_versions: Sequence[Path] = (),
    summary_only: bool = False,
) -> None:
    """Read the job's sources, and write the prepared data to `out`.

    `earlier_versions` are the model's existing versions. The first is the one whose split should be
    kept. With `summary_only`, stop as soon as all sizes and data checks are known, which is all
    that `shardrec plan` needs.
    """
    shutil.rmtree(out.path, ignore_errors=True)
    out.kept.mkdir(parents=True)
    out.work.mkdir()

    data = ingest(
        tasks, spec, inputs, out, parent, earlier_versions, keeps_originals=not summary_only
    )
    data = reconcile(tasks, data, out.work)
    split = choose_split(tasks, spec, data.log, parent, out.work)

    schema, tables = data.family.schema, list(data.family.table_dims)
    log = SplitLog(spec, schema, data.log, data.past, split, data.totals.oldest, out.work)
    counts = count(tasks, log, tables, held_out=out.kept)
    items = _write_catalogue_and_histories(tasks, log, data, out)
    if schema.has_catalogue:
        tasks.run("users", partial(write_users, log, parent, out))

    if schema.counts:
        counts = measure_counts(tasks, log, out, counts)
    checks = _checked(data, counts, items)
    if schema.counts and not parent:
        require_counted_events(schema, out)
    family = data.family.with_schema(_with_statistics(schema, counts, items, parent))
    if schema.has_catalogue:
        family = sized_for(
            spec, family, sum(counts.entries), len(out.histories().users) + len(out.catalogue())
        )
    if family.plugin:
        family.check_plugin()
    summary = _summary(data, family, split, counts)
    summary.checks = checks
    summary.notes = [
        *job_notes(spec, family, summary, data.totals.bad, counts.merged_rows, items.unlisted),
        *_source_notes(inputs, data, split),
        *_example_notes(spec, counts),
    ]
    if isinstance(family, NeuralFamily):
        summary = _write_vocabulary(tasks, log, family, summary, parent, None, out)
        # Without labels, even a summary needs this step, because a history gives several examples.
        if not (summary_only and schema.has_label):
            summary = _write_examples(tasks, log, family, summary, counts, parent, None, out)

    # A refit has the same stages, with the validation rows among the training rows.
    if summary.split.refit and not summary_only:
        out.refit.work.mkdir(parents=True)
        out.refit.kept.mkdir()
        for side in out.kept.glob(layout.SIDES):
            shutil.copy(side, out.refit.kept)
        log = replace(log, split=replace(split, trains_on_validation=True), work=out.refit.work)
        counts = count(tasks, log, tables, held_out=None)
        _write_catalogue_and_histories(tasks, log, data, out.refit)
        # The refit continues from trained weights, so it keeps their normalisation statistics and
        # batch size.
        family = family.with_schema(_with_label_ranges(family.schema, counts, parent))
        second = _summary(data, family, split, counts)
        second.rows_ever = summary.rows_ever
        if isinstance(family, NeuralFamily):
            second = _write_vocabulary(tasks, log, family, second, parent, out, out.refit)
            second = _write_examples(tasks, log, family, second, counts, parent, out, out.refit)
        out.refit.complete(second)
        shutil.rmtree(out.refit.work)

    # This comes last, because ingestion needs an erased user's orders to find their order lines.
    erase_from_side_tables(out.kept, family.schema, data.live.forgotten)
    shutil.rmtree(out.work, ignore_errors=True)
    out.complete(summary)


def _write_catalogue_and_histories(
    tasks: Tasks, log: SplitLog, data: Ingested, out: PreparedData
) -> ItemCounts:
    """Merge the per-partition output of `count` into the catalogue and the histories.

    A model without a catalogue has neither.
    """
    parent, tables = data.parent, list(data.family.table_dims)
    if not log.schema.has_catalogue:
        return ItemCounts(0 if parent else data.totals.kept, 0)
    items = tasks.run("catalogue", partial(write_catalogue, log, tables, parent, data.live, out))
    if log.schema.counts:
        tasks.map("points", partial(write_points, log, out), log.log.numbers)
    tasks.run("histories", partial(write_histories, log, parent, out))
    return items


def _write_vocabulary(
    tasks: Tasks,
    log: SplitLog,
    family: NeuralFamily,
    summary: PreparedSummary,
    parent: ParentVersion | None,
    earlier: PreparedData | None,
    out: PreparedData,
) -> PreparedSummary:
    """Write the vocabulary, and return the summary with the table sizes.

    Rows are mapped to the weights that training starts from: those of the `earlier` split in a
    refit, or else the parent's.
    """
    inherited = parent.vocabulary if parent else None
    start = Vocabulary(earlier.vocabulary_file) if earlier else inherited
    write_vocabulary(tasks, log, table_options(log.spec, family), inherited, start, out)
    return with_table_sizes(log.spec, family, summary, Vocabulary(out.vocabulary_file))


def _write_examples(
    tasks: Tasks,
    log: SplitLog,
    family: NeuralFamily,
    summary: PreparedSummary,
    counts: Counts,
    parent: ParentVersion | None,
    earlier: PreparedData | None,
    out: PreparedData,
) -> PreparedSummary:
    summary = write_shards(tasks, log, family, summary, counts, out)
    if family.has_fixed_weights:
        tasks.run("linear part", partial(_fit_linear_part, family, summary, parent, earlier, out))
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


def _checked(data: Ingested, counts: Counts, items: ItemCounts) -> DataChecks:
    """Return the data checks for the report. Raise InputError if one of them is fatal."""
    spec, schema = data.spec, data.family.schema
    if spec.list_column and counts.rows[SplitPart.TRAIN] == 0:
        message = "leaves no rows to train on: its column is blank, or has too few values."
        raise InputError(message, "list")
    checks = data.totals.report(spec, data.sides)
    if counts.leak_sample:
        checks.leaks = counts.leak_sample.leaks(schema.features, schema.targets)
    if counts.validation_users:
        checks.strangers = counts.strangers / counts.validation_users
    if checks.files:
        checks.files.rows = max(0, checks.files.rows - counts.merged_rows)
    data.totals.require_matches(spec, data.sides)
    require_sound_data(spec, data.totals, counts, items.new, checks, data.parent)
    return checks


def _summary(data: Ingested, family: AnyFamily, cut: Split, counts: Counts) -> PreparedSummary:
    spec, parent = data.spec, data.parent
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
        rows_ever=train + (parent.record.rows_ever if parent else 0),
        weight_mean=counts.weights.statistics()[0].mean if spec.weight or spec.event else 1.0,
        notes=[],
        partitions=data.log.partitions.count,
        learnt_until=cut.learnt_until if np.isfinite(cut.learnt_until) else None,
    )


def _example_notes(spec: JobSpec, counts: Counts) -> Iterator[str]:
    if counts.unlisted_rows:
        yield (
            f"{counted(counts.unlisted_rows, 'row')} had no {quoted(spec.list_column)}. Counts and "
            "histories read such rows, but the model is neither trained nor judged on them."
        )
    if counts.credited_rows:
        yield (
            f"{counted(counts.credited_rows, 'positive row')} followed an impression of the same "
            "item, and became that impression's label."
        )


def _source_notes(inputs: JobInputs, data: Ingested, split: Split) -> Iterator[str]:
    spec, parent = data.spec, data.parent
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
        and parent.result.split.refit
        and spec.label_conditions
        and split.learnt_until == -np.inf
    ):
        yield (
            f"Version {parent.number} was refitted on its validation rows. If this job "
            "validates on the same rows, its validation metrics are too good."
        )


def _with_statistics(
    schema: Schema, counts: Counts, items: ItemCounts, parent: ParentVersion | None
) -> Schema:
    """Return the schema with the means and standard deviations of numeric features and labels.

    A warm start keeps its parent's, and only updates the label ranges.
    """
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
    """Return the features by name, with their statistics. `moments` has their columns in order."""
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

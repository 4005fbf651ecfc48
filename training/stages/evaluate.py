"""Evaluates a finished version on its held-out rows, and builds its manifest."""

from dataclasses import asdict

from recommender.features.schema import Target
from recommender.inference.served import ServedModel
from recommender.log.histories import SplitPart
from recommender.models.registry import plugins_of
from recommender.store.formats import StoredSchema
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import CalibrationReport, Compression, LabelReport, Result
from training.evaluate.baselines import simple_rules
from training.evaluate.evaluators import ScorerEvaluator
from training.evaluate.labelled_report import measure_labelled, uncalibrated_notes
from training.evaluate.replay import JUDGED_STEPS, Replay
from training.evaluate.replay_report import report_replay
from training.evaluate.report import Measurements, measure_retrieval
from training.evaluate.retrieval import RetrieverEvaluator
from training.export.report import CompressionReport
from training.stages.version import UnfinishedVersion, ValidatedVersion

_REFIT_NOTE = (
    "The served model has also learnt from the validation rows. Their metrics are from before that."
)


def evaluate(
    version: UnfinishedVersion,
    record: TrainingRecord,
    compression: CompressionReport | None,
    parts: tuple[str, ...],
    validated: ValidatedVersion | None = None,
) -> Manifest:
    """Evaluate the version on the held-out `parts`, and return its manifest.

    A refitted model has trained on the validation rows, so it takes its validation metrics from
    `validated`.
    """
    record.write(version.folder)
    served = version.served()
    measurements = Measurements()
    last_learnt = SplitPart.VALID if validated else SplitPart.PAST
    if validated:
        measurements.take_validation_from(validated.result)
    for part in parts:
        evaluator = version.evaluator(part)
        if evaluator and version.full:
            measurements.add("fp32", part, evaluator(version.served(at_fp32=True)))
        if isinstance(evaluator, ScorerEvaluator):
            parts_alone = version.full.parts_alone() if version.full else {}
            measure_labelled(measurements, part, evaluator, served, parts_alone)
        elif evaluator:
            validation = version.evaluator("valid")
            assert not isinstance(validation, ScorerEvaluator)
            rules = simple_rules(version.data, last_learnt, validation)
            measure_retrieval(measurements, part, evaluator, served, rules)
            _measure_replay(measurements, version, part, served.up_to(last_learnt))
    report = compression or _uncompressed(version)
    notes = [*record.notes, *report.notes, *measurements.notes]
    if served.schema.has_label:
        labelled = version.evaluator("valid")
        assert not isinstance(labelled, RetrieverEvaluator)
        notes += uncalibrated_notes(served.schema.targets, labelled, bool(version.spec.weight))
    if validated:
        notes = [*(validated.result.notes if validated.folder else []), *notes, _REFIT_NOTE]
    result = _result(version, record, measurements, report, notes)
    if served.schema.task == "retrieval" and served.schema.events.has_clock:
        result.half_lives = served.half_lives
    return Manifest(
        job=version.spec.stored(),
        data=StoredSchema.of(served.schema),
        components=version.components,
        result=result,
    )


def _measure_replay(
    measurements: Measurements, version: UnfinishedVersion, part: str, model: ServedModel
) -> None:
    replay = Replay.of_held_out(version.folder, version.data, part, [model], JUDGED_STEPS)
    report = replay and report_replay(replay, model, version.tasks)
    if report:
        measurements.add_replay(part, report)


def _uncompressed(version: UnfinishedVersion) -> CompressionReport:
    folder = version.folder / version.components[0].folder
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    compression = Compression(method="none", max_drop=None, fp32_bytes=size, bytes=size, trials=[])
    return CompressionReport(compression, tables=[], search=None, notes=[])


def _result(
    version: UnfinishedVersion,
    record: TrainingRecord,
    measurements: Measurements,
    report: CompressionReport,
    notes: list[str],
) -> Result:
    schema = version.data.schema
    always = ["fp32", "served"] if version.full else ["served"]
    return Result(
        name=version.spec.name,
        task=schema.task,
        features={feature.name: feature.type_name for feature in schema.features},
        user=schema.user,
        item=schema.item,
        rows=record.rows,
        checks=record.checks,
        metrics={name: {} for name in always} | dict(measurements.metrics),
        standard_errors=dict(measurements.standard_errors),
        against_baseline=measurements.against_baseline,
        segments=dict(measurements.segments),
        replay=measurements.replay,
        lists=measurements.lists,
        calibration=_calibration(schema.targets[0]) if schema.targets else None,
        reliability=measurements.reliability,
        importance=measurements.importance,
        labels={
            target.name: _label_report(target, measurements.by_label[target.name])
            for target in schema.targets
            if target.name
        },
        sources=record.sources,
        split=record.split,
        training=record.training,
        tables=report.tables,
        compression=report.compression,
        search=report.search,
        plugins=plugins_of(version.components, schema),
        notes=list(dict.fromkeys(notes)),
    )


def _calibration(target: Target) -> CalibrationReport:
    return CalibrationReport(**asdict(target.calibration))


def _label_report(target: Target, measurements: Measurements) -> LabelReport:
    return LabelReport(
        task=target.task,
        metrics=dict(measurements.metrics),
        standard_errors=dict(measurements.standard_errors),
        against_baseline=measurements.against_baseline,
        calibration=_calibration(target),
        reliability=measurements.reliability,
        importance=measurements.importance,
    )

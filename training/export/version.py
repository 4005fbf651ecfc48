"""Finishes a version: compresses its tables, fits its other components, and evaluates it.

Only a family with tables imports torch here, which takes seconds.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from recommender.config.job import JobSpec
from recommender.features.schema import Target
from recommender.inference.served import ServedModel
from recommender.models.closed_form import ClosedFormFamily, FitInputs, TrainingInteractions
from recommender.models.neural.family import NeuralFamily
from recommender.models.protocols import ServedComponent
from recommender.models.registry import stored_family
from recommender.store.formats import StoredComponent, StoredSchema
from recommender.store.histories import HELD_OUT, SplitPart
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import CalibrationReport, Compression, LabelReport, Result
from recommender.store.version_data import VersionData
from training.evaluate.calibration import can_calibrate, recentred
from training.evaluate.evaluators import (
    Evaluator,
    ScorerEvaluator,
    WithAndWithoutEvents,
    evaluator_for,
)
from training.evaluate.labelled_report import measure_labelled, uncalibrated_notes
from training.evaluate.report import Measurements, measure_retrieval
from training.evaluate.retrieval import RetrieverEvaluator
from training.export.report import CompressionReport
from training.job_folder import JobFolder

if TYPE_CHECKING:
    from training.export.full_model import FullModel

_REFIT_NOTE = (
    "The served model has also learnt from the validation rows. Their metrics are from before that."
)


@dataclass(frozen=True)
class ValidatedVersion:
    """A model as it was before its refit. The refitted one keeps its choices and its figures."""

    result: Result
    folder: Path | None
    """None once its job has ended. Compression is then chosen anew."""


class VersionExporter:
    """Works in a version's folder, which holds its data and any trained weights."""

    def __init__(
        self,
        spec: JobSpec,
        schema: StoredSchema,
        components: list[StoredComponent],
        version: Path,
        job: JobFolder,
        validated: ValidatedVersion | None = None,
        choices_from: Path | None = None,
    ) -> None:
        """`choices_from` is a stored version whose closed-form components' choices are kept."""
        self._choices_from = choices_from
        self._spec = spec
        self._stored_schema = schema
        self._components = components
        self._version = version
        self._job = job
        self._validated = validated
        self._data = VersionData.open(version, schema.load())
        self._families = [stored_family(each, self._data.schema) for each in components]
        self._scratch = job.new_scratch()
        self._evaluators: dict[str, Evaluator] = {}

    def export(self, record: TrainingRecord, parts: tuple[str, ...]) -> Manifest:
        """Writes what the folder lacks, and measures these parts."""
        network = self._families[0]
        full = None
        if isinstance(network, NeuralFamily):
            from training.export.full_model import FullModel

            folder = self._version / self._components[0].folder
            full = FullModel(network, self._data, folder, self._scratch, self._job.prepared)
        self._open_evaluators(full.served() if full else ServedModel(self._data, {}))
        if full and self._validated and self._validated.folder:
            self._recentre(full)
        report = self._compress(full, record) if full else None
        record = self._fit_the_rest(record)
        record.write(self._version)

        served = self._served()
        measurements = Measurements()
        if self._validated:
            measurements.take_validation_from(self._validated.result)
        for part in parts:
            if part in self._evaluators:
                self._measure(measurements, part, served, full)
        result = self._result(record, measurements, report or self._uncompressed())
        return Manifest(
            job=self._spec.stored(),
            data=self._stored_schema,
            components=self._components,
            result=result,
        )

    def _open_evaluators(self, model: ServedModel) -> None:
        for part in HELD_OUT:
            evaluator = evaluator_for(self._version, self._data, part, model, self._scratch)
            if evaluator:
                self._evaluators[part] = evaluator

    @property
    def _labelled_validation(self) -> ScorerEvaluator | None:
        evaluator = self._evaluators.get("valid")
        return evaluator if isinstance(evaluator, ScorerEvaluator) else None

    def _recentre(self, full: FullModel) -> None:
        """After a refit, of each label that was calibrated."""
        validation = self._labelled_validation
        if validation is None or self._spec.weight:
            return
        schema = self._data.schema
        model = full.served()
        live_scores = stale_scores = validation.scores(model)
        if any(target.calibration.live for target in schema.targets):
            stale_scores = validation.without_events().scores(model)
        calibrations = []
        for number, target in enumerate(schema.targets):
            calibration = target.calibration
            labels = validation.labels[:, number]
            if target.task == "binary" and can_calibrate(labels):
                live = calibration.live and recentred(
                    calibration.live, live_scores[:, number], labels
                )
                calibration = replace(
                    recentred(calibration, stale_scores[:, number], labels), live=live
                )
            calibrations.append(calibration)
        self._data = full.data = replace(self._data, schema=schema.calibrated(calibrations))
        self._stored_schema = StoredSchema.of(self._data.schema)

    def _measure(
        self, measurements: Measurements, part: str, served: ServedModel, full: FullModel | None
    ) -> None:
        evaluator = self._evaluators[part]
        if full:
            measurements.add("fp32", part, evaluator(self._served(full.served().components)))
        if isinstance(evaluator, ScorerEvaluator):
            parts_alone = full.parts_alone() if full else {}
            measure_labelled(measurements, part, evaluator, served, parts_alone)
        else:
            last_learnt = SplitPart.VALID if self._validated else SplitPart.PAST
            measure_retrieval(measurements, part, self._evaluators, served, last_learnt)

    def _compress(self, full: FullModel, record: TrainingRecord) -> CompressionReport:
        """The budget is spent on the network alone, whatever else reads it."""
        from training.export.compressor import TableCompressor

        compressor = TableCompressor(full, self._spec, self._scratch)
        if self._validated and self._validated.folder:
            return compressor.compress_like(self._validated.result, record)
        validation = self._evaluators.get("valid")
        if isinstance(validation, ScorerEvaluator) and full.family.history_length:
            validation = WithAndWithoutEvents(validation)
        return compressor.compress(validation, record)

    def _fit_the_rest(self, record: TrainingRecord) -> TrainingRecord:
        """The closed-form components, in order. A stored version has them already."""
        training = record.training
        sources = list(record.sources)
        for number, family in enumerate(self._families):
            folder = self._version / self._components[number].folder
            if not isinstance(family, ClosedFormFamily) or folder.exists():
                continue
            self._job.enter_stage(f"fitting {family.name}")
            folder.mkdir(parents=True)
            started = time.perf_counter()
            family.fit(self._fit_inputs(number), folder)
            seconds = training.seconds + time.perf_counter() - started
            speed = training.rows_per_second if training.epochs else record.rows.train / seconds
            training = training.model_copy(update={"seconds": seconds, "rows_per_second": speed})
            sources += family.source_reports(folder)
            self._job.enter_stage("exporting")
        return record.model_copy(update={"training": training, "sources": sources})

    def _fit_inputs(self, number: int) -> FitInputs:
        assert self._data.catalogue is not None
        interactions = TrainingInteractions(
            self._job.prepared.histories(),
            len(self._data.catalogue),
            self._data.schema.events.has_clock,
        )
        earlier = self._served(count=number).components
        if self._validated and self._validated.folder:
            validated = self._validated.folder / self._components[number].folder
            return FitInputs(interactions, self._data, earlier, None, validated, is_refit=True)
        if self._choices_from:
            inherited = self._choices_from / self._components[number].folder
            return FitInputs(interactions, self._data, earlier, None, inherited)
        validation = self._evaluators.get("valid")
        assert validation is None or isinstance(validation, RetrieverEvaluator)
        return FitInputs(interactions, self._data, earlier, validation, None)

    def _served(
        self, in_memory: Mapping[str, ServedComponent] | None = None, count: int | None = None
    ) -> ServedModel:
        """The first `count` components from their files, but for those that are `in_memory`."""
        return ServedModel.load(
            self._version, self._data, self._components[:count], "cpu", in_memory
        )

    def _uncompressed(self) -> CompressionReport:
        folder = self._version / self._components[0].folder
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        compression = Compression(
            method="none", max_drop=None, fp32_bytes=size, bytes=size, trials=[]
        )
        return CompressionReport(compression, tables=[], search=None, notes=[])

    def _result(
        self, record: TrainingRecord, measurements: Measurements, report: CompressionReport
    ) -> Result:
        schema = self._data.schema
        notes = [*record.notes, *report.notes, *measurements.notes]
        notes += uncalibrated_notes(
            schema.targets, self._labelled_validation, bool(self._spec.weight)
        )
        if self._validated:
            earlier_notes = self._validated.result.notes if self._validated.folder else []
            notes = [*earlier_notes, *notes, _REFIT_NOTE]
        always = ["fp32", "served"] if isinstance(self._families[0], NeuralFamily) else ["served"]
        return Result(
            name=self._spec.name,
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

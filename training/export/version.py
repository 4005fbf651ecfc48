"""Finishes a version: compresses its tables, evaluates it as it will be served, and reports."""

from pathlib import Path

from recommender.config.job import JobSpec
from recommender.inference.served import ServedModel
from recommender.models.family import AnyFamily
from recommender.models.neural.family import NeuralFamily
from recommender.store.formats import StoredComponent
from recommender.store.histories import HELD_OUT
from recommender.store.record import TrainingRecord
from recommender.store.result import Compression, Metrics, Result
from recommender.store.version_data import VersionData
from training.evaluate.evaluators import Evaluator, evaluator_for
from training.evaluate.metrics import Evaluation
from training.export.compressor import CompressionReport, TableCompressor
from training.export.full_model import FullModel
from training.job_folder import JobFolder

Evaluations = dict[str, Evaluation]  # by part


def export_version(
    spec: JobSpec, family: AnyFamily, component: StoredComponent, version: Path, job: JobFolder
) -> Result:
    """`version` holds all but the compressed files, which this writes."""
    schema = family.schema
    scratch = job.new_scratch()
    folder = version / component.folder
    data = VersionData.open(version, schema)
    record = TrainingRecord.read(version)

    def from_files() -> ServedModel:
        return ServedModel(data, {component.name: family.load(folder, data, "cpu")})

    evaluations: dict[str, Evaluations] = {}
    if isinstance(family, NeuralFamily):
        full = FullModel(family, data, folder, scratch, job.prepared)
        evaluators = _evaluators(version, full.served(), scratch)
        evaluations["fp32"] = _evaluate(evaluators, full.served())
        compressor = TableCompressor(full, spec.export, scratch)
        report = compressor.compress(
            evaluators.get("valid"), evaluations["fp32"].get("valid"), record
        )
        served = from_files()
    else:
        report = _uncompressed(folder)
        served = from_files()
        evaluators = _evaluators(version, served, scratch)

    evaluations["served"] = _evaluate(evaluators, served)
    for part, evaluator in evaluators.items():
        for name, baseline in evaluator.baselines().items():
            evaluations.setdefault(name, {})[part] = baseline

    return Result(
        name=spec.name,
        task=schema.task,
        features={feature.name: feature.type_name for feature in schema.features},
        user=schema.user,
        item=schema.item,
        rows=record.rows,
        metrics={name: _metrics(by_part) for name, by_part in evaluations.items()},
        training=record.training,
        tables=report.tables,
        compression=report.compression,
        search=report.search,
        notes=[*record.notes, *report.notes, *_notes(evaluators, evaluations["served"])],
    )


def _evaluators(version: Path, model: ServedModel, scratch: Path) -> dict[str, Evaluator]:
    by_part = {part: evaluator_for(version, model.data, part, model, scratch) for part in HELD_OUT}
    return {part: evaluator for part, evaluator in by_part.items() if evaluator}


def _evaluate(evaluators: dict[str, Evaluator], model: ServedModel) -> Evaluations:
    return {part: evaluator(model) for part, evaluator in evaluators.items()}


def _metrics(evaluations: Evaluations) -> dict[str, Metrics]:
    return {part: evaluation.metrics for part, evaluation in evaluations.items()}


def _uncompressed(folder: Path) -> CompressionReport:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    compression = Compression(method="none", max_drop=None, fp32_bytes=size, bytes=size, trials=[])
    return CompressionReport(compression, tables=[], search=None, notes=[])


def _notes(evaluators: dict[str, Evaluator], served: Evaluations) -> list[str]:
    notes = [note for evaluator in evaluators.values() for note in evaluator.notes()]
    for part, evaluation in served.items():
        if evaluation.reason:
            notes.append(f"The {part} AUC is null: {evaluation.reason}.")
    return list(dict.fromkeys(notes))

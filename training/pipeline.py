"""The stages of a job, in order. Each skips what an earlier attempt has finished."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embeddings.tables import Hardware
from embeddings.train.placement import DoesNotFitError, place
from recommender.config.job import Export, JobSpec
from recommender.errors import InputError
from recommender.models.neural.family import NeuralFamily
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LogMark
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from training.executors.executor import Executor
from training.export import source
from training.fit.checkpoint_files import latest_state, open_checkpoint
from training.fit.run import TrainingRun
from training.job_folder import JobFolder
from training.memory import MemoryEstimator
from training.prepare.inputs import open_inputs
from training.prepare.parent import ParentVersion
from training.prepare.prepared import PreparedData
from training.prepare.stages import prepare
from training.read.paths import DataRoot
from training.read.staging import Staging


class StoppedError(Exception):
    """The job was asked to stop, and has left a checkpoint."""


@dataclass(frozen=True)
class TrainingJob:
    """What a training job starts from."""

    spec: JobSpec
    folder: JobFolder
    root: DataRoot
    parent: Path | None = None
    """The version of a warm start."""
    earlier_versions: Sequence[Path] = ()
    """The model's, first the one whose split should be kept."""


def train(job: TrainingJob, executor: Executor, out: Path) -> Manifest:
    """Prepare, fit, export and evaluate. Writes a version's files to `out`.

    A job that refits makes two versions. The first never learns from the validation rows, and makes
    every choice on them. The second, which is served, keeps those choices and learns from them too.
    """
    folder = job.folder
    with executor:
        hardware = executor.hardware(job.spec)  # first, because it refuses without reading data
        prepared = prepare_once(job, executor)
        refits = prepared.summary.split.refit
        first = folder.validated_version if refits else out
        shutil.rmtree(folder.validated_version, ignore_errors=True)
        source.link_kept_files(prepared, first)
        if refits:
            source.link_kept_files(prepared, out)
            source.link_refitted_catalogue(prepared, out)

        run = None
        if isinstance(prepared.family, NeuralFamily):
            run = plan_run(job.spec, folder, executor.name, hardware, job.parent)
            fit_once(run, executor)
            source.gather_weights(run, first)
            if refits:
                refit = plan_run(job.spec, folder.refit, executor.name, hardware, job.parent)
                fit_once(refit, executor)
                source.gather_weights(refit, out)

    folder.enter_stage("exporting")
    from training.export.version import ValidatedVersion, VersionExporter  # SciPy

    schema = source.calibrated_schema(folder, folder)
    record = source.training_record(folder, run)
    choices_from = _keep_parents_choices(job, record)
    exporter = VersionExporter(
        job.spec, schema, prepared.components, first, folder, choices_from=choices_from
    )
    manifest = exporter.export(record, ("valid",) if refits else ("valid", "test"))
    if refits:
        source.link_validated_model(first, manifest.data, out)
        validated = ValidatedVersion(manifest.result, first)
        schema = source.calibrated_schema(folder.refit, folder)
        exporter = VersionExporter(
            job.spec, schema, prepared.components, out, folder.refit, validated
        )
        record = record.model_copy(update={"training": manifest.result.training})
        manifest = exporter.export(record, ("test",))
    manifest.result.parent = int(job.parent.name) if job.parent else None
    manifest.live = _log_mark(job)
    return manifest


def _keep_parents_choices(job: TrainingJob, record: TrainingRecord) -> Path | None:
    """The parent, if its blend is to be kept. That is then noted in the record.

    Rows that the parent has learnt are never held out, so a nightly job validates on one day's. A
    ranker that is fitted to so few is far worse than the one it would replace. Any allowance
    would add up, night after night.
    """
    if job.parent is None:
        return None
    prepared = job.folder.prepared
    parent = Manifest.read(job.parent)
    rows = TrainingRecord.read(job.parent).rows_behind_choices
    has_same_signals = (
        parent.components == prepared.components
        and parent.data.events == prepared.summary.data.events
    )
    if not (parent.result.sources and has_same_signals and record.rows.valid < rows):
        return None
    record.inherited_choices = rows
    record.notes.append(
        f"The blend and the linear model keep the settings of version {parent.result.version}, "
        f"which were chosen on {rows:,} validation rows. This job has {record.rows.valid:,}."
    )
    return job.parent


def _log_mark(job: TrainingJob) -> LogMark:
    """A warm start has its parent's events in its histories, also if it has read none itself."""
    serial = job.folder.live.serial
    events_until = serial if job.spec.data.events else 0
    if job.parent:
        events_until = max(events_until, Manifest.read(job.parent).live.events_until)
    return LogMark(events_until=events_until, read_until=serial)


def prepare_once(job: TrainingJob, executor: Executor) -> PreparedData:
    prepared = job.folder.prepared
    if prepared.is_complete():
        return prepared
    job.folder.enter_stage("preparing")
    job.folder.drop_checkpoints()
    live = job.folder.live
    parent = None
    if job.parent:
        parent = ParentVersion(job.parent, ForgottenUsers.of(live.records))
        parent.check(job.spec)
        parent.manifest.verify(parent.folder, source=True)
    with Staging(job.root, job.folder.new_scratch()) as staging:
        inputs = open_inputs(job.spec, staging, live)
        prepare(job.spec, inputs, prepared, parent, job.earlier_versions, executor.scan)
    return prepared


def plan_run(
    spec: JobSpec,
    folder: JobFolder,
    executor_name: str,
    hardware: Hardware,
    parent: Path | None = None,
) -> TrainingRun:
    """Refuses tables that do not fit, before any worker starts."""
    prepared = folder.prepared
    room = MemoryEstimator(spec, prepared, hardware).room_for_tables()
    try:
        place(prepared.tables(spec), spec.train.optimizer, room)
    except DoesNotFitError as error:
        raise InputError(str(error)) from None
    return TrainingRun(spec, folder, hardware, executor_name, parent)


def fit_once(run: TrainingRun, executor: Executor) -> None:
    if run.hardware.note:
        print(run.hardware.note)
    latest = run.folder.latest_checkpoint()
    if latest:
        open_checkpoint(latest, run.folder.prepared.table_shapes)  # refused before workers start
    if not latest_state(run.folder).finished:
        run.folder.enter_stage("launching")
        executor.fit(run)
    if not latest_state(run.folder).finished:
        raise StoppedError


def export_again(version: Path, settings: Export, folder: JobFolder, out: Path) -> Manifest:
    """Another compression of a stored version."""
    folder.enter_stage("exporting")
    from training.export.version import ValidatedVersion, VersionExporter

    old = Manifest.read(version)
    old.verify(version, source=True)
    source.compressible_family(old)
    spec = JobSpec.model_validate(old.job | {"export": settings.model_dump(exclude_unset=True)})
    source.link_version(version, out)
    validated = ValidatedVersion(old.result, None) if old.result.split.refit else None
    exporter = VersionExporter(spec, old.data, old.components, out, folder, validated)
    record = TrainingRecord.read(out)
    # An erasure takes a user's id out of the result, and leaves the record as it is.
    record.checks = old.result.checks
    record.notes = [note for note in record.notes if note in old.result.notes]
    manifest = exporter.export(record, ("test",) if validated else ("valid", "test"))
    manifest.result.parent = old.result.version
    manifest.live = old.live
    return manifest

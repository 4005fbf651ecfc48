"""The stages of a job, in order. A resumed job keeps its prepared data and its checkpoints."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embeddings.tables import Hardware
from recommender.config.job import Export, JobSpec
from recommender.models.neural.family import NeuralFamily
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LogMark
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.tasks import HERE
from training.executors.executor import Executor
from training.export.source import (
    compressible_family,
    link_validated_model,
    link_version,
    served_bytes,
    training_record,
)
from training.fit.checkpoint_files import latest_state
from training.ingest.inputs import open_inputs
from training.ingest.run import partition_count
from training.job_folder import JobFolder
from training.parent import ParentVersion
from training.prepared import PreparedData
from training.read.paths import DataRoot
from training.read.staging import Staging
from training.stages.compress import compress, recentre
from training.stages.drift_reference import write_drift_reference
from training.stages.evaluate import evaluate
from training.stages.fit_closed_form import fit_closed_form, parents_choices
from training.stages.fit_network import fit_network, plan_run
from training.stages.prepare import prepare
from training.stages.version import UnfinishedVersion, ValidatedVersion, gather
from training.upgrade import upgrade_job


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of a training job."""

    spec: JobSpec
    folder: JobFolder
    root: DataRoot
    parent: Path | None = None
    """The folder of the version that a warm start begins from."""
    earlier_versions: Sequence[Path] = ()
    """The model's existing versions. The first is the one whose split should be kept."""


def train(job: TrainingJob, executor: Executor, out: Path) -> Manifest:
    """Run every stage, and write a version's files to `out`. `JobWork` then publishes them.

    A model consists of the components that `components_of` lists. For retrieval, the default is a
    network, a linear model and a blend of both. The last two are fitted in closed form, after the
    network has been compressed, so that they see it as it is served.

    A job that refits builds two versions. The first does not train on the validation rows, and uses
    them to make every choice. The second, which is served, keeps those choices and trains on the
    validation rows too.
    """
    with executor:
        hardware = executor.hardware(job.spec)  # first, as it can fail without reading any data

        # Ingest, reconcile, split, count, and write the catalogue, histories and examples.
        prepare_once(job, executor)

        manifest = _fit_and_export(job, executor, hardware, out, is_past_trial=False)
        if manifest is None:
            shutil.rmtree(job.folder.refit.checkpoints, ignore_errors=True)
            manifest = _fit_and_export(job, executor, hardware, out, is_past_trial=True)
        assert manifest is not None

    manifest.result.parent = int(job.parent.name) if job.parent else None
    manifest.result.served_bytes = served_bytes(out, manifest.components)
    manifest.live = _log_mark(job)
    return manifest


def _fit_and_export(
    job: TrainingJob, executor: Executor, hardware: Hardware, out: Path, is_past_trial: bool
) -> Manifest | None:
    """Fit, compress and evaluate the model, and return its manifest.

    Return None if the network stopped after its short trial (see `fit/trial.py`) but improves the
    blend. The caller then trains it in full.
    """
    spec, folder, prepared = job.spec, job.folder, job.folder.prepared
    refits = prepared.summary.split.refit

    # A refit continues from the first fit's best checkpoint, for one epoch.
    fits = [folder, folder.refit] if refits else [folder]
    if isinstance(prepared.family, NeuralFamily):
        for fit in fits:
            run = plan_run(spec, fit, executor.name, hardware, job.parent, is_past_trial)
            fit_network(run, executor)

    folder.enter_stage("exporting")
    record = training_record(fits, hardware)
    inherited = parents_choices(job.parent, prepared, record)
    with executor.tasks(prepared.summary.partitions, in_threads=True) as tasks:
        path = folder.validated_version if refits else out
        first = gather(tasks, spec, folder, fit=folder, path=path)
        compression = compress(first, record, like=None)
        on_trial = prepared.family.name if latest_state(folder).ended_by == "trial" else None
        fitted = fit_closed_form(first, record, inherited, on_trial)
        if any(source.used for source in fitted.sources if source.name == on_trial):
            return None
        manifest = evaluate(first, fitted, compression, ("valid",) if refits else ("valid", "test"))

        served = first
        if refits:
            validated = ValidatedVersion(manifest.result, first.folder)
            record.training = fitted.training
            served = second = gather(tasks, spec, folder, fit=folder.refit, path=out)
            link_validated_model(first.folder, manifest.data, out)
            recentre(second)  # only a ranking model has a calibration
            compression = compress(second, record, like=validated.result)
            fitted = fit_closed_form(second, record, choices_from=first.folder)
            manifest = evaluate(second, fitted, compression, ("test",), validated)
        write_drift_reference(served)
    return manifest


def _log_mark(job: TrainingJob) -> LogMark:
    """Return how far into the live log the new version has read.

    A warm start inherits its parent's events in its histories, even if it reads none itself.
    """
    serial = job.folder.live.serial
    events_until = serial if job.spec.data.events else 0
    if job.parent:
        events_until = max(events_until, Manifest.read(job.parent).live.events_until)
    return LogMark(events_until=events_until, read_until=serial)


def prepare_once(job: TrainingJob, executor: Executor) -> PreparedData:
    upgrade_job(job.folder, job.spec.stored())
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
        with executor.tasks(partition_count(inputs)) as tasks:
            prepare(tasks, job.spec, inputs, prepared, parent, job.earlier_versions)
    job.folder.workspace.save()
    return prepared


def export_again(version: Path, settings: Export, folder: JobFolder, out: Path) -> Manifest:
    """Compress a stored version's tables again with new settings. Keep its other components."""
    folder.enter_stage("exporting")
    old = Manifest.read(version)
    old.verify(version, source=True)
    compressible_family(old)
    spec = JobSpec.model_validate(old.job | {"export": settings.model_dump(exclude_unset=True)})
    link_version(version, out)
    validated = ValidatedVersion(old.result, None) if old.result.split.refit else None
    again = UnfinishedVersion(HERE, spec, old.data, old.components, out, folder)
    record = TrainingRecord.read(out)
    # An erasure removes a user's id from the result but not from the record, so take the checks and
    # notes from the result.
    record.checks = old.result.checks
    record.notes = [note for note in record.notes if note in old.result.notes]
    manifest = evaluate(
        again,
        record,
        compress(again, record, like=None),
        ("test",) if validated else ("valid", "test"),
        validated,
    )
    manifest.result.parent = old.result.version
    manifest.result.served_bytes = served_bytes(out, manifest.components)
    manifest.live = old.live
    return manifest

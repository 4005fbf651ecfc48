"""The stages of a job, in order. Each skips what an earlier attempt has finished."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from recommender.config.job import Export, JobSpec
from recommender.models.neural.family import NeuralFamily
from recommender.store.forgotten import ForgottenUsers
from recommender.store.live_log import LogMark
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.tasks import HERE
from training.executors.executor import Executor
from training.export import source
from training.ingest.inputs import open_inputs
from training.ingest.run import partition_count
from training.job_folder import JobFolder
from training.parent import ParentVersion
from training.prepared import PreparedData
from training.read.paths import DataRoot
from training.read.staging import Staging
from training.stages.compress import compress, recentre
from training.stages.evaluate import evaluate
from training.stages.fit_closed_form import fit_closed_form, parents_choices
from training.stages.fit_network import fit_network, plan_run
from training.stages.prepare import prepare
from training.stages.version import UnfinishedVersion, ValidatedVersion
from training.upgrade import upgrade_job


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
    """Run every stage, and write a version's files to `out`.

    A job that refits runs the stages on two splits. The first version never learns from the
    validation rows, and makes every choice on them. The second, which is served, keeps those
    choices and learns from those rows too.
    """
    spec, folder = job.spec, job.folder
    with executor:
        hardware = executor.hardware(spec)  # first, because it refuses without reading data
        prepared = prepare_once(job, executor)
        splits = [folder, folder.refit] if prepared.summary.split.refit else [folder]
        if isinstance(prepared.family, NeuralFamily):
            for split in splits:
                fit_network(plan_run(spec, split, executor.name, hardware, job.parent), executor)

        folder.enter_stage("exporting")
        record = source.training_record(splits, hardware)
        choices_from = parents_choices(job.parent, prepared, record)
        validated = None
        shutil.rmtree(folder.validated_version, ignore_errors=True)
        with executor.tasks(prepared.summary.partitions) as tasks:
            for split in splits:
                is_served = split is splits[-1]
                path = out if is_served else folder.validated_version
                schema = tasks.run("gather", partial(source.assemble, spec, folder, split, path))
                version = UnfinishedVersion(
                    tasks, spec, schema, prepared.summary.components, path, split
                )
                if validated:
                    recentre(version)
                compression = compress(
                    version, record, like=validated.result if validated else None
                )
                fitted = fit_closed_form(version, record, choices_from)
                parts = ("valid",) * (validated is None) + ("test",) * is_served
                manifest = evaluate(version, fitted, compression, parts, validated)
                if not is_served:
                    source.link_validated_model(path, manifest.data, out)
                    validated, choices_from = ValidatedVersion(manifest.result, path), path
                    record.training = fitted.training
    manifest.result.parent = int(job.parent.name) if job.parent else None
    manifest.live = _log_mark(job)
    return manifest


def _log_mark(job: TrainingJob) -> LogMark:
    """A warm start has its parent's events in its histories, also if it has read none itself."""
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
    return prepared


def export_again(version: Path, settings: Export, folder: JobFolder, out: Path) -> Manifest:
    """Compress a stored version anew. Its other components stay as they are."""
    folder.enter_stage("exporting")
    old = Manifest.read(version)
    old.verify(version, source=True)
    source.compressible_family(old)
    spec = JobSpec.model_validate(old.job | {"export": settings.model_dump(exclude_unset=True)})
    source.link_version(version, out)
    validated = ValidatedVersion(old.result, None) if old.result.split.refit else None
    again = UnfinishedVersion(HERE, spec, old.data, old.components, out, folder)
    record = TrainingRecord.read(out)
    # An erasure takes a user's id out of the result, and leaves the record as it is.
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
    manifest.live = old.live
    return manifest

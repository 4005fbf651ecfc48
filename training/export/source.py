"""Puts together the files of a version that do not depend on how it is compressed.

They are hard links where the file system allows: those cost no room, and outlive the original.
"""

import os
import shutil
from pathlib import Path

from embeddings.tables import STATES
from recommender.errors import InputError
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import stored_family
from recommender.store import layout
from recommender.store.formats import StoredSchema
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import Training
from recommender.store.validated import write_schema
from training.fit.checkpoint_files import (
    DENSE_STATE,
    NETWORK,
    best_checkpoint,
    latest_state,
    open_checkpoint,
)
from training.fit.run import TrainingRun
from training.job_folder import JobFolder
from training.prepare.prepared import PreparedData

_NO_EPOCHS = Training(
    workers=1,
    epochs=0,
    restarts=0,
    rows_per_second=0,
    best_epoch=0,
    seconds=0,
    device="cpu",
    executor="process",
    curve=[],
)


def link_kept_files(prepared: PreparedData, version: Path) -> None:
    """The side tables, catalogue, histories and held-out rows."""
    _link_tree(prepared.kept, version, left_out=[prepared.vocabulary_file.name])
    (version / layout.SOURCE).mkdir(exist_ok=True)


def link_refitted_catalogue(prepared: PreparedData, version: Path) -> None:
    """It has the same items, with the validation rows among their training counts."""
    (version / layout.CATALOGUE).unlink(missing_ok=True)
    if (prepared.refit.kept / layout.CATALOGUE).exists():
        _link(prepared.refit.kept / layout.CATALOGUE, version / layout.CATALOGUE)


def link_validated_model(validated: Path, schema: StoredSchema, version: Path) -> None:
    """Keep what serving would read of the model from before the refit, but for shared files."""
    shared = [layout.SOURCE, layout.HISTORIES, layout.USERS, "side-*"]
    _link_tree(validated, version / layout.VALIDATED, left_out=shared)
    write_schema(version, schema)


def gather_weights(run: TrainingRun, version: Path) -> None:
    """From a finished run's best checkpoint, into its component's folder."""
    prepared = run.folder.prepared
    component = version / prepared.components[0].folder
    best = best_checkpoint(run.folder)
    stored = open_checkpoint(best, prepared.table_shapes)
    (component / layout.SOURCE).mkdir(parents=True)
    _link(prepared.vocabulary_file, component / layout.VOCABULARY)
    _link(best / NETWORK, component / layout.NETWORK)
    _link(best / DENSE_STATE, component / layout.DENSE_STATE)
    if prepared.neural_family.has_fixed_weights:
        _link(prepared.fixed_weights_file, component / layout.FIXED_WEIGHTS)
    stored.gather(component / layout.WEIGHTS, STATES[run.spec.train.optimizer])


def calibrated_schema(folder: JobFolder, chosen_in: JobFolder) -> StoredSchema:
    """That of one fit's data, with what the validation rows chose in the best epoch of another."""
    stored = folder.prepared.summary.data
    calibrations = [each.load() for each in latest_state(chosen_in).calibrations]
    return StoredSchema.of(stored.load().calibrated(calibrations)) if calibrations else stored


def training_record(folder: JobFolder, run: TrainingRun | None) -> TrainingRecord:
    """As it stands before any closed-form component is fitted. `run` is None without a network."""
    summary = folder.prepared.summary
    record = TrainingRecord(
        rows=summary.rows,
        rows_ever=summary.rows_ever,
        training=_NO_EPOCHS,
        start=None,
        notes=list(summary.notes),
        checks=summary.checks,
        split=summary.split,
    )
    if run is None:
        return record
    state = latest_state(folder.refit if summary.split.refit else folder)
    *earlier_starts, record.start = folder.worker_starts()
    record.training = Training(
        workers=len(record.start.hosts),
        epochs=state.epoch,
        restarts=max(0, len(earlier_starts) - summary.split.refit),
        rows_per_second=state.rows / state.seconds,
        best_epoch=state.best_epoch,
        seconds=state.seconds,
        device=record.start.device,
        executor=record.start.executor,
        curve=state.curve,
    )
    if run.hardware.note:
        record.notes.append(run.hardware.note)
    return record


def compressible_family(manifest: Manifest) -> NeuralFamily:
    component = manifest.components[0]
    family = stored_family(component, manifest.data.load())
    if not isinstance(family, NeuralFamily):
        raise InputError(f"A {component.type} model has no tables to compress.")
    return family


def link_version(version: Path, copy: Path) -> None:
    """All of a stored version but what export writes."""
    _link_tree(version, copy, left_out=[layout.MANIFEST, layout.TABLES, layout.VECTORS])
    if (version / layout.VALIDATED).exists():  # that model keeps its compression
        shutil.rmtree(copy / layout.VALIDATED)
        _link_tree(version / layout.VALIDATED, copy / layout.VALIDATED, left_out=[])


def _link_tree(source: Path, target: Path, left_out: list[str]) -> None:
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(source, target, ignore=ignore, copy_function=_link, dirs_exist_ok=True)


def _link(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)

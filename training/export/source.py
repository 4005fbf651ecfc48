"""Puts together the files of a version that do not depend on how it is compressed."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from embeddings.tables import STATES, Hardware
from recommender.config.job import JobSpec
from recommender.errors import InputError
from recommender.files import link_or_copy, replacing
from recommender.models.neural.family import NeuralFamily
from recommender.models.registry import stored_family
from recommender.store import layout
from recommender.store.formats import StoredComponent, StoredSchema
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import Training
from recommender.store.version import write_validated_schema
from training.fit.checkpoint_files import (
    DENSE_STATE,
    NETWORK,
    best_checkpoint,
    latest_state,
    open_checkpoint,
)
from training.job_folder import JobFolder

_ENDED_BY = {
    "trial": "The network added nothing clear to the blend in a short trial, so it was trained no "
    "further. Give `train.epochs` to train it in full.",
    "time": "Training reached `train.max_minutes`, and its best checkpoint until then was kept.",
}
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


def assemble(spec: JobSpec, first: JobFolder, split: JobFolder, version: Path) -> StoredSchema:
    """Link the data and the best weights of `split` into `version`, and return its schema.

    `split` is either the `first` fit or its refit. The held-out rows, the histories and the
    calibration always come from the `first`.
    """
    prepared = split.prepared
    _link_tree(
        first.prepared.kept, version, left_out=[prepared.vocabulary_file.name, layout.CATALOGUE]
    )
    (version / layout.SOURCE).mkdir(exist_ok=True)
    if (prepared.kept / layout.CATALOGUE).exists():
        link_or_copy(prepared.kept / layout.CATALOGUE, version / layout.CATALOGUE)
    if not isinstance(prepared.family, NeuralFamily):
        return prepared.summary.data

    component = version / prepared.summary.components[0].folder
    best = best_checkpoint(split)
    (component / layout.SOURCE).mkdir(parents=True, exist_ok=True)
    link_or_copy(prepared.vocabulary_file, component / layout.VOCABULARY)
    link_or_copy(best / NETWORK, component / layout.NETWORK)
    link_or_copy(best / DENSE_STATE, component / layout.DENSE_STATE)
    if prepared.family.has_fixed_weights:
        link_or_copy(prepared.fixed_weights_file, component / layout.FIXED_WEIGHTS)
    with replacing(component / layout.WEIGHTS, first.path) as unfinished:
        open_checkpoint(best, prepared.table_shapes).gather(
            unfinished, STATES[spec.train.optimizer]
        )
    calibrations = latest_state(first).calibrations
    schema = prepared.family.schema
    return StoredSchema.of(schema.calibrated(calibrations) if calibrations else schema)


def link_validated_model(validated: Path, schema: StoredSchema, version: Path) -> None:
    """Link the serving files of the model from before the refit into `version`.

    Files that both models share, such as the histories, are left out.
    """
    shared = [layout.SOURCE, layout.HISTORIES, layout.USERS, layout.VISITORS, layout.SIDES]
    _link_tree(validated, version / layout.VALIDATED, left_out=shared)
    write_validated_schema(version, schema)


def training_record(splits: list[JobFolder], hardware: Hardware) -> TrainingRecord:
    """Return the training record as it is before any closed-form component is fitted."""
    folder = splits[0]
    summary = folder.prepared.summary
    record = TrainingRecord(
        rows=summary.rows,
        rows_ever=summary.rows_ever,
        training=_NO_EPOCHS,
        start=None,
        notes=list(summary.notes),
        checks=summary.checks,
        split=summary.split,
        learnt_until=summary.learnt_until,
    )
    if not isinstance(folder.prepared.family, NeuralFamily):
        return record
    state, first_fit = latest_state(splits[-1]), latest_state(folder)
    starts = len(splits) * (1 + first_fit.resumed_after_trial)
    *earlier_starts, record.start = folder.worker_starts()
    record.training = Training(
        workers=len(record.start.hosts),
        epochs=first_fit.epoch,
        restarts=max(0, len(earlier_starts) + 1 - starts),
        rows_per_second=state.rows / state.seconds,
        best_epoch=first_fit.best_epoch,
        seconds=state.seconds,
        device=record.start.device,
        executor=record.start.executor,
        curve=state.curve,
    )
    if first_fit.ended_by:
        record.notes.append(_ENDED_BY[first_fit.ended_by])
    if hardware.note:
        record.notes.append(hardware.note)
    return record


def served_bytes(version: Path, components: Sequence[StoredComponent]) -> dict[str, int]:
    """Return the bytes of the files that a server reads, grouped as in `Result.served_bytes`."""
    names = {version / each.folder: each.name for each in components}
    sizes: Counter[str] = Counter()
    for path in version.rglob("*"):
        if path.is_file() and layout.is_for_serving(path.relative_to(version).as_posix()):
            part = "histories" if path.name == layout.HISTORIES else names.get(path.parent, "other")
            sizes[part] += path.stat().st_size
    return dict(sizes.most_common())


def compressible_family(manifest: Manifest) -> NeuralFamily:
    component = manifest.components[0]
    family = stored_family(component, manifest.data.load())
    if not isinstance(family, NeuralFamily):
        raise InputError(f"A {component.type} model has no tables to compress.")
    return family


def link_version(version: Path, copy: Path) -> None:
    """Link a stored version's files into `copy`, except those that an export writes."""
    _link_tree(version, copy, left_out=[layout.MANIFEST, layout.TABLES, layout.VECTORS])
    if (version / layout.VALIDATED).exists():  # the pre-refit model keeps its compression
        shutil.rmtree(copy / layout.VALIDATED)
        _link_tree(version / layout.VALIDATED, copy / layout.VALIDATED, left_out=[])


def _link_tree(source: Path, target: Path, left_out: list[str]) -> None:
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(source, target, ignore=ignore, copy_function=link_or_copy, dirs_exist_ok=True)

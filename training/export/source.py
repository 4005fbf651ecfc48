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
from recommender.store.manifest import Manifest
from recommender.store.record import TrainingRecord
from recommender.store.result import Training
from training.fit.checkpoint_files import DENSE_STATE, NETWORK, latest_state, open_checkpoint
from training.fit.run import TrainingRun
from training.prepare.prepared import PreparedData


def link_kept_files(prepared: PreparedData, version: Path) -> None:
    """The side tables, catalogue, histories and held-out rows."""
    _link_tree(prepared.kept, version, left_out=[prepared.vocabulary_file.name])
    (version / layout.SOURCE).mkdir(exist_ok=True)


def gather_weights(run: TrainingRun, component: Path) -> TrainingRecord:
    """From a finished run's best checkpoint, into a component's folder."""
    prepared = run.folder.prepared
    state = latest_state(run.folder)
    best = run.folder.checkpoints / str(state.best)
    stored = open_checkpoint(best, prepared.table_shapes)
    (component / layout.SOURCE).mkdir(parents=True)
    _link(prepared.vocabulary_file, component / layout.VOCABULARY)
    _link(best / NETWORK, component / layout.NETWORK)
    _link(best / DENSE_STATE, component / layout.DENSE_STATE)
    stored.gather(component / layout.WEIGHTS, STATES[run.spec.train.optimizer])

    *earlier_starts, start = run.folder.worker_starts()
    training = Training(
        workers=len(start.hosts),
        epochs=state.epoch,
        restarts=len(earlier_starts),
        rows_per_second=state.rows / state.seconds,
        best_epoch=state.best_epoch,
        seconds=state.seconds,
        device=start.device,
        executor=start.executor,
        curve=state.curve,
    )
    summary = prepared.summary
    notes = list(summary.notes)
    if run.hardware.note:
        notes.append(run.hardware.note)
    return TrainingRecord(
        rows=summary.rows, rows_ever=summary.rows_ever, training=training, start=start, notes=notes
    )


def compressible_family(manifest: Manifest) -> NeuralFamily:
    (component,) = manifest.components
    family = stored_family(component, manifest.data.load())
    if not isinstance(family, NeuralFamily):
        raise InputError(f"A {component.type} model has no tables to compress.")
    return family


def link_version(version: Path, copy: Path) -> None:
    """All of a stored version but what export writes."""
    _link_tree(version, copy, left_out=[layout.MANIFEST, layout.TABLES, layout.VECTORS])


def _link_tree(source: Path, target: Path, left_out: list[str]) -> None:
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(source, target, ignore=ignore, copy_function=_link, dirs_exist_ok=True)


def _link(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)

"""The files of a version that do not depend on how it is compressed."""

import os
import shutil
from pathlib import Path

import numpy as np

from embeddings.compress.prune import FullTable
from embeddings.serve.lookup import QuantizedTables
from embeddings.tables import STATES
from embeddings.tensorfile import TensorFile
from embeddings.train.weights import TablePiece
from recommender.features.schema import Schema
from recommender.store import layout
from recommender.store.manifest import MANIFEST
from recommender.store.record import TrainingRecord, WorkerStart
from recommender.store.result import Training
from training.fit.run import DENSE_STATE, NETWORK, TrainingRun, open_checkpoint
from training.prepare.prepared import KEPT, Prepared
from training.prepare.vocabulary import Vocabulary


def gather_source(run: TrainingRun, prepared: Prepared, folder: Path) -> None:
    """From a finished run's best checkpoint."""
    state, starts = run.state(), run.starts.read_text().splitlines()
    best, start = run.checkpoints / str(state.best), WorkerStart.model_validate_json(starts[-1])
    stored = open_checkpoint(best, prepared.table_shapes)
    _link_tree(run.prepared / KEPT, folder)
    _link(best / NETWORK, folder / layout.NETWORK)
    _link(best / DENSE_STATE, folder / layout.DENSE_STATE)
    stored.gather(folder / layout.WEIGHTS, STATES[run.spec.train.optimizer])
    training = Training(
        workers=len(start.hosts),
        epochs=state.epoch,
        restarts=len(starts) - 1,
        rows_per_second=state.rows / state.seconds,
        best_epoch=state.best_epoch,
        seconds=state.seconds,
        device=start.device,
        curve=state.curve,
    )
    record = TrainingRecord(
        rows=prepared.rows,
        rows_ever=prepared.rows_ever,
        training=training,
        start=start,
        notes=[*prepared.notes, *filter(None, [run.hardware.note])],
    )
    record.write(folder)


def borrow_source(version: Path, folder: Path) -> None:
    """From a stored version. Links cost no room, and outlive the version's deletion."""
    _link_tree(version, folder, MANIFEST, layout.TABLES, layout.VECTORS)


def _link_tree(source: Path, target: Path, *left_out: str) -> None:
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(source, target, ignore=ignore, copy_function=_link, dirs_exist_ok=True)


def _link(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


def full_tables(
    folder: Path, schema: Schema, scratch: Path
) -> tuple[list[FullTable], QuantizedTables]:
    """The fp32 tables, without their curvature, and a lookup in them."""
    file, vocabulary = TensorFile(folder / layout.WEIGHTS), Vocabulary(folder / layout.VOCABULARY)
    names = {note["table"]: TablePiece.from_note(note).tensor_name(0) for note in file.notes}
    tables = [
        FullTable(
            name, vocabulary.keys(name), vocabulary.counts(name), file[names[name]], np.eye(dim)
        )
        for name, dim in schema.table_dims.items()
    ]
    starts = {name: file.starts[tensor] for name, tensor in names.items()}
    return tables, QuantizedTables.uncompressed(tables, file.raw, starts, scratch / "fp32-maps")
